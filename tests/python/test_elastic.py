"""Groups that members join and leave, and calls that are made again."""

import contextlib
import gc
import logging
import queue
import traceback
import weakref
from pathlib import Path

import pytest
from support import WAIT_LIMIT, eventually, group, joined, meeting, output_of, program, worker

import tensorcall as tc


@pytest.fixture
def options():
    return meeting()


@pytest.fixture
def founder(options):
    with joined(options, elastic=True, rank=0, name="founder") as agent:
        yield agent


@pytest.fixture
def news(founder):
    """Returns the next change after the founder's own joining."""
    changes = queue.Queue()
    founder.watch_members(changes.put)
    assert changes.get(timeout=WAIT_LIMIT) == tc.MemberChange(kind="joined", member=founder.members()[0])
    return lambda: changes.get(timeout=WAIT_LIMIT)


def actor(options, name="actor", rank=-1, source=""):
    return worker(options, source, elastic=True, rank=rank, name=name)


def test_a_member_joins_leaves_and_takes_its_name_back(options, founder, news):
    incarnations = set()
    for ending in "shutdown", "kill", "shutdown":
        with actor(options, rank=1 if not incarnations else -1) as process:
            change = news()
            assert (change.kind, change.member.rank, change.member.name) == ("joined", 1, "actor")
            assert (founder.members()[1], founder.world_size) == (change.member, 2)
            assert founder.call("actor", "getpid") == process.pid
            incarnations.add(change.member.incarnation)
            if ending == "kill":
                process.kill()
            else:
                founder.call("actor", "stop")
                assert output_of(process) == ""
            assert news() == tc.MemberChange(kind="left", member=change.member)
            assert founder.world_size == 1
    assert len(incarnations) == 3


def test_a_member_is_given_a_rank_and_a_name(options, founder):
    agent = tc.ProcessGroupAgent(elastic=True, **options)
    seen = queue.Queue()
    assert agent.watch_members(callback := lambda change: seen.put(change.member)) is callback
    assert (agent.rank, agent.world_size) == (-1, 0)
    with agent:
        assert (agent.rank, agent.world_size, founder.name_of(1)) == (1, 2, agent.name)
        assert [seen.get(timeout=WAIT_LIMIT) for _ in range(2)] == agent.members()
        assert repr(agent).endswith("rank 1 of an elastic group>")


def test_members_keep_working_when_rank_0_is_killed(options):
    with (
        actor(options, "founder", rank=0) as founder,
        joined(options, elastic=True, rank=1) as agent,
        actor(options, rank=2) as other,
    ):
        eventually(lambda: agent.world_size == 3)
        founder.kill()
        eventually(lambda: [member.rank for member in agent.members()] == [1, 2])
        assert agent.call("actor", "getpid") == other.pid
        agent.call("actor", "stop")
        assert output_of(other) == ""
        eventually(lambda: agent.world_size == 1)
        agent.shutdown(WAIT_LIMIT)


def test_a_retry_reaches_the_restarted_peer_unless_the_call_may_have_run(options, founder, news):
    def caller(**fields):
        return founder.with_options(retry=tc.Retry(attempts=10_000, backoff=0.01, max_backoff=0.05, **fields))

    with actor(
        options, rank=1, source="agent.serve(lambda: print('ran') or stop.wait(), name='work')"
    ) as first:
        news()
        futures = []
        for each in caller(), caller(idempotent=True), caller(idempotent=True).with_options(retry=None):
            futures.append(each.call_async("actor", "work"))
            assert first.stdout.readline() == "ran\n"
        first.kill()
    cautious, idempotent, once = futures
    for lost in cautious.exception(), once.exception():
        assert (type(lost), lost.may_have_run) == (tc.PeerLostError, True)
    unsent, cancelled = (caller().call_async("actor", "work") for _ in range(2))
    assert cancelled.cancel()
    with actor(options, rank=1, source="agent.serve(os.getpid, name='work')") as second:
        assert (idempotent.result(), unsent.result()) == (second.pid, second.pid)


