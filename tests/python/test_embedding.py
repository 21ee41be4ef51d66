"""Embedding tables against PyTorch's, and their faults."""

from functools import partial

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, eventually, group, joined, meeting, together, with_short_timeout, worker
from tables import contents, tables
from torch import nn

import tensorcall as tc
from tensorcall import training

OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}


def local_copy(table):
    return nn.Embedding.from_pretrained(torch.from_numpy(contents(table)), freeze=False, sparse=True)


def loss_of(embedding, ids):
    # Two lookups, one of which gets an expanded gradient.
    return (embedding(ids).sum(1) - 1).square().mean() + embedding(ids[:, 0]).sin().sum()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("servers", "dim", "average"), [(1, 8, False), (3, 5, True)])
def test_synchronous_steps_equal_those_of_one_process(optimizer, servers, dim, average):
    options = {"servers": range(servers), "optimizer": optimizer, "lr": 0.05, "average": average}
    with tables(servers + 2, 200, dim, **options) as (_, all_tables):
        modules = [training.Embedding(table) for table in all_tables[servers:]]
        local = local_copy(all_tables[0])
        reference = OPTIMIZERS[optimizer](local.parameters(), lr=0.05)
        batches = torch.randint(150, (12, 2, 8, 6), generator=torch.Generator().manual_seed(0))
        for step, halves in enumerate(batches):
            if step == 8:
                reference.param_groups[0]["lr"] = modules[0].lr = modules[1].lr = 0.01
            together(*(loss_of(*each).backward for each in zip(modules, halves, strict=True)))
            reference.zero_grad()
            (sum(loss_of(local, ids) for ids in halves) / (2 if average else 1)).backward()
            reference.step()
        np.testing.assert_allclose(contents(all_tables[0]), local.weight.detach(), rtol=1e-4, atol=1e-5)


def test_a_module_accumulates_until_its_step():
    with tables(1, 10, 2, lr=1, init_std=0) as (_, (table,)):
        module = training.Embedding(table, auto_step=False)
        ids = torch.tensor([[1, 1, 2]], dtype=torch.int32)
        for _ in range(2):
            nn.Sequential(module, nn.Flatten())(ids).sum().backward()
            ids += 1
        assert not contents(table).any()
        assert (module.step(), module.step()) == (1, 1)
        assert contents(table)[:5, 0].tolist() == [0, -2, -3, -1, 0]
        with torch.no_grad():
            assert not module(ids).requires_grad


def test_a_backward_pass_that_fails_leaves_no_gradient_behind():
    with tables(1, 4, 1, lr=1, init_std=0) as (_, (table,)):
        module = training.Embedding(table)
        scale = torch.ones(1, requires_grad=True) * 1
        scale.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (module(torch.tensor([0])) * scale).sum().backward()
        module(torch.tensor([1])).sum().backward()
        assert contents(table)[:, 0].tolist() == [0, -1, 0, 0]


def test_gradients_of_any_layout_count_alike():
    ids = torch.arange(24).reshape(2, 3, 4) % 7
    values = torch.randn(2, 3, 4, 5, dtype=torch.float64)
    expanded = values[:, :1].float().expand(2, 3, 4, 5)
    permuted = values.float().permute(1, 0, 3, 2).contiguous().permute(1, 0, 3, 2)
    with tables(1, 7, 5, lr=1) as (_, (table,)):
        for gradients in (
            values,
            expanded,
            permuted,
            torch.ones(1).expand(2, 3, 4, 5),
            values.float().numpy()[::-1],
        ):
            table.assign(range(7), np.zeros((7, 5)))
            table.push(ids, gradients)
            expected = np.zeros((7, 5))
            np.subtract.at(expected, ids.numpy(), np.asarray(gradients))
            np.testing.assert_allclose(contents(table), expected, atol=1e-5)
        assert (table.pull(3).shape, table.pull([]).shape, table.push([], np.empty((0, 5)))) == (
            (5,),
            (0, 5),
            1,
        )


def test_rows_start_normal_and_alike_on_any_number_of_servers():
    with (
        tables(1, 5000, 6, seed=3) as (_, (one,)),
        tables(3, 5000, 6, seed=3, servers=[2, 0, 1]) as (_, many),
    ):
        rows = contents(one)
        assert np.array_equal(rows, contents(many[0]))
    assert np.abs(np.cov(rows.T) - np.eye(6)).max() < 0.06
    assert abs(rows.mean()) < 0.02


def test_only_distinct_rows_travel():
    with tables(2, 10**6, 8, init_std=0, agent_options={"transports": ["tcp"]}) as (agents, (_, table)):
        ids = np.arange(100_000) % 100 * 9973
        table.push(ids, table.pull(ids))
        stats = agents[1].stats(0)
        assert stats.sent.wire_bytes + stats.received.wire_bytes < 100 * 2 * (32 + 4) + 2000


