"""training.Embedding on several trainers, against nn.Embedding."""

from functools import partial

import pytest
import torch
from support import meeting, output_of, program, together
from tables import contents, tables
from torch import nn

import tensorcall as tc
from tensorcall import training

DATA_PARALLEL = """
import contextlib
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
import tensorcall as tc
from tensorcall import training

torch.set_num_threads(1)
agent = tc.ProcessGroupAgent()
dist.init_process_group("gloo", init_method={store!r}, rank=agent.rank, world_size=2)
batches = torch.randint(20, (6, 2, 5), generator=torch.Generator().manual_seed(agent.rank))


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = embedding, nn.Linear(3, 1)

    def forward(self, ids, extra=0, looks_up=True):
        rows = self.embedding(ids) if looks_up else torch.ones(3)
        return self.head(rows).square().mean() + extra * rows.sum()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def scaled(model, **options):
    model = DistributedDataParallel(model, **options)
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for step, (first, second) in enumerate(batches):
        optimizer.zero_grad(set_to_none=step < 4)
        with model.no_sync():
            scaler.scale(model(first)).backward()
        # Only one rank overflows, and only in its table.
        scaler.scale(model(second, 1e38 if (step, agent.rank) == (2, 1) else 0)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.module.head.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15


def in_buckets(model):
    scaled(model, gradient_as_bucket_view=True)


def sometimes_unused(model):
    model = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = sgd(model)
    for step, ids in enumerate(batches):
        optimizer.zero_grad()
        model(ids, looks_up=step % 3 > agent.rank).backward()
        optimizer.step()


def sharded(model):
    model = DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for ids in batches:
        optimizer.zero_grad()
        model(ids).backward()
        optimizer.step()


def by_hand(model):
    optimizer = sgd(model)
    for ids in batches:
        optimizer.zero_grad()
        for half in ids:
            model(half).backward()
            for each in model.parameters():
                dist.all_reduce(each.grad.data)
                each.grad /= 2
        optimizer.step()


with agent:
    loops = scaled, in_buckets, sometimes_unused, sharded, by_hand
    for loop, average in *((each, True) for each in loops), (by_hand, False), (scaled, None), (by_hand, None):
        name = f"{{loop.__name__}} {{average}}"
        table = training.EmbeddingTable(agent, name, 20, 3, servers=[0, 1], lr=0.1, average=average)
        ours = Model(training.Embedding(table))
        theirs = Model(nn.Embedding.from_pretrained(table.pull(torch.arange(20)), freeze=False))
        refused = pytest.raises(tc.UsageError, match="average=True")
        with refused if average is None else contextlib.nullcontext():
            loop(ours)
            loop(theirs)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), msg=lambda text: name + text)
dist.destroy_process_group()
print("alike")
"""


def test_data_parallel_loops_give_what_they_do_on_nn_embedding(tmp_path, monkeypatch):
    source, options = DATA_PARALLEL.format(store=(tmp_path / "store").as_uri()), meeting()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # DistributedDataParallel gives advice on standard error.
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    with program(source, options, 0, 2) as first, program(source, options, 1, 2) as second:
        assert together(partial(output_of, first), partial(output_of, second)) == ["alike\n"] * 2


def test_gradients_that_an_agent_averages_stay_tied_to_the_rows():
    def train(agent, table):
        model = training.Embedding(table)
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu")
        assert len(agent.all_gather(list(model.parameters()))) == 2
        for factor in 1, 1e38 * agent.rank, 2:
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([agent.rank, 2])).sum() * factor).backward()
            gathered = agent.all_gather([each.grad for each in model.parameters()])
            for parameter, *gradients in zip(model.parameters(), *gathered, strict=True):
                parameter.grad = torch.stack(gradients).mean(0)
            scaler.step(optimizer)
            scaler.update()

    with tables(2, 3, 1, trainers=[0, 1], average=True, init_std=0) as (agents, both):
        together(*(partial(train, *each) for each in zip(agents, both, strict=True)))
        assert contents(both[0]).tolist() == [[-1.5], [-1.5], [-3]]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_one_trainers_part_cannot_be_clipped_but_can_be_scaled(clip, foreach):
    with tables(2, 2, 1, trainers=[0, 1], init_std=0) as (_, (table, other)):
        model = training.Embedding(table)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model(torch.tensor([1])).backward()
        with pytest.raises(tc.UsageError, match="needs the whole gradient"):
            clip(model.parameters(), 0.1, foreach=foreach)
        model.handle.grad = 3 * model.handle.grad.clone()
        model.handle.grad.data *= 2
        together(optimizer.step, other.leave)
        assert contents(table).tolist() == [[0], [-6]]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_trainers_stay_in_step_when_batches_do_not_reach_the_table():
    def train(module, batches):
        optimizer = torch.optim.SparseAdam(module.parameters(), lr=0.1)
        for ids in batches:
            optimizer.zero_grad()
            if ids:
                module(torch.tensor(ids)).square().sum().backward()
            optimizer.step()

    first, second = [[0], [], [], [1]], [[1], [], [0, 2], [1]]
    with tables(2, 3, 2, servers=[0, 1], optimizer="adam") as (_, both):
        local = nn.Embedding.from_pretrained(torch.from_numpy(contents(both[0])), freeze=False, sparse=True)
        train(local, [a + b for a, b in zip(first, second, strict=True)])
        together(
            *(partial(train, training.Embedding(a), b) for a, b in zip(both, (first, second), strict=True))
        )
        torch.testing.assert_close(torch.from_numpy(contents(both[0])), local.weight.detach())
