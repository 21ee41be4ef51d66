"""Receiving into existing tensors, and encoding once."""

import numpy as np
import pytest
from support import eventually, group

import tensorcall as tc


def test_a_result_is_stored_in_the_destination_by_the_time_the_future_is_done(pair):
    target = np.zeros(1 << 16)
    into = pair[0].with_options(into=target).with_options(timeout=30)
    assert into.call(1, "echo", np.full(1 << 16, 2.0)) is target
    assert target.min() == 2
    future = into.call_async(1, "echo", np.full(1 << 16, 3.0))
    future.wait()
    assert target.min() == 3
    assert future.result() is target


def test_none_leaves_a_part_of_the_result_as_it_is(pair):
    target = np.zeros((2, 4))[:, ::2]
    back = pair[0].with_options(into={"x": (target, None)}).call(1, "echo", {"x": (np.ones((2, 2)), "step")})
    assert back["x"][0] is target
    assert (back["x"][1], target.base.tolist()) == ("step", [[1, 0, 1, 0]] * 2)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (
            {"a": np.ones(2), "b": np.ones(1)},
            r"into\['b'\]: expected float64 of shape \(2,\), found .* \(1,\)",
        ),
        ({"a": np.ones(2), "b": np.ones(2, "f4")}, "found float32"),
        ({"a": np.ones(2), "b": None}, "found NoneType"),
        ({"a": np.ones(2)}, "the key 'b'"),
        ([np.ones(2), np.ones(2)], "expected a dict"),
    ],
)
def test_a_result_that_does_not_fit_changes_nothing(pair, result, cause):
    target = {"a": np.zeros(2), "b": np.zeros(2)}
    with pytest.raises(tc.SerializationError, match=cause):
        pair[0].with_options(into=target).call(1, "echo", result)
    assert not target["a"].any()


def test_a_destination_that_cannot_be_written_is_refused_before_any_call(pair):
    for destination in np.broadcast_to(0.0, 2), {"a": [b"bytes"]}:
        with pytest.raises(tc.UsageError, match="writable"):
            pair[0].with_options(into=destination)


class Counted:
    picklings = 0

    def __reduce__(self):
        Counted.picklings += 1
        return Counted, ()


def test_a_message_encoded_once_goes_to_many_peers_in_every_style():
    with group(4, allow=[Counted], checksums=True) as agents:
        seen = []
        for agent in agents:
            agent.serve(lambda x, tag, rank=agent.rank: seen.append(rank) or x.sum(), name="total")
        message = agents[0].encode(np.ones(1 << 18), tag=Counted())
        futures = [agents[0].call_async(peer, "total", message) for peer in range(4)]
        assert [future.result() for future in futures] == [1 << 18] * 4
        assert agents[1].call(2, "total", message) == 1 << 18
        agents[0].send(3, "total", message)
        eventually(lambda: sorted(seen) == [0, 1, 2, 2, 3, 3])
    assert Counted.picklings == 1


def test_a_handler_may_return_one_encoded_value(pair):
    messages = {"one": pair[1].encode({"w": np.arange(3)}), "two": pair[1].encode(1, 2)}
    pair[1].serve(messages.get)
    assert pair[0].call(1, "get", "one")["w"].tolist() == [0, 1, 2]
    with pytest.raises(tc.SerializationError, match="one positional value"):
        pair[0].call(1, "get", "two")
    with pytest.raises(tc.SerializationError, match="only argument"):
        pair[0].call(1, "echo", [messages["one"]])


def test_modes_are_chosen_or_forced(pair):
    caller = pair[0]
    caller.call(1, "echo", b"bytes")
    caller.call(1, "echo", caller.with_options(mode="pickle").encode(b"bytes"))
    caller.with_options(mode="pickle").with_options(mode=None).call(1, "echo", b"bytes")
    assert caller.stats(1).sent.messages == {"payload_only": 2, "tensor_zip": 0, "pickle": 1}
    with pytest.raises(tc.SerializationError, match="payload_only was forced"):
        caller.with_options(mode="payload_only").call(1, "echo", 1)
