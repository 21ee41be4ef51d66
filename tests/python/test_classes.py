import datetime
import enum
import os
from collections import defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from support import group

import tensorcall as tc


@dataclass
class Batch:
    @dataclass(frozen=True, slots=True)
    class Origin:
        shard: int

    data: object
    origin: object = None


class Split(enum.IntEnum):
    TRAIN = 1


Point = namedtuple("Point", "x y")


class MakesADirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_refusal_names_the_class_and_both_ways_to_allow_it(pair):
    with pytest.raises(
        tc.SerializationError, match=r"rank 1.*test_classes\.Batch.*agent\.allow.*allow_pickle"
    ):
        pair[0].call(1, "echo", {"deep": [Batch(1)]})


def test_only_the_receiver_lists_a_class(pair):
    caller, callee = pair
    callee.serve(lambda batch, scale: batch.data * scale, name="scale")
    assert callee.allow(Batch) is Batch
    assert caller.call(1, "scale", Batch(2), scale=3) == 6
    with pytest.raises(tc.SerializationError, match=r"cannot read the result.*Batch"):
        caller.call(1, "echo", Batch(2))


def test_listing_a_class_does_not_list_what_it_holds():
    with group(allow=[Batch]) as (caller, _), pytest.raises(tc.SerializationError, match=r"Batch\.Origin"):
        caller.call(1, "echo", Batch(1, Batch.Origin(2)))


def test_listed_classes_of_every_sort_pass():
    @dataclass
    class Local:
        value: complex

    sent = [
        Batch({1}, Batch.Origin(2)),
        Split.TRAIN,
        Point(1, 2),
        datetime.date.today(),
        defaultdict(list),
        Local(1j),
    ]
    with group(allow=[Batch.Origin, *map(type, sent)]) as (caller, _):
        assert repr(caller.call(1, "echo", sent)) == repr(sent)


def test_tensors_in_an_object_stay_out_of_its_pickle():
    limits = tc.Limits(max_tensors=1)
    with group(allow=[Batch], limits=limits) as (caller, _):
        ones = np.ones(10_000)
        back = caller.call(1, "echo", Batch(ones, ones))
        assert back.data is back.origin
        assert back.data.ctypes.data % 64 == 0
        with pytest.raises(tc.SerializationError, match="max_tensors"):
            caller.call(1, "echo", Batch(ones, ones.copy()))


@pytest.mark.parametrize("listed", [[], [Batch], [MakesADirectory]])
def test_no_function_runs_without_the_opt_in(tmp_path, listed):
    with group(allow=listed) as (caller, _), pytest.raises(tc.SerializationError, match="does not accept"):
        caller.call(1, "echo", MakesADirectory(str(tmp_path / "made")))
    assert not (tmp_path / "made").exists()


def test_the_opt_in_passes_functions_classes_and_cycles():
    cycle = [Batch(None)]
    cycle[0].data = cycle
    itself = {}
    itself["self"] = itself
    with group(allow_pickle=True) as (caller, _):
        assert caller.call(1, "echo", [os.path.join, Batch, range(3)]) == [os.path.join, Batch, range(3)]
        back = caller.call(1, "echo", cycle)
        assert back[0].data is back
        back = caller.call(1, "echo", itself)
        assert back["self"] is back


def test_a_cycle_is_named_in_its_refusal(pair):
    cycle = []
    cycle.append([cycle])
    with pytest.raises(tc.SerializationError, match="list that contains itself"):
        pair[0].call(1, "echo", cycle)


def test_what_cannot_be_pickled_fails_that_call_alone(pair):
    caller, callee = pair
    callee.serve(lambda: [(n for n in range(3))], name="generate")
    with pytest.raises(tc.SerializationError, match=r"cannot encode the call of 'echo'.*lambda"):
        caller.call_async(1, "echo", lambda: 0)
    with pytest.raises(tc.SerializationError, match=r"its result cannot be sent.*generator"):
        caller.call(1, "generate")
    assert caller.call(1, "echo", 1) == 1


def test_only_classes_and_a_real_flag_are_taken(pair):
    with pytest.raises(tc.UsageError, match="only classes"):
        pair[0].allow("Batch")
    with pytest.raises(tc.UsageError, match="True or False"):
        tc.ProcessGroupAgent(rank=0, world_size=1, allow_pickle="false")


def test_rare_values_may_follow_an_object():
    with group(allow=[Batch, Split]) as (caller, callee):
        callee.serve(lambda *args, **kwargs: (args, kwargs), name="all")
        back = caller.call(1, "all", Batch(1), {Split.TRAIN: np.float32(2)}, lr=np.float64(3))
    assert back == ((Batch(1), {Split.TRAIN: 2}), {"lr": 3})
