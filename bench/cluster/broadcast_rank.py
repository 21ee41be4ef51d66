"""One rank of broadcast.py. Rank 0 prints the results, and the others wait to be ended."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from hosts import counter_path

import tensorcall as tc

Round = dict[str, float]
# It returns what this rank has received, if it has that in hand.
Contender = Callable[[], Any]


def traffic(direction: str) -> int:
    """The bytes on this host's link, with their headers."""
    return int(Path(counter_path(direction)).read_text())


class Rank:
    def __init__(self, agent: tc.ProcessGroupAgent, mebibytes: int, ranks_per_host: int) -> None:
        self.agent = agent
        self.ranks_per_host = ranks_per_host
        self.value = np.random.default_rng(0).integers(0, 256, mebibytes << 20, dtype=np.uint8)
        self.alive = list(range(agent.world_size))
        self.taken: list[Any] = []

    def take(self, value: Any) -> None:
        self.taken.append(value)

    def transfer(self) -> None:
        if self.agent.rank == 0:
            self.agent.call(self.ranks_per_host, "take", self.value)

    def broadcast(self) -> Any:
        return self.agent.broadcast(self.value, 0, ranks=self.alive)

    def call_all(self, victim: int = -1) -> None:
        if self.agent.rank == 0:
            targets = self.alive[1:]
            for target, future in zip(targets, self.agent.call_all(targets, "take", self.value), strict=True):
                if target != victim:
                    future.result()

    def gloo(self) -> Contender:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        tensor = torch.from_numpy(self.value.copy() if self.agent.rank == 0 else np.zeros_like(self.value))

        def broadcast() -> Any:
            dist.broadcast(tensor, 0)
            return tensor.numpy()

        return broadcast

    def signal_halfway(self, number: int) -> None:
        halfway = traffic("rx") + self.value.nbytes // 2

        def watch() -> None:
            while traffic("rx") < halfway:
                time.sleep(0.002)
            os.kill(os.getpid(), number)

        threading.Thread(target=watch, daemon=True).start()

    def measure(self, contender: Contender, victim: int = -1, number: int = 0) -> Round:
        """From the root's start until the last rank has returned. All share this machine's clock."""
        if self.agent.rank == victim:
            self.signal_halfway(number)
        sent, received = traffic("tx"), traffic("rx")
        self.agent.barrier(ranks=self.alive)
        start = time.monotonic()
        result = contender()
        end = time.monotonic()
        if self.agent.rank == victim:
            time.sleep(60)
        self.alive = [rank for rank in self.alive if rank != victim]
        self.agent.barrier(ranks=self.alive)
        sent, received = traffic("tx") - sent, traffic("rx") - received
        values, self.taken = [*self.taken, *([] if result is None else [result])], []
        is_right = all(np.array_equal(each, self.value) for each in values)
        reports = self.agent.all_gather((end, received, is_right), ranks=self.alive)
        if not all(report[2] for report in reports):
            sys.exit("a rank has received wrong bytes")
        return {
            "seconds": max(report[0] for report in reports) - start,
            "sent": sent / self.value.nbytes,
            "received": max(report[1] for report in reports) / self.value.nbytes,
        }


def main() -> None:
    settings = json.loads(sys.argv[1])
    agent = tc.ProcessGroupAgent()
    rank = Rank(agent, settings["mebibytes"], settings["ranks_per_host"])
    agent.serve(rank.take, name="take")
    agent.join()
    contenders: dict[str, Contender] = {
        "one transfer": rank.transfer,
        "broadcast": rank.broadcast,
        "call_all": rank.call_all,
    }
    if not settings["no_gloo"]:
        contenders["Gloo's broadcast"] = rank.gloo()
    results: dict[str, list[Round]] = {name: [] for name in contenders}
    for _ in range(1 + settings["rounds"]):
        for name, contender in contenders.items():
            results[name].append(rank.measure(contender))
    results = {name: rounds[1:] for name, rounds in results.items()}
    if settings["faults"]:
        killed, frozen = 2 * rank.ranks_per_host, 3 * rank.ranks_per_host
        results["broadcast, a relay killed"] = [rank.measure(rank.broadcast, killed, signal.SIGKILL)]
        results["call_all, a relay frozen"] = [
            rank.measure(partial(rank.call_all, frozen), frozen, signal.SIGSTOP)
        ]
    if agent.rank == 0:
        print(json.dumps(results), flush=True)
    else:
        time.sleep(60)
    # A frozen rank would hold up a shutdown.
    os._exit(0)


if __name__ == "__main__":
    main()