def test_a_callback_may_make_calls_and_one_that_fails_is_logged(caplog):
    with group() as (agent, _):
        echoes = []
        agent.watch_members(lambda change: 1 / 0)
        agent.watch_members(lambda change: echoes.append(agent.call(change.member.rank, "echo", change.kind)))
        eventually(lambda: echoes == ["joined"] * 2)
    assert caplog.text.count("ZeroDivisionError") == 2


def test_a_callback_does_not_keep_its_agent_alive(options):
    def make(join):
        agent = tc.ProcessGroupAgent(elastic=True, rank=0, **options)
        agent.watch_members(lambda change: agent.name)
        with agent if join else contextlib.nullcontext():
            return weakref.ref(agent)

    agents = [make(join) for join in (False, True)]
    eventually(lambda: gc.collect() >= 0 and not any(agent() for agent in agents))


def test_exit_and_fork_are_clean_while_a_callback_runs():
    source = """
        import itertools, os, sys, threading, warnings
        import tensorcall as tc
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
        agent, started = tc.ProcessGroupAgent(elastic=True), threading.Event()

        @agent.watch_members
        def fork_and_compute(change):
            if (child := os.fork()) == 0:
                for use in agent.members, lambda: agent.watch_members(print):
                    try:
                        use()
                    except tc.UsageError:
                        print("refused")
                return
            print(os.waitpid(child, 0)[1])
            started.set()
            any(False for _ in itertools.count())

        agent.join()
        started.wait()
        sys.exit(7)
    """
    with program(source) as process:
        assert output_of(process, status=7) == "refused\nrefused\n0\n"


def test_only_a_plain_function_can_watch(founder):
    async def later(change):
        pass

    for callback, cause in (later, "async def"), ("name", "takes a function"):
        with pytest.raises(tc.UsageError, match=cause):
            founder.watch_members(callback)


def test_keywords_override_the_environment(monkeypatch):
    monkeypatch.setenv("TENSORCALL_ELASTIC", "1")
    assert tc.ProcessGroupAgent(rank=0, world_size=3).world_size == 0
    assert tc.ProcessGroupAgent(rank=0, world_size=3, elastic=False).world_size == 3
    monkeypatch.setenv("TENSORCALL_HEARTBEAT_TIMEOUT", "0.001")
    with pytest.raises(tc.UsageError, match="at least"):
        tc.ProcessGroupAgent()
    tc.ProcessGroupAgent(heartbeat_timeout=None)


def test_the_token_shows_in_no_repr_log_or_error(options, caplog):
    secret, shown = "s3cr3t", []
    with (
        caplog.at_level(logging.DEBUG, "tensorcall"),
        joined(options, elastic=True, rank=0, token=secret) as agent,
    ):
        for token in secret + "!", secret.encode(), secret + "\ud800":
            with pytest.raises(tc.Error) as caught, joined(options, elastic=True, token=token):
                pass
            shown += *traceback.format_exception(caught.value), str(caught.value.__context__)
        shown += repr(agent), repr(vars(agent)), repr(agent.members())
    assert "token" in "".join(shown)
    assert secret not in "".join(shown) + caplog.text


def test_the_example_finishes_though_an_actor_is_killed(options):
    source = (Path(__file__).parents[2] / "examples" / "elastic.py").read_text()
    without_rank = "import os; del os.environ['RANK']\n" + source
    with program(source, options) as learner:
        with program(without_rank, options):
            assert learner.stdout.readline().endswith(" joined\n")
        with program(without_rank, options) as second:
            assert output_of(second) == ""
        assert f"total reward: {sum(n * n for n in range(20))}\n" in output_of(learner)


@pytest.mark.parametrize("attempt", range(5))
def test_a_newcomer_has_joined_even_if_rank_0_dies_as_it_tells_of_it(options, attempt):
    with actor(options, "founder", rank=0) as founder, joined(options, elastic=True, rank=1) as agent:
        agent.watch_members(lambda change: change.member.rank == 2 and founder.kill())
        with actor(options, rank=2) as newcomer:
            eventually(lambda: [member.rank for member in agent.members()] == [1, 2])
            assert agent.call(2, "getpid") == newcomer.pid
