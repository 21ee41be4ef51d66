"""Publishers and receivers that die, freeze or come late."""

import contextlib
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, eventually, group, joined, meeting, together, with_short_timeout, worker
from weights import OnDevice, assert_same, make_weights, received, step, synced, zeros_like

import tensorcall as tc
from tensorcall import training
from tensorcall.training import _accelerator

CLOSE = "tensorcall:internal/model/model/close"

RECEIVER = """
    import numpy as np
    from tensorcall import training
    sync, model = training.ModelSync(agent), {"w": np.zeros(4 << 20, np.int16)}
    agent.serve(lambda: sync.pull(into=model) and None, name="pull")
    agent.watch_members(lambda change: change.member.rank == agent.rank and print("joined"))
"""


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_peer_that_holds_the_version_and_has_stopped_holds_up_no_other(fault):
    options = {**meeting(), "elastic": True, "heartbeat_timeout": None}
    model = {"w": torch.randint(1000, (4 << 20,), dtype=torch.int16)}
    copy = zeros_like(model)
    with (
        joined(options, rank=0) as publisher,
        joined(options, rank=1) as agent,
        worker(options, RECEIVER, rank=2, elastic=True, heartbeat_timeout=None) as peer,
    ):
        server, client = training.ModelSync(publisher), training.ModelSync(agent)
        assert peer.stdout.readline() == "joined\n"
        server.publish(model)
        publisher.with_options(retry=tc.Retry()).call(2, "pull")
        peer.send_signal(fault)
        for _ in range(2):
            client.pull(into=copy, timeout=WAIT_LIMIT)
            assert_same(copy, model)
            step(model)
            server.publish(model)


def test_a_newcomer_catches_up_from_a_peer_unless_that_has_changed_or_freed_its_model():
    model = make_weights()
    with synced(5) as (agents, (server, veteran, *newcomers)):
        copy = zeros_like(model)
        server.publish(model)
        veteran.pull(into=copy)
        step(model)
        server.publish(model)
        fetched = veteran.prefetch(copy)
        eventually(lambda: has_closed(agents[0], 2))
        own = newcomers[0].pull(into=zeros_like(model))
        assert_same(own, model)
        # On a busy machine, the publisher stands in for the rest.
        eventually(lambda: received(agents[2], [1]) > 100_000)

        fetched.apply()
        copy["layer0"].zero_()
        own.clear()
        for newcomer in newcomers[1:]:
            assert_same(newcomer.pull(into=zeros_like(model)), model)


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_newcomer_catches_up_from_a_device_only_while_its_owner_is_seeding(is_applied, monkeypatch):
    reads = []
    read = _accelerator.Accelerator.read
    monkeypatch.setattr(_accelerator.Accelerator, "read", lambda *each: read(*each) or reads.append(1))
    model = make_weights()

    def catch_up(agent):
        assert_same(training.ModelSync(agent).pull(into=zeros_like(model)), model)
        return received(agent, [1])

    with synced(4) as (agents, (server, veteran, _, late)):
        copy = {name: each.as_subclass(OnDevice) for name, each in zeros_like(model).items()}
        server.publish(model)
        veteran.pull(into=copy)
        step(model)
        server.publish(model)
        with veteran.seeding():
            fetched = veteran.prefetch(copy)
            if is_applied:
                fetched.apply()
            eventually(lambda: has_closed(agents[0], 2))
            # On a busy machine, the publisher may stand in for all of a pull.
            eventually(lambda: catch_up(agents[2]) > 100_000)
        count, tensor = len(reads), weakref.ref(copy["layer0"])
        del copy, fetched
        assert_same(late.pull(into=zeros_like(model)), model)
        assert len(reads) == count
        eventually(lambda: tensor() is None)


