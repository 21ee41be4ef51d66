"""DeepFM on synthetic clicks. Its embeddings live on rank 0, and only the rows of a batch travel.

Run it with: tensorcall run -n 3 python examples/deepfm.py
"""

import argparse

import numpy
import torch
from torch import Tensor, nn

import tensorcall as tc
from tensorcall import training

FIELDS, IDS_PER_FIELD, DIM, BATCH = 26, 100_000, 8, 1024


class DeepFM(nn.Module):
    def __init__(self, table: training.EmbeddingTable) -> None:
        super().__init__()
        # Each id has a first-order weight, and then its factors. All trainers share these rows, so the state
        # dict that they exchange leaves them out.
        self.embedding = training.Embedding(table, persistent=False)
        self.deep = nn.Sequential(nn.Flatten(), nn.Linear(FIELDS * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids: Tensor) -> Tensor:
        weights, factors = self.embedding(ids).split([1, DIM], dim=2)
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1) / 2
        logits: Tensor = weights.sum((1, 2)) + pairs + self.deep(factors).squeeze(1)
        return logits


def draw_clicks(random: numpy.random.Generator) -> tuple[Tensor, Tensor]:
    """A few ids of each field are common. Each has a hidden appeal, and the first two fields interact."""
    ids = (
        torch.from_numpy(random.zipf(1.3, (BATCH, FIELDS)) % IDS_PER_FIELD)
        + torch.arange(FIELDS) * IDS_PER_FIELD
    )
    appeal = torch.sin(ids.double() * 12.9898).float()
    return ids, torch.bernoulli(torch.sigmoid(appeal.sum(1) / 2 + 2 * appeal[:, 0] * appeal[:, 1]))


def train(agent: tc.ProcessGroupAgent, table: training.EmbeddingTable, steps: int) -> None:
    trainers = range(1, agent.world_size)
    model = DeepFM(table)
    model.load_state_dict(agent.broadcast(model.state_dict(), root=1, ranks=trainers))
    optimizer = torch.optim.Adam(model.parameters())
    random = numpy.random.default_rng(agent.rank)
    losses = []
    for step in range(1, steps + 1):
        ids, clicks = draw_clicks(random)
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids), clicks)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        # The dense layers are small. Large ones belong in DistributedDataParallel.
        gathered = agent.all_gather([each.grad for each in model.deep.parameters()], ranks=trainers)
        for parameter, *gradients in zip(model.deep.parameters(), *gathered, strict=True):
            parameter.grad = torch.stack(gradients).mean(0)
        # The table steps too, with its own optimizer.
        optimizer.step()
        losses.append(loss.item())
        if agent.rank == 1 and step % 25 == 0:
            kilobytes = (agent.stats(0).sent.wire_bytes + agent.stats(0).received.wire_bytes) / step / 1e3
            print(
                f"step {step:4}: loss {numpy.mean(losses[-25:]):.3f}, {kilobytes:.0f} kB a step", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save", metavar="FOLDER", help="write the table's checkpoint there")
    arguments = parser.parse_args()

    agent = tc.ProcessGroupAgent()
    if agent.world_size < 2:
        parser.error("it needs a server and a trainer: start it with tensorcall run -n 3")
    torch.set_num_threads(1)
    torch.manual_seed(agent.rank)
    table = training.EmbeddingTable(
        agent,
        "clicks",
        FIELDS * IDS_PER_FIELD,
        1 + DIM,
        optimizer="adagrad",
        lr=0.05,
        average=True,
        init_std=0.01,
    )
    with agent:
        if agent.rank != 0:
            train(agent, table, arguments.steps)
        if agent.rank == 1 and arguments.save:
            table.save(arguments.save)


if __name__ == "__main__":
    main()
