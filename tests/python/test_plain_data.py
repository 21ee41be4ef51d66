import math
from collections import Counter, OrderedDict

import pytest
from support import group

import tensorcall as tc

VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2**63 - 1,
    2**63,
    -(2**63),
    -(2**63) - 1,
    -(7**400),
    -0.0,
    math.inf,
    math.nan,
    1 - 2j,
    "",
    "naïve \0 🙂",
    "lone \ud800",
    b"",
    b"\0\xff",
    bytes(range(256)) * 100,
    bytearray(),
    bytearray(b"ab") * 5000,
    [],
    (),
    {},
    set(),
    frozenset({(1, "a")}),
    [1, (2.0, {"k": [None, {3}]}), {(1, 2): b"x", None: 0}],
    tuple(range(2000)),
    OrderedDict(b=1, a=2),
    Counter("abb"),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: ascii(value)[:30])
def test_a_value_keeps_its_type_and_contents(echo, value):
    assert repr(echo(value)) == repr(value)


def test_an_ordered_dict_keeps_its_moved_keys_and_attributes(echo):
    sent = OrderedDict(a=1, b=2)
    sent.move_to_end("a")
    sent.note = {"version": 1}
    back = echo(sent)
    assert (list(back), back.note) == (["b", "a"], {"version": 1})


def test_keywords_collide_with_nothing(pair):
    pair[1].serve(lambda *args, **kwargs: (args, kwargs), name="all")
    keywords = {"peer": 1, "function": "f", "self": None, "timeout": 0, "mode": [], "é": 2}
    assert pair[0].call(1, "all", 1, {"a": 2}, **keywords) == ((1, {"a": 2}), keywords)
    assert pair[0].call_async(1, "all", self=1).result() == ((), {"self": 1})
    assert pair[0].call(1, "all") == ((), {})
    assert pair[0].call(1, "all", None) == ((None,), {})


def test_one_container_in_two_places_stays_one(pair):
    shared = [1]
    back = pair[0].call(1, "echo", [shared, {"again": shared}, [1]])
    assert back[0] is back[1]["again"]
    assert back[0] is not back[2]
    pair[1].serve(lambda a, b: a is b, name="same")
    assert pair[0].call(1, "same", shared, b=shared)


def test_references_that_expand_without_bound_are_refused(echo):
    value = ()
    for _ in range(100):
        value = (value, value)
    with pytest.raises(tc.SerializationError, match="max_values"):
        echo(value)


@pytest.mark.parametrize(("depth", "cause"), [(201, "max_depth"), (100_000, "more than 1000")])
def test_deep_nesting_is_refused(echo, depth, cause):
    value = []
    for _ in range(depth - 1):
        value = [value]
    with pytest.raises(tc.SerializationError, match=cause):
        echo(value)


def test_limits_can_be_changed():
    with group(limits=tc.Limits(max_message_bytes=10_000)) as (caller, _):
        assert caller.call(1, "echo", b"x" * 9000) == b"x" * 9000
        with pytest.raises(tc.SerializationError, match="max_message_bytes"):
            caller.call(1, "echo", b"x" * 10_000)


def test_a_memoryview_of_bytes_arrives_as_bytes(echo):
    assert echo(memoryview(b"abcd")[1:]) == b"bcd"


def test_a_bytearray_can_be_resized_after_its_call(echo):
    data = bytearray(1 << 20)
    echo(data)
    data.clear()
    assert echo(data) == b""