def test_a_prefetch_may_be_dropped_while_a_newcomer_reads_the_device(monkeypatch):
    model = make_weights()
    copy = {name: each.clone().as_subclass(OnDevice) for name, each in model.items()}
    with synced(3) as (agents, (server, veteran, _)), veteran.seeding():
        server.publish(model)
        veteran.pull(into=copy)
        unapplied = [veteran.prefetch(copy)]
        eventually(lambda: has_closed(agents[0], 2))
        read = _accelerator.Accelerator.read
        monkeypatch.setattr(_accelerator.Accelerator, "read", lambda *each: unapplied.clear() or read(*each))

        def is_read_by_a_newcomer():
            assert_same(training.ModelSync(agents[2]).pull(into=zeros_like(model)), model)
            return not unapplied

        # On a busy machine, the publisher may stand in for all of a pull.
        eventually(is_read_by_a_newcomer)


def test_seeding_ends_with_the_last_of_the_blocks_that_overlap():
    model = make_weights()
    copy = {name: each.as_subclass(OnDevice) for name, each in zeros_like(model).items()}
    with synced() as (_, (server, client)), contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        server.publish(model)
        first.enter_context(client.seeding())
        second.enter_context(client.seeding())
        first.close()
        client.pull(into=copy)
        tensor = weakref.ref(copy.pop("layer0"))
        assert tensor() is not None
        second.close()
        eventually(lambda: tensor() is None)


def has_closed(publisher, pulls):
    return (closes := publisher.stats().functions.get(CLOSE)) and closes.served.calls == pulls


def start_waiting_pull(pool, agent):
    """Returns once the publisher has its question."""
    before = agent.stats(0).sent.payload_bytes
    pull = pool.submit(training.ModelSync(agent).pull, timeout=4 * WAIT_LIMIT)
    eventually(lambda: agent.stats(0).sent.payload_bytes > before)
    agent.call(0, "echo", 0)
    return pull


def test_a_pull_that_waits_for_a_version_ends_with_its_group():
    with ThreadPoolExecutor() as pool, group() as agents:
        training.ModelSync(agents[0])
        pull = start_waiting_pull(pool, agents[1])
        together(*(lambda agent=agent: agent.shutdown(WAIT_LIMIT) for agent in agents))
        assert isinstance(pull.exception(WAIT_LIMIT), tc.PeerLostError | tc.UsageError)


def test_a_pull_goes_on_waiting_while_only_its_own_rank_is_in_shutdown():
    with ThreadPoolExecutor() as pool, group() as agents:
        server = training.ModelSync(agents[0])
        pull = start_waiting_pull(pool, agents[1])
        shutdown = pool.submit(agents[1].shutdown, WAIT_LIMIT)
        server.publish([torch.ones(2)])
        assert pull.result(WAIT_LIMIT)[0].tolist() == [1, 1]
        agents[0].shutdown(WAIT_LIMIT)
        shutdown.result(WAIT_LIMIT)


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_pull_that_waits_for_a_version_keeps_no_member_of_an_elastic_group(leaver):
    options = {**meeting(), "elastic": True}
    with ThreadPoolExecutor() as pool, joined(options, rank=0) as first, joined(options, rank=1) as second:
        first.serve(lambda value: value, name="echo")
        training.ModelSync(first)
        pull = start_waiting_pull(pool, second)
        (first, second)[leaver].shutdown(WAIT_LIMIT)
        assert isinstance(pull.exception(WAIT_LIMIT), tc.PeerLostError | tc.UsageError)


def test_a_pull_waits_for_its_publisher_to_join_until_its_deadline_or_its_agents_end():
    options = {**meeting(), "elastic": True}
    with ThreadPoolExecutor() as pool, joined(options, rank=0) as agent:
        client, forsaken = (training.ModelSync(agent, server=rank) for rank in (1, 2))
        pull, in_vain = (pool.submit(each.pull, timeout=4 * WAIT_LIMIT) for each in (client, forsaken))
        with pytest.raises(tc.TimeoutError, match="rank 1 has not joined"):
            client.pull(timeout=0.05)
        with joined(options, rank=1) as publisher:
            training.ModelSync(publisher, server=1).publish([torch.ones(2)])
            assert pull.result(WAIT_LIMIT)[0].tolist() == [1, 1]
        agent.shutdown(WAIT_LIMIT)
        assert "has left its group" in str(in_vain.exception(WAIT_LIMIT))


