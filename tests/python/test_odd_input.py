"""Odd names and huge values give typed errors, and keep control characters out of messages and logs."""

import functools
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from support import eventually, group, meeting, output_of, program, together

import tensorcall as tc

# Each, and how a message shows it.
ODD = {
    "nul\0tail": r"nul\x00tail",
    "\x1b[2Jtail": r"\x1b[2Jtail",
    "\x9b2J\u202etail": r"\u009b2J\u202etail",
    "line\r\ntail": r"line\x0d\x0atail",
    "é" * 1_000_000: "é" * 500 + "... (2000000 bytes)",
}
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
odd_names = pytest.mark.parametrize("name", ODD, ids=["nul", "escape", "wide", "line", "huge"])


@odd_names
def test_an_error_has_all_its_text_after_an_odd_name(pair, name):
    caller, callee = pair
    shown = re.escape(ODD[name])
    with pytest.raises(tc.UnknownFunctionError, match=f"'{shown}' on rank 1 .* It serves 'echo'"):
        caller.call(1, name)
    with pytest.raises(tc.UnknownFunctionError, match=f"{shown[:3]}.* It serves 'echo'"):
        caller.fetch(caller.remote(1, name))
    with pytest.raises(tc.UsageError, match=f"named '{shown}'"):
        caller.call(name, "echo")
    with pytest.raises(tc.SerializationError, match=f"'{shown}' on rank 1 .* pickling failed"):
        caller.call(1, name, (each for each in ()))
    callee.serve(lambda: 1, name=name)
    assert caller.call(1, name) == 1
    with pytest.raises(tc.UsageError, match=f"'{shown}' is served already"):
        callee.serve(lambda: 2, name=name)
    with pytest.raises(tc.UnknownFunctionError, match=f"It serves 'echo', '{shown}'"):
        caller.call(1, "missing")


def test_a_name_that_is_not_unicode_is_a_usage_error(pair):
    caller, _ = pair
    uses = [lambda name: caller.serve(print, name=name), caller.rank_of, caller.name_of, caller.stats]
    for start in caller.call, caller.call_async, caller.send, caller.remote:
        uses += [lambda name, start=start: start(1, name), lambda name, start=start: start(name, "echo")]
    for use in uses:
        with pytest.raises(tc.UsageError, match=r"'a\\udc80', which has a lone surrogate"):
            use("a\udc80")
    with pytest.raises(tc.UsageError, match="is 3, but must be a str"):
        caller.serve(print, name=3)


