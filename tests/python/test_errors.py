import asyncio
import json
import pickle
import threading
import traceback

import pytest
from support import WAIT_LIMIT, group

import tensorcall as tc


class ShardError(Exception):
    def __init__(self, shard, lock):
        self.shard, self.lock = shard, lock

    def __str__(self):
        return f"shard {self.shard} is broken"


def raised_by(agents, error):
    def failing_handler():
        raise error

    agents[1].serve(failing_handler)
    with pytest.raises(Exception) as caught:
        agents[0].call(1, "failing_handler")
    return caught.value


@pytest.mark.parametrize(
    "error",
    [
        ValueError("naïve {} %s"),
        KeyError("key"),
        AssertionError(),
        TypeError("from inside"),
        TimeoutError("not the call's"),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("bad", ("f.py", 1, 1, "x")),
    ],
    ids=repr,
)
def test_a_built_in_exception_keeps_its_type_text_and_traceback(pair, error):
    caught = raised_by(pair, error)
    assert isinstance(caught, type(error))
    assert not isinstance(caught, tc.Error)
    assert str(caught) == str(pickle.loads(pickle.dumps(caught))) == str(error)
    shown = "".join(traceback.format_exception(caught))
    assert "in failing_handler" in shown
    assert "rank 1" in shown


def test_another_class_arrives_as_a_remote_error_though_it_cannot_be_pickled(pair):
    caught = raised_by(pair, ShardError(3, threading.Lock()))
    assert type(caught) is tc.RemoteError
    assert (caught.type_name, caught.text) == ("test_errors.ShardError", "shard 3 is broken")
    assert "in failing_handler" in caught.traceback
    assert caught.traceback in str(caught)
    assert vars(pickle.loads(pickle.dumps(caught))) == vars(caught)


@pytest.mark.parametrize("options", [{"allow": [ShardError]}, {"allow_pickle": True}])
def test_a_listed_or_importable_class_is_rebuilt(options):
    with group(**options) as agents:
        caught = raised_by(agents, ShardError(3, threading.Lock()))
    assert isinstance(caught, ShardError)
    assert str(caught) == "shard 3 is broken"


def test_a_local_class_keeps_its_text_under_the_opt_in():
    class LocalError(json.JSONDecodeError):
        pass

    with group(allow_pickle=True) as agents:
        caught = raised_by(agents, LocalError("bad", "", 0))
    assert type(caught) is tc.RemoteError
    assert caught.text.startswith("bad")


@pytest.mark.parametrize(
    "error", [SystemExit(3), KeyboardInterrupt(), StopIteration(), asyncio.CancelledError()]
)
def test_exceptions_that_steer_a_program_are_not_rebuilt(pair, error):
    assert type(raised_by(pair, error)) is tc.RemoteError
    assert pair[0].call(1, "echo", 1) == 1


def test_an_exception_with_unusable_text_still_arrives(pair):
    class MuteError(Exception):
        def __str__(self):
            raise OSError

    assert "MuteError" in raised_by(pair, MuteError()).type_name


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_a_nested_timeout_is_not_the_callers_own(allow_pickle):
    gate = threading.Event()
    with group(allow_pickle=allow_pickle) as (caller, callee):
        caller.serve(gate.wait)
        callee.serve(lambda: callee.with_options(timeout=0.01).call(0, "wait", WAIT_LIMIT), name="nested")
        with pytest.raises(tc.RemoteError) as caught:
            caller.call(1, "nested")
        gate.set()
    assert caught.value.type_name == "tensorcall.TimeoutError"


def test_a_timeout_is_also_pythons(pair):
    gate = threading.Event()
    pair[1].serve(gate.wait)
    with pytest.raises(TimeoutError, match="'wait' on rank 1") as caught:
        pair[0].with_options(timeout=0.01).call(1, "wait", WAIT_LIMIT)
    gate.set()
    assert isinstance(caught.value, tc.TimeoutError)
    assert isinstance(caught.value, RuntimeError)


def test_wrong_arguments_and_unknown_functions_say_so(pair):
    with pytest.raises(tc.WrongArgumentsError, match="missing 1 required"):
        pair[0].call(1, "echo")
    with pytest.raises(tc.WrongArgumentsError, match="unexpected keyword argument 'k'"):
        pair[0].call(1, "echo", 1, k=2)
    with pytest.raises(tc.UnknownFunctionError, match="serves 'echo'"):
        pair[0].call(1, "eco")
    pair[1].serve(len)
    with pytest.raises(TypeError, match="has no len") as caught:
        pair[0].call(1, "len", 1)
    assert not isinstance(caught.value, tc.Error)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda agent: agent.call(2, "echo"), "no rank 2"),
        (lambda agent: agent.call(2**70, "echo"), "no rank"),
        (lambda agent: agent.call("nobody", "echo"), "named 'nobody'"),
        (lambda agent: agent.call(None, "echo"), "a rank or a name"),
        (lambda agent: agent.call(1, len), "is not a str"),
        (lambda agent: agent.with_options(timeout=0), "positive"),
        (lambda agent: agent.with_options(timeout=float("nan")), "NaN"),
        (lambda agent: agent.with_options(mode="zip"), "'tensor_zip'"),
        (lambda agent: agent.with_options(retry=3), "a tc.Retry or None"),
        (lambda agent: agent.serve("echo"), "function first"),
        (lambda agent: agent.serve(lambda: 0), "name="),
        (lambda agent: agent.serve(len, name="echo"), "served already"),
        (lambda agent: agent.join(), "joins once"),
    ],
)
def test_a_mistake_is_named_and_harms_nothing(pair, mistake, cause):
    with pytest.raises(tc.UsageError, match=cause):
        mistake(pair[0])
    assert pair[0].call("worker1", "echo", 1) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": "0"}, "rank cannot be '0'"),
        ({"rank": 1}, "rank"),
        ({"credit_bytes": -1}, "credit_bytes"),
        ({"transports": ["udp"]}, "udp"),
        ({"tensors": "jax"}, "'torch', 'numpy'"),
        ({"token": b"secret"}, "token cannot be a bytes"),
        ({"elastic": "yes"}, "elastic is 'yes', but must be True or False"),
        ({"tls": 1}, "True or False"),
        ({"heartbeat_timeout": 0.001}, "heartbeat_timeout.*at least"),
        ({"heartbeat_timeout": "1s"}, "heartbeat_timeout cannot be '1s'"),
        ({"eviction_timeout": -1}, "eviction_timeout is -1, but must be a positive"),
        ({"store": {}}, "set and get"),
        ({"limits": tc.Limits(max_depth=-1)}, "max_depth"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(tc.UsageError, match=cause):
        tc.ProcessGroupAgent(**{"rank": 0, "world_size": 1, **options})