@contextlib.contextmanager
def at_first_write(action):
    write = _accelerator.Accelerator.write
    with pytest.MonkeyPatch.context() as patch:

        def once(*arguments):
            patch.undo()
            write(*arguments)
            action()

        patch.setattr(_accelerator.Accelerator, "write", once)
        yield


def test_a_pull_that_fails_halfway_says_so_and_the_next_one_mends_the_model():
    options = {**meeting(), "elastic": True}
    model = make_weights()
    copy = {name: each.as_subclass(OnDevice) for name, each in zeros_like(model).items()}
    with joined(options, rank=0) as agent:
        client = training.ModelSync(agent, server=1)
        with joined(options, rank=1) as publisher:
            training.ModelSync(publisher, server=1).publish(model)
            publisher.call(0, agent.serve(lambda: None, name="ping") and "ping")
            with (
                at_first_write(publisher.close),
                pytest.raises(tc.PeerLostError, match="parts of two versions, and needs another pull"),
            ):
                client.pull(into=copy)
        assert client.version == 0
        with joined(options, rank=1) as publisher:
            training.ModelSync(publisher, server=1).publish(model)
            agent.with_options(retry=tc.Retry(attempts=20, idempotent=True)).call(
                1, publisher.serve(lambda: None, name="ping") and "ping"
            )

            def interrupt():
                raise KeyboardInterrupt

            with at_first_write(interrupt), pytest.raises(KeyboardInterrupt) as raised:
                client.pull(into=copy)
            assert "needs another pull" in raised.value.__notes__[0]
            client.pull(into=copy, newer=True)
            assert client.version == 1
            assert_same(copy, model)


def test_a_step_that_fails_leaves_the_old_version():
    model = make_weights()
    copy = zeros_like(model)
    with synced() as (agents, (server, client)):
        server.publish(model)
        client.pull(into=copy)
        old = {name: each.clone() for name, each in model.items()}
        step(model)
        server.publish(model)
        # The publisher goes while the receiver looks at what it holds, which is before any delta travels.
        with pytest.MonkeyPatch.context() as patch:
            sum_stripes = _accelerator.Accelerator.sum
            patch.setattr(
                _accelerator.Accelerator, "sum", lambda *each: agents[0].close() or sum_stripes(*each)
            )
            with pytest.raises(tc.PeerLostError) as raised:
                client.pull(into={name: each.as_subclass(OnDevice) for name, each in copy.items()})
        assert "two versions" not in str(raised.value)
        assert client.version == 1
        assert_same(copy, old)


def test_a_frozen_publisher_ends_a_transfer_by_its_deadline():
    source = """
        import numpy as np
        from tensorcall import training
        training.ModelSync(agent, server=1).publish({str(n): np.full(1 << 20, n, np.int16) for n in range(4)})
        agent.watch_members(lambda change: change.member.rank == agent.rank and print("joined"))
    """

    def attempt(timeout):
        options = {**meeting(), "elastic": True, "heartbeat_timeout": None}
        with joined(options, rank=0) as agent, worker(options, source, rank=1, elastic=True) as publisher:
            assert publisher.stdout.readline() == "joined\n"
            client = training.ModelSync(agent, server=1)
            stream = client.stream(timeout=timeout)
            assert np.all(next(stream)[1] == 0)
            publisher.send_signal(signal.SIGSTOP)
            os.waitpid(publisher.pid, os.WUNTRACED)
            with pytest.raises(tc.TimeoutError, match="needs another pull"):
                list(stream)
            with pytest.raises(tc.UsageError, match="has failed"):
                next(stream)

    with_short_timeout(attempt, shortest=0.5)