@pytest.mark.parametrize(
    ("ids", "gradients", "text"),
    [
        ([1, 10], np.ones((2, 2)), "id 10 is out of range: the table 'items' has 10 rows"),
        ([1, -1], np.ones((2, 2)), "id -1 is out of range"),
        (np.array([2**63], np.uint64), np.ones((1, 2)), "out of range"),
        ([1.5], np.ones((1, 2)), "ids must be integers"),
        (torch.tensor([True]), np.ones((1, 2)), "ids must be integers"),
        ([1, 2], np.ones((2, 3)), r"of shape \(2, 2\)"),
        ([0, 1], [[1, 1], [1, np.nan]], "an infinity or a NaN"),
        ([0, 1, 1], [[1, 1], [3e38, 1], [3e38, 1]], "an infinity or a NaN"),
    ],
)
def test_a_bad_push_changes_nothing_and_the_step_goes_on(ids, gradients, text):
    with tables(2, 10, 2, servers=[0, 1], lr=1, init_std=0) as (_, both):
        for _ in range(2):
            with pytest.raises(tc.UsageError, match=text):
                both[0].push(ids, gradients)
        assert together(*(partial(table.push, [3], [[1, 1]]) for table in both)) == [2, 2]
        assert np.argwhere(contents(both[0])[:, 0]).tolist() == [[3]]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"rows": 0}, "at least one row"),
        ({"rows": 2**33}, "under 2\\^32 rows"),
        ({"dim": "8"}, "dim is '8'"),
        ({"servers": [0, 0]}, "rank 0 twice"),
        ({"trainers": 2}, "rank 2, which the group does not have"),
        ({"optimizer": "adamw"}, "must be one of 'sgd'"),
        ({"lr": float("nan")}, "lr is nan"),
        ({"betas": (1, 0.9)}, "beta1 is 1"),
    ],
)
def test_bad_options_are_refused(options, text):
    agent = tc.ProcessGroupAgent(rank=0, world_size=2)
    with pytest.raises(tc.UsageError, match=text):
        training.EmbeddingTable(agent, "items", **{"rows": 10, "dim": 2, **options})


def test_a_trainer_waits_for_the_server_to_make_the_table_and_compares_their_options():
    with group() as (server, trainer):
        early = training.EmbeddingTable(trainer, "items", 10, 2)

        def make_late():
            eventually(lambda: trainer.stats(0).received.wire_bytes)
            training.EmbeddingTable(server, "items", 10, 3)

        with pytest.raises(tc.UsageError, match=r"(?s)disagree.*dim=3.*dim=2"):
            together(partial(early.pull, [0]), make_late)


def test_a_step_that_times_out_names_who_is_late_and_does_not_count():
    def attempt(timeout):
        options = {"lr": 1, "init_std": 0, "agent_options": {"call_timeout": timeout}}
        with tables(3, 4, 1, **options) as (_, (server, first, second)):
            with pytest.raises(tc.TimeoutError, match="without a push from rank 2"):
                first.push([0], [[1]])
            with pytest.raises(tc.UsageError, match="not among the trainers"):
                server.push([0], [[1]])
            assert together(partial(first.push, [1], [[1]]), second.leave) == [1, None]
            assert contents(server)[:, 0].tolist() == [0, -1, 0, 0]

    with_short_timeout(attempt)


@pytest.mark.parametrize("on_loss", ["fail", "shrink"])
def test_a_killed_trainer_fails_or_shrinks_the_step(on_loss):
    options = meeting()
    keywords = {"trainers": [0, 1], "lr": 1, "init_std": 0, "average": True, "on_loss": on_loss}
    source = f"""
        from tensorcall import training
        table = training.EmbeddingTable(agent, "items", 4, 1, **{keywords})
        agent.serve(lambda: table.push([0], [[4]]), name="push")
    """
    with (
        worker(options, source, rank=1, world_size=2) as process,
        joined(options, rank=0, world_size=2, call_timeout=None) as agent,
    ):
        table = training.EmbeddingTable(agent, "items", 4, 1, **keywords)
        theirs = agent.call_async(1, "push")
        assert table.push([0], [[2]]) == theirs.result(WAIT_LIMIT) == 2
        for _ in range(2):
            try:
                outcome = together(partial(table.push, [0], [[2]]), process.kill)[0]
            except tc.PeerLostError as error:
                outcome = "rank 1 has left" in str(error) and "failed"
            assert outcome == {"fail": "failed", "shrink": 1}[on_loss]
        assert table.pull(0) == {"fail": -3, "shrink": -7}[on_loss]


def test_an_elastic_table_takes_a_restarted_trainer_back():
    options = {**meeting(), "elastic": True}

    def table_on(agent):
        return training.EmbeddingTable(agent, "items", 4, 1, trainers=[0, 1], on_loss="shrink")

    with joined(options, rank=0) as founder:
        ours = table_on(founder)
        for _ in range(2):
            with joined(options, rank=1) as other:
                other.serve(partial(table_on(other).push, [0], [[1]]), name="push")
                back = other.call_async(1, "push")
                # Steps go on without it until its push has arrived.
                eventually(lambda: ours.push([0], [[1]]) == 2)
                assert back.result(WAIT_LIMIT) == 2
            assert ours.push([0], [[1]]) == 1


def test_a_dead_server_fails_calls():
    with tables(3, 4, 1, servers=[0, 1]) as (agents, (_, _, table)):
        before = table.pull([0])
        agents[1].close()
        with pytest.raises(tc.PeerLostError):
            table.push([0], [[1]])
        assert table.pull([0]) == before


def test_once_all_have_left_the_next_epoch_waits_for_all():
    def train(agent, table, steps):
        counts = []
        for _ in range(3):
            counts += [table.push([0], [[1]]) for _ in range(steps)]
            table.leave()
            agent.barrier()
        return counts

    with tables(2, 3, 1, trainers=[0, 1]) as (agents, both):
        counts = together(partial(train, agents[0], both[0], 1), partial(train, agents[1], both[1], 2))
        assert counts == [[2] * 3, [2, 1] * 3]


def test_modules_of_one_table_take_one_step_follow_the_dtype_and_can_be_frozen():
    with tables(1, 3, 2, optimizer="adagrad", lr=1, init_std=0) as (_, (table,)):
        first, second, frozen = (training.Embedding(table).bfloat16() for _ in range(3))
        frozen.requires_grad_(False)
        ids = torch.tensor([0])
        total = first(ids) + second(ids) + frozen(ids + 1)
        assert total.dtype == torch.bfloat16
        total.sum().backward()
        assert contents(table).tolist() == [[-1, -1], [0, 0], [0, 0]]
