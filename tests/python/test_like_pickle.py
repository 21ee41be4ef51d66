"""Whatever pickle carries arrives as pickle gives it."""

import pickle
import pkgutil
import random
import re

import numpy as np
import pandas as pd
import pytest
import torch
from odd_values import CONVERTED, LISTED, STANDARD, WRAPPERS, Labelled, Trainer, describe, having
from support import group

import tensorcall as tc
from tensorcall import _pickling, _standard
from tensorcall.torch._packing import pack, unpack

EVERYTHING = STANDARD | LISTED | CONVERTED


def as_pickle_gives(value):
    return describe(pickle.loads(pickle.dumps(value, 5)))


@pytest.fixture(scope="module", params=["native", "drop-in"])
def round_trip(request):
    with group(allow_pickle=True) as (caller, _):
        if request.param == "native":
            yield lambda value: caller.call(1, "echo", value)
        else:
            yield lambda value: unpack(caller.call(1, "echo", pack((value,), None)))[0]


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_value_arrives_as_pickle_gives_it(round_trip, name):
    value = EVERYTHING[name]()
    assert describe(round_trip(value)) == as_pickle_gives(value)


@pytest.mark.parametrize("seed", range(4))
def test_so_does_any_mix_of_them(round_trip, seed):
    choices = random.Random(seed)
    for _ in range(50):
        kinds = choices.choice([STANDARD, EVERYTHING])
        made = [kinds[name]() for name in choices.sample(sorted(kinds), 3)]
        for _ in range(choices.randint(1, 4)):
            made.append(choices.choice(WRAPPERS)(choices.choices(made, k=choices.randint(1, 3))))
        assert describe(round_trip(made)) == as_pickle_gives(made)


def test_columns_that_pandas_would_copy_on_write_arrive_apart(round_trip):
    frame = pd.DataFrame({"price": [1.0, 2.0]})
    frame["original"] = frame["price"]
    back = round_trip(frame)
    back.loc[back.price > 1, "price"] = 0
    assert back.to_dict("list") == {"price": [1, 0], "original": [1, 2]}


def test_the_notes_of_torch_compile_leave_a_tensor_plain(pair):
    output = torch.compile(lambda x: x + 1, backend="aot_eager", dynamic=True)(torch.zeros(2))
    assert vars(output)
    assert pair[0].with_options(mode="tensor_zip").call(1, "echo", [output])[0].tolist() == [1, 1]


@pytest.mark.parametrize("attribute", [1, Trainer.Config(1)])
def test_a_borrowed_tensor_keeps_its_attributes(attribute):
    with group(allow=[Trainer.Config]) as (caller, _):
        assert caller.call(1, "echo", tc.borrow(having(torch.ones(2), note=attribute))).note == attribute


def test_a_named_result_keeps_its_names_through_into(pair):
    values, best = torch.zeros(1), torch.arange(3.0).topk(1)
    back = pair[0].with_options(into=(values, None)).call(1, "echo", best)
    assert (back.values is values, back.indices.item()) == (True, 2)


@pytest.mark.parametrize("name", STANDARD)
def test_a_standard_value_needs_no_listing_and_no_unpickler(echo, monkeypatch, name):
    monkeypatch.setattr(_pickling.Unpickler, "load", None, raising=False)
    value = STANDARD[name]()
    assert describe(echo(value)) == as_pickle_gives(value)


def test_standard_values_need_no_listing_within_a_listed_class():
    value = Labelled([make() for make in STANDARD.values()], "all")
    with group(allow=[Labelled]) as (caller, _):
        assert describe(caller.call(1, "echo", value)) == as_pickle_gives(value)


@pytest.mark.parametrize("name", LISTED)
def test_the_advice_in_a_refusal_works(name):
    value, listed = LISTED[name](), []
    with group(1) as (agent,):
        while True:
            try:
                back = agent.call(0, "echo", value)
                break
            except tc.SerializationError as error:
                named = re.search(r"agent\.allow\((\S+)\)", str(error))[1]
            assert named not in listed
            listed.append(named)
            agent.allow(pkgutil.resolve_name(named if "." in named else f"builtins.{named}"))
    assert describe(back) == as_pickle_gives(value)


def test_without_the_opt_in_a_producer_is_its_tensor_and_a_table_is_refused(echo):
    assert echo(CONVERTED["producer"]()).tolist() == [1, 1]
    for table in *LISTED["frames"](), *LISTED["arrow"]():
        with pytest.raises(tc.SerializationError, match="does not accept"):
            echo(table)


def test_a_receiver_of_arrays_gets_a_tensor_with_attributes_as_an_array():
    with group(tensors="numpy") as (caller, _):
        assert type(caller.call(1, "echo", STANDARD["attributes"]()[0])) is np.ndarray


HUGE = range(10**12)


@pytest.mark.parametrize(
    "items",
    [
        ("collections.deque", HUGE, None),
        ("collections.defaultdict", "print", {}),
        ("collections.defaultdict", None, HUGE),
        ("fractions.Fraction", "1e999999999", None),
        ("numpy.ndarray", (1,), "C", HUGE),
        ("numpy.ndarray", HUGE, "C", [1]),
        ("os.mkdir", "made"),
        ("torch.layout", "load"),
        ("torch.return_types", "torch"),
        ("torch.Tensor", torch.ones(1), HUGE),
    ],
    ids=lambda items: items[0],
)
def test_wrong_parts_of_a_standard_value_fail_their_call(echo, monkeypatch, items):
    split = _standard.split
    monkeypatch.setattr(_standard, "split", lambda value: items if value is ... else split(value))
    with pytest.raises(tc.SerializationError, match="cannot read its arguments"):
        echo(...)