@pytest.mark.parametrize("text", ["a\0b", "a\udc80", "a" * 100_000], ids=["nul", "surrogate", "huge"])
@pytest.mark.parametrize(
    "option", ["name", "master_addr", "job_id", "rendezvous_file", "network_interface", "trace", "transports"]
)
def test_an_option_with_odd_text_is_a_usage_error(option, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tc.UsageError, match=option):
        tc.ProcessGroupAgent(**{**meeting(), "rank": 0, "world_size": 1, option: text})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name, words", [("a\0b", r"a\x00b': a path cannot"), ("a\ud800", r"a\ud800': the file")]
)
def test_a_path_that_no_file_can_have_is_refused(name, words, tmp_path):
    for use in tc.load, lambda path: tc.save(1, path):
        with pytest.raises(tc.SerializationError, match=re.escape(words)):
            use(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_remote_error_has_its_whole_text_and_a_harmless_message(pair):
    class OddError(Exception):
        pass

    def fail(text):
        raise OddError(text)

    pair[1].serve(fail)
    with pytest.raises(tc.RemoteError, match=r"a\\x00\\x1b\[2Jb\n\nTraceback") as caught:
        pair[0].call(1, "fail", "a\0\x1b[2Jb")
    assert caught.value.text == "a\0\x1b[2Jb"
    assert not CONTROL.search(str(caught.value))
    with pytest.raises(tc.RemoteError) as caught:
        pair[0].call(1, "fail", "€" * 1_000_000)
    assert re.fullmatch(r"€+\.\.\. \(3000000 bytes\)", caught.value.text)


def test_logs_have_no_control_characters_and_no_forged_entry(pair, caplog):
    def fail(*_):
        raise ValueError("\x1b]0;title\x07\nWARNING forged")

    caller, callee = pair
    callee.serve(fail, name="\x1b[31mred")
    caller.send(1, "\x1b[31mred")
    eventually(lambda: "forged" in caplog.text)
    assert r"'\x1b[31mred'" in caplog.text
    assert "\nWARNING forged" not in caplog.text
    caller.watch_members(fail)
    eventually(lambda: "watch_members" in caplog.text)
    assert r"ValueError: \x1b]0;title\x07" in caplog.records[-1].exc_text
    assert not CONTROL.search("".join(each.getMessage() + (each.exc_text or "") for each in caplog.records))


def test_a_repeated_string_or_integer_travels_once(pair):
    text, number = "é" * 10_000, 1 << 80_000
    back = pair[0].call(1, "echo", [text, number] * 1000)
    assert back == [text, number] * 1000
    assert pair[0].stats(1).sent.wire_bytes < 100_000


def test_shared_containers_in_a_state_dicts_attributes_do_not_multiply(pair):
    state = OrderedDict(w=torch.ones(1))
    state.note = []
    for _ in range(60):
        state.note = [state.note, state.note]
    with pytest.raises(tc.SerializationError, match="max_values"):
        pair[0].call(1, "echo", state)


def test_a_view_within_the_peers_limits_is_sent_though_it_exceeds_the_callers():
    options = meeting()
    small = tc.ProcessGroupAgent(rank=0, world_size=2, limits=tc.Limits(max_message_bytes=4096), **options)
    large = tc.ProcessGroupAgent(rank=1, world_size=2, **options)
    large.serve(lambda array: float(array.sum()), name="sum")
    try:
        together(small.join, large.join)
        assert small.call(1, "sum", np.broadcast_to(np.ones(1), 1 << 22)) == 1 << 22
    finally:
        small.close()
        large.close()


# The first call is made before the peer's limits are known.
HUGE = """
    import sys
    import numpy as np
    import tensorcall as tc
    sys.path.insert(0, {folder!r})
    from support import group

    one = np.broadcast_to(np.ones(1), 1 << 27)
    values = [
        one,
        np.broadcast_to(np.ones(1), 1 << 59),
        np.broadcast_to(np.ones(128), (1 << 40, 128)),
        [np.broadcast_to(np.ones(1), 1 << 20) for _ in range(200)],
        np.broadcast_to(np.array("text"), 1 << 27),
        np.broadcast_to(np.array([1, 2], "M8[s]"), (1 << 40, 2)),
        ["x" * 100_000] * 100_000,
        [1 << 800_000] * 100_000,
        [b"x" * 4000] * 300_000,
    ]

    def refused(action, *arguments):
        try:
            action(*arguments)
        except tc.SerializationError as error:
            assert "max_me" in str(error), error
        else:
            raise AssertionError("it was not refused")

    def peak():
        return int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) << 10

    limits = tc.Limits(max_message_bytes=1 << 26, max_metadata_bytes=1 << 20)
    before = peak()
    for value in values:
        with group(limits=limits) as (caller, callee):
            callee.serve(lambda: value, name="get")
            refused(caller.call, 1, "echo", value)
            refused(lambda: caller.call_async(1, "echo", value).result())
            refused(caller.call, 1, "get")
            assert caller.call(1, "echo", 1) == 1
    with group() as (caller, _):
        refused(caller.encode, values[1])
        refused(caller.call, 1, "echo", values[1])
    print(peak() - before)
"""


@pytest.mark.parametrize("dtype", [object, [("name", object)], "T"], ids=str)
def test_a_huge_broadcast_array_of_objects_is_refused_before_it_is_built(dtype):
    huge = np.broadcast_to(np.zeros(1, dtype), 1 << 50)
    with group(allow_pickle=True) as (caller, _):
        for value in huge, functools.partial(len, huge):
            with pytest.raises(tc.SerializationError, match=f"this one has {1 << 50}"):
                caller.call(1, "echo", value)
        assert caller.call(1, "echo", huge[:3]).tolist() == huge[:3].tolist()


@pytest.mark.parametrize("shape", [(3, 1), (1, 4), (1, 1)])
@pytest.mark.parametrize("dtype", ["U3", "M8[s]", [("a", "u1"), ("b", "f8")]], ids=str)
def test_a_broadcast_array_of_any_dtype_arrives_and_is_saved_in_full(pair, tmp_path, dtype, shape):
    view = np.broadcast_to(np.arange(np.prod(shape)).reshape(shape).astype(dtype), (2, 3, 4)).transpose(
        2, 0, 1
    )
    tc.save(view, tmp_path / "view.pt")
    for back in pair[0].call(1, "echo", view), tc.load(tmp_path / "view.pt"):
        assert (back.dtype, back.tolist(), back.flags.writeable) == (view.dtype, view.tolist(), True)


def test_huge_values_are_refused_before_they_are_built():
    with program(HUGE.format(folder=str(Path(__file__).parent))) as process:
        assert int(output_of(process)) < 300 << 20
