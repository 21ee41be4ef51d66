"""A server that is restarted must not pass its initial rows off as trained ones."""

import contextlib
from functools import partial

import numpy as np
import pytest
from support import eventually, joined, meeting
from tables import contents

import tensorcall as tc
from tensorcall import training

IDS = np.arange(6)
refused = partial(pytest.raises, tc.PeerLostError, match="was restarted, and has lost its rows")


class Job(contextlib.ExitStack):
    """An elastic group whose members each make one table."""

    def __init__(self, **options):
        super().__init__()
        self.meeting = {**meeting(), "elastic": True}
        self.options = {"optimizer": "adagrad", "lr": 1, **options}
        self.agents = {}

    def start(self, rank, **options):
        if rank in self.agents:
            self.agents.pop(rank).close()
        agent = self.agents[rank] = self.enter_context(joined(self.meeting, rank=rank, name=f"member{rank}"))
        return training.EmbeddingTable(agent, "items", len(IDS), 2, **{**self.options, **options})

    def settle(self):
        def views():
            return {
                tuple((each.rank, each.incarnation) for each in own.members()) for own in self.agents.values()
            }

        eventually(lambda: [len(each) for each in views()] == [len(self.agents)])


def train(table):
    table.push(IDS, np.ones((len(IDS), 2)))
    return contents(table)


@pytest.mark.parametrize(("restarted", "synchronous"), [(1, True), (2, True), (2, False)])
def test_calls_are_refused_until_a_load(tmp_path, restarted, synchronous):
    with Job(servers=[1, 2], trainers=0, synchronous=synchronous) as job:
        table, *_ = map(job.start, range(3))
        job.settle()
        train(table)
        table.save(tmp_path)
        expected, files = train(table), sorted(tmp_path.iterdir())
        own = job.start(restarted)
        job.settle()
        assign = partial(table.assign, [restarted - 1], [[1, 1]])
        for call in partial(contents, table), partial(train, table), assign, partial(table.save, tmp_path):
            with refused():
                call()
        with refused():
            contents(own)
        assert sorted(tmp_path.iterdir()) == files
        if synchronous:
            assert np.array_equal(table.pull([2 - restarted]), expected[[2 - restarted]])
        own.load(tmp_path)
        assert np.array_equal(train(table), expected)


@pytest.mark.parametrize("server", [0, 1])
def test_a_newcomer_is_refused_though_no_earlier_client_has_called_since(server):
    with Job(servers=server, synchronous=False) as job:
        tables = [job.start(rank) for rank in range(2)]
        job.settle()
        initial = contents(tables[1 - server])
        train(tables[1 - server])
        own = job.start(server)
        with refused():
            contents(own)
        job.settle()
        own.reset()
        assert np.array_equal(contents(tables[1 - server]), initial)


def test_another_server_remembers_when_the_trainer_was_restarted_too():
    with Job(servers=[0, 1], trainers=2) as job:
        *_, table = map(job.start, range(3))
        job.settle()
        train(table)
        job.agents.pop(2).close()
        _, table = job.start(1), job.start(2)
        job.settle()
        with refused():
            contents(table)


def test_a_restart_that_loses_nothing_needs_no_load():
    with Job(servers=1, trainers=2) as job:
        *_, table = map(job.start, range(3))
        job.start(1)
        job.settle()
        trained = train(table)
        assert np.array_equal(contents(job.start(2)), trained)


def test_a_state_dict_brings_a_table_back_but_only_to_a_server_with_the_same_options():
    with Job(servers=1, trainers=0) as job:
        table, _ = map(job.start, range(2))
        job.settle()
        trained, module = train(table), training.Embedding(table)
        saved = module.state_dict()
        job.start(1, seed=1)
        job.settle()
        with pytest.raises(tc.UsageError, match="the ranks disagree"):
            module.load_state_dict(saved)
        job.start(1)
        job.settle()
        with refused():
            module.state_dict()
        module.load_state_dict(saved)
        np.testing.assert_allclose(train(table), trained - 1, atol=1e-6)
