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


def as_one_tensor(model):
    optimizer = sgd(model)
    for step, ids in enumerate(batches):
        optimizer.zero_grad()
        model(ids).backward()
        parameters = list(model.parameters())[:: 1 if step < 3 else -1]
        flat = torch.cat([each.grad.view(-1) for each in parameters]) * (1 + agent.rank)
        dist.all_reduce(flat)
        flat /= 5
        for each, piece in zip(parameters, flat.split([each.numel() for each in parameters])):
            if step % 2:
                each.grad.copy_(piece.view_as(each))
            else:
                each.grad = piece.view(each.shape)
        optimizer.step()


def gathered_and_summed(model):
    optimizer = sgd(model)
    for ids in batches:
        optimizer.zero_grad()
        for half in ids[: 1 + agent.rank]:
            model(half).backward()
        gathered = agent.all_gather([each.grad for each in model.parameters()])
        for each, *gradients in zip(model.parameters(), *gathered):
            each.grad = torch.stack(gradients).sum(0)
        optimizer.step()


def uneven(model, **options):
    wrapper, optimizer = DistributedDataParallel(model), sgd(model)
    with wrapper.join(**options):
        for ids in batches[agent.rank :]:
            optimizer.zero_grad()
            wrapper(ids).backward()
            optimizer.step()
        if isinstance(model.embedding, training.Embedding):
            model.embedding.table.leave()


def joining(model):
    uneven(model, divide_by_initial_world_size=False)


with agent:
    loops = scaled, in_buckets, sometimes_unused, sharded, by_hand, as_one_tensor
    loops += gathered_and_summed, joining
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
    table = training.EmbeddingTable(agent, "uneven", 20, 3, servers=[0, 1], lr=0.1, average=True)
    with pytest.raises(tc.UsageError, match="divide_by_initial_world_size=False"):
        uneven(Model(training.Embedding(table)))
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


@pytest.mark.parametrize("weights", [(1 / 12, 1 / 12), (0.25, 0.75), (1, 0)])
def test_a_combination_that_the_servers_cannot_make_is_refused(weights):
    def train(agent, table):
        model = training.Embedding(table)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model(torch.tensor([agent.rank])).backward()
        gathered = torch.stack(agent.all_gather(model.handle.grad))
        combined = (gathered * torch.tensor(weights).view(2, 1, 1, 1)).sum(0)
        # The first trainer cannot tell its own gradient from one that was never combined.
        if weights != (1, 0) or agent.rank == 1:
            for write in model.handle.grad.copy_, partial(setattr, model.handle, "grad"):
                with pytest.raises(tc.UsageError, match="neither the mean nor the sum"):
                    write(combined)
        optimizer.step()

    with tables(2, 2, 1, trainers=[0, 1], average=True, init_std=0) as (agents, both):
        together(*(partial(train, *each) for each in zip(agents, both, strict=True)))
        assert contents(both[0]).tolist() == [[-0.5], [-0.5]]


@pytest.mark.parametrize("flatten", [torch.cat, torch._utils._flatten_dense_tensors])
def test_all_gradients_as_one_tensor_cannot_be_measured_or_sent(flatten):
    with tables(2, 2, 1, trainers=[0, 1], average=True) as ((agent, _), (table, _)):
        model = nn.Sequential(training.Embedding(table), nn.Linear(1, 1))
        torch.optim.SGD(model.parameters())
        model(torch.tensor([1])).backward()
        flat = flatten([each.grad.flatten() for each in model.parameters()])
        for use in torch.norm, lambda each: (each / 2)[:2].abs(), partial(agent.call, 1, "echo"):
            with pytest.raises(tc.Error, match="needs the whole gradient"):
                use(flat)
        assert flat[1:].tolist() == [model[1].weight.grad.item(), 1]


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
