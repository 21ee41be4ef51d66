"""Federated averaging on Fashion-MNIST, split unevenly over 1,000 clients that a few workers simulate.

Run it with: tensorcall run -n 3 python examples/federated.py
It needs matplotlib, and Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import tensorcall as tc
from tensorcall import training

CLIENTS, CLIENTS_PER_ROUND, BATCH, RATE = 1000, 50, 20, 0.1
CACHE_BYTES = 32 << 20
SYNC_OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "lossless": {"compress": True},
    "bfloat16": {"compress": True, "lossy": "bfloat16"},
    "int8": {"compress": True, "lossy": "int8"},
    "top_k": {"compress": True, "lossy": "top_k"},
}
# The megabytes that have been uploaded by the end of each round, and the test accuracy then.
Curve = list[tuple[float, float]]


def read_dataset(folder: Path, seed: int) -> dict[str, Any]:
    def read(name: str, header: int) -> Any:
        return numpy.frombuffer(
            gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), numpy.uint8, offset=header
        )

    labels = read("train-labels-idx1", 8)
    # Clients differ widely in size, and each has mostly a few classes.
    random = numpy.random.default_rng(seed)
    shares = random.lognormal(0, 0.8, (CLIENTS, 1)) * random.dirichlet([0.5] * 10, CLIENTS)
    owners = numpy.empty(len(labels), numpy.int64)
    for label, share in enumerate((shares / shares.sum(0)).T):
        owners[labels == label] = random.choice(CLIENTS, numpy.count_nonzero(labels == label), p=share)
    return {
        "images": read("train-images-idx3", 16).reshape(-1, 784),
        "labels": labels,
        "owners": owners,
        "test_images": read("t10k-images-idx3", 16).reshape(-1, 784),
        "test_labels": read("t10k-labels-idx1", 8),
    }


def as_tensors(images: Any, labels: Any) -> tuple[Tensor, Tensor]:
    return torch.tensor(images, dtype=torch.float32).div_(255).sub_(0.286), torch.tensor(
        labels, dtype=torch.int64
    )


def make_model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 10))


def serve_training(
    agent: tc.ProcessGroupAgent, syncs: dict[str, training.ModelSync], data: dict[str, Any]
) -> None:
    def load(client: int) -> tuple[Tensor, Tensor]:
        own = data["owners"] == client
        return as_tensors(data["images"][own], data["labels"][own])

    cache = training.ShardCache(load, CACHE_BYTES)
    model = make_model(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)

    @agent.serve(serial=True)
    def train(option: str, clients: list[int]) -> list[int]:
        start = syncs[option].pull()
        for _, (images, labels) in cache.each(clients):
            model.load_state_dict(start)
            for batch in zip(images.split(BATCH), labels.split(BATCH), strict=True):  # type: ignore[no-untyped-call]
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()  # type: ignore[no-untyped-call]
                optimizer.step()
            if not syncs[option].push(model, weight=len(labels)):
                break  # The round has gone on without this worker.
        return cache.held


def traffic(agent: tc.ProcessGroupAgent) -> Any:
    """Megabytes up and down so far, as the transport counts them."""
    stats = [agent.stats(worker) for worker in range(1, agent.world_size)]
    return numpy.sum([(each.received.wire_bytes, each.sent.wire_bytes) for each in stats], axis=0) / 1e6


def run_rounds(
    agent: tc.ProcessGroupAgent,
    option: str,
    sync: training.ModelSync,
    data: dict[str, Any],
    rounds: int,
    seed: int,
) -> Curve:
    model = make_model(seed)
    sizes = numpy.bincount(data["owners"], minlength=CLIENTS)
    test_images, test_labels = as_tensors(data["test_images"], data["test_labels"])
    curve: Curve = []
    held: dict[int, list[int]] = {}
    start = traffic(agent)
    for number in range(1, rounds + 1):
        before = traffic(agent)
        clients = training.sample_clients(sizes.nonzero()[0], CLIENTS_PER_ROUND, seed=seed, round=number)
        workers = {each.rank: held.get(each.rank, []) for each in agent.members() if each.rank != 0}
        assignment = training.assign_clients({client: sizes[client] for client in clients}, workers)
        sync.publish(model)
        calls = {worker: agent.call_async(worker, "train", option, own) for worker, own in assignment.items()}
        # It goes on without the clients of a worker that is late or has died.
        result = sync.collect(assignment, timeout=30)
        model.load_state_dict(result.model)
        held = {
            worker: call.result() for worker, call in calls.items() if call.wait(1) and not call.exception()
        }

        with torch.no_grad():
            accuracy = 100 * (model(test_images).argmax(1) == test_labels).float().mean().item()
        up, down = traffic(agent) - before
        curve.append(((traffic(agent) - start)[0], accuracy))
        print(
            f"{option} round {number:3}: {result.updates} updates, {up:6.2f} MB up, {down:4.2f} MB down, "
            f"accuracy {accuracy:.1f}%",
            flush=True,
        )
    up, down = (traffic(agent) - start) / rounds
    last = numpy.mean([accuracy for _, accuracy in curve[-10:]])
    print(
        f"{option}: {up:.2f} MB up and {down:.2f} MB down a round, {last:.2f}% over the last 10", flush=True
    )
    return curve


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for option, curve in curves.items():
        axes.semilogx(*zip(*curve, strict=True), label=option)
    axes.set(xlabel="MB uploaded", ylabel="test accuracy, %", title="Fashion-MNIST on 1,000 clients")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
    print(f"The plot is in {path}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--sync", nargs="+", choices=SYNC_OPTIONS, default=["plain", "top_k"], help="to compare"
    )
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--plot", type=Path, default=Path("federated.png"))
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"there is no {arguments.data}: install dataset-fashion-mnist, or give --data")

    agent = tc.ProcessGroupAgent()
    if agent.world_size < 2 or arguments.rounds < 1:
        parser.error("it needs a server, a worker and a round: start it with tensorcall run -n 3")
    torch.set_num_threads(1)
    syncs = {
        name: training.ModelSync(agent, name, **SYNC_OPTIONS[name]) for name in dict.fromkeys(arguments.sync)
    }
    with agent:
        data = training.share_dataset(agent, partial(read_dataset, arguments.data, arguments.seed))
        if agent.rank != 0:
            serve_training(agent, syncs, data)
        agent.barrier()
        if agent.rank == 0:
            run = partial(run_rounds, agent, data=data, rounds=arguments.rounds, seed=arguments.seed)
            plot({option: run(option, sync) for option, sync in syncs.items()}, arguments.plot)


if __name__ == "__main__":
    main()
