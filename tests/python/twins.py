"""A model on an embedding table and one on nn.Embedding, to be trained alike."""

import contextlib
import io
from functools import partial

import torch
from tables import contents, tables
from torch import nn

from tensorcall import training

ROWS, DIM, RATE = 30, 4, 0.1
BATCHES = torch.randint(ROWS - 5, (8, 6, 3), generator=torch.Generator().manual_seed(0))
OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        self.head = nn.Linear(DIM, 1)
        nn.init.constant_(self.head.weight, 0.3)
        nn.init.zeros_(self.head.bias)

    def forward(self, ids):
        return (self.head(self.embedding(ids).sum(1) * self.embedding(ids[:, 0])).float() - 1).square().mean()


@contextlib.contextmanager
def twins(sparse=False, module=None, **options):
    """A model on a table, and one on an nn.Embedding with the same rows."""
    with tables(2, ROWS, DIM, servers=[0, 1], trainers=1, **{"lr": RATE, **options}) as (_, (_, table)):
        local = nn.Embedding.from_pretrained(torch.from_numpy(contents(table)), freeze=False, sparse=sparse)
        yield Model(training.Embedding(table, **module or {})), Model(local)


def assert_alike(ours, theirs, tolerance=1e-4):
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, check_dtype=False)
    close(torch.from_numpy(contents(ours.embedding.table)), theirs.embedding.weight.detach())
    close(ours.state_dict(), theirs.state_dict())


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def plain(model, optimizer, batches=BATCHES, between=lambda model: None):
    seen = []
    for ids in batches:
        optimizer.zero_grad()
        model(ids).backward()
        seen.append(between(model))
        optimizer.step()
    return [each for each in seen if each is not None]


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=RATE)
