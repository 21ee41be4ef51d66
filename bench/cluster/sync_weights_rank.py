"""One rank of sync_weights.py. Rank 0 publishes, and prints the results."""

import json
import os
import re
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import rpc

import tensorcall as tc
from tensorcall import training

Round = dict[str, float]
Model = dict[str, torch.Tensor]

SETTINGS = json.loads(sys.argv[1])
# Every contender's tensors are views of this, so Gloo can send them as one.
WEIGHTS = torch.zeros(SETTINGS["mebibytes"] << 19, dtype=torch.bfloat16)
BITS = WEIGHTS.view(torch.int16)


def memory(field: str) -> float:
    """Resident pages, shared ones included, as a multiple of the model."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / WEIGHTS.nbytes


def in_tensors(count: int) -> Model:
    return {f"layers.{number}.weight": part for number, part in enumerate(WEIGHTS.tensor_split(count))}


def load(model: Model) -> None:
    for target, source in zip(in_tensors(len(model)).values(), model.values(), strict=True):
        target.copy_(source)


class Rank:
    def __init__(self) -> None:
        self.agent = tc.ProcessGroupAgent(call_timeout=600)
        self.is_publisher = self.agent.rank == 0
        self.results: dict[str, list[Round]] = defaultdict(list)
        self.publish_seconds = 0.0
        if self.is_publisher:
            WEIGHTS.normal_(std=0.02)
            random = np.random.default_rng(0)
            count = int(len(BITS) * SETTINGS["changed"])
            self.changed = torch.from_numpy(np.sort(random.choice(len(BITS), count, replace=False)))
            # Both bytes of each, which is the worst case. An optimizer's small step mostly changes one.
            self.flips = torch.from_numpy(random.integers(1, 1 << 15, count, dtype=np.int16))
        self.agent.join()
        self.memory_at_start = memory("VmRSS")

    def change_all(self) -> None:
        if self.is_publisher:
            BITS.mul_(25173).add_(13849)

    def change_some(self) -> None:
        if self.is_publisher:
            # In small pieces, since the heap would keep a large temporary, which would count as the sync's.
            for changed, flips in zip(self.changed.chunk(256), self.flips.chunk(256), strict=True):
                BITS[changed] ^= flips

    def publish(self, sync: training.ModelSync, model: Model) -> None:
        start = time.monotonic()
        sync.publish(model)
        self.publish_seconds = time.monotonic() - start

    def sync(self, sync: training.ModelSync, model: Model) -> None:
        self.publish(sync, model) if self.is_publisher else sync.pull(into=model, newer=True)

    def sent_bytes(self) -> int:
        return sum(self.agent.stats(rank).sent.wire_bytes for rank in range(1, self.agent.world_size))

    def measure(
        self, name: str, work: Callable[[], object], *, counts: bool = True, with_memory: bool = False
    ) -> None:
        """From the publisher's start until the last rank has returned. All share this machine's clock."""
        self.publish_seconds, sent = 0.0, self.sent_bytes()
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
        self.agent.barrier()
        start = time.monotonic()
        work()
        end = time.monotonic()
        self.agent.barrier()
        own = end, memory("VmHWM") - self.memory_at_start, int(WEIGHTS.view(torch.int64).sum())
        ends, peaks, sums = zip(*self.agent.all_gather(own), strict=True)
        if len(set(sums)) != 1:
            sys.exit(f"{name}: a rank has received wrong bytes")
        result = {"seconds": max(ends) - start}
        if self.publish_seconds:
            result |= {"publish": self.publish_seconds, "sent": (self.sent_bytes() - sent) / WEIGHTS.nbytes}
        if with_memory:
            result |= {"publisher_memory": peaks[0], "receiver_memory": max(peaks[1:])}
        if counts:
            self.results[name].append(result)

    def measure_pause(self, sync: training.ModelSync, model: Model) -> None:
        """That of one receiver, while the others wait."""
        self.change_some()
        fetched = sync.publish(model) if self.is_publisher else sync.prefetch(model, newer=True)
        pauses = []
        for turn in range(1, self.agent.world_size):
            self.agent.barrier()
            if turn == self.agent.rank and not isinstance(fetched, int):
                start = time.monotonic()
                fetched.apply()
                pauses.append(time.monotonic() - start)
        for pause in self.agent.all_gather(pauses)[1:]:
            self.results[f"the pause of a prefetched step, {len(model)} tensors"].append(
                {"seconds": pause[0]}
            )

    def measure_copy(self) -> None:
        if self.is_publisher:
            copy = BITS.numpy().copy()
            for _ in range(SETTINGS["rounds"]):
                start = time.monotonic()
                np.copyto(copy, BITS.numpy())
                self.results["one memcpy of the model"].append({"seconds": time.monotonic() - start})

    def start_peers(self) -> dict[str, Callable[[], object]]:
        peers: dict[str, Callable[[], object]] = {}
        if SETTINGS["peers"]:
            dist.init_process_group("gloo")
        if "gloo" in SETTINGS["peers"]:
            peers["Gloo's broadcast"] = lambda: dist.broadcast(BITS.view(torch.uint8), 0)
        if "rpc" in SETTINGS["peers"]:
            warnings.simplefilter("ignore")
            # Hosts of their own would find that they share memory after all.
            only_tcp = SETTINGS["megabits"] or SETTINGS["transports"] == "tcp"
            limits = {"_transports": ["uv"], "_channels": ["basic"]} if only_tcp else {}
            options = rpc.TensorPipeRpcBackendOptions(rpc_timeout=600, **limits)  # type: ignore[arg-type]
            place = self.agent.rank, self.agent.world_size
            rpc.init_rpc(f"rank{place[0]}", None, *place, options)  # type: ignore[no-untyped-call]
            peers["torch RPC"] = self.send_by_rpc
        return peers

    def send_by_rpc(self) -> None:
        if self.is_publisher:
            model = {"weights": WEIGHTS}
            torch.futures.wait_all(
                [rpc.rpc_async(rank, load, (model,)) for rank in range(1, self.agent.world_size)]
            )


def main() -> None:
    rank = Rank()
    syncs = [
        (training.ModelSync(rank.agent, f"model{count}"), in_tensors(count)) for count in SETTINGS["tensors"]
    ]

    # Memory comes first, since the other contenders keep what they have allocated.
    rank.measure("the first copy", partial(rank.sync, *syncs[0]), with_memory=True)
    for number in range(1, 9):
        rank.change_some()
        rank.measure("the eighth step", partial(rank.sync, *syncs[0]), with_memory=True, counts=number == 8)
    peers = rank.start_peers()
    for number in range(1 + SETTINGS["rounds"]):
        # The first round opens the connections.
        counts = number != 0
        for sync, model in syncs:
            for what, change in ("a full copy", rank.change_all), ("a step", rank.change_some):
                change()
                rank.measure(f"{what}, {len(model)} tensors", partial(rank.sync, sync, model), counts=counts)
            if counts:
                rank.measure_pause(sync, model)
        for name, work in peers.items():
            rank.change_all()
            rank.measure(name, work, counts=counts)
    rank.measure_copy()
    if rank.is_publisher:
        print(json.dumps(rank.results), flush=True)
    rank.agent.shutdown()
    # The peers' own ways to end take long, or hang.
    os._exit(0)


if __name__ == "__main__":
    main()
