"""Weighted means, on the host and on other devices."""

import threading
import weakref

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, group

import tensorcall as tc
from tensorcall import training
from tensorcall.training import _average

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


@pytest.fixture(params=["host", "device"])
def make(request, monkeypatch):
    """The second has PyTorch's operations do the work, as they do for a GPU."""
    if request.param == "device":
        monkeypatch.setattr(_average, "is_on_device", torch.is_tensor)
    return training.Average


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_mean_of_many_is_as_exact_as_its_dtype(make, dtype):
    generator = torch.Generator().manual_seed(0)
    models = (3 + torch.randn(500, 7, 301, generator=generator, dtype=torch.complex128)).to(torch.complex128)
    models = (models if dtype.is_complex else models.real).to(dtype)
    weights = torch.rand(500, generator=generator, dtype=torch.float64) * 1e6
    average = make()
    for model, weight in zip(models, weights, strict=True):
        average.add({"w": model.T}, weight)
    expected = (models.to(torch.complex128).permute(2, 1, 0) * weights).sum(2) / weights.sum()
    expected = (expected if dtype.is_complex else expected.real).to(dtype)
    torch.testing.assert_close(
        average.result()["w"], expected, atol=0, rtol=max(torch.finfo(dtype).eps, 3e-6)
    )
    assert (average.count, average.weight) == (500, pytest.approx(weights.sum().item()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_survives_and_is_rounded_as_by_pytorch(make, dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    same, between = make(), make()
    for weight in 0.3, 0.9, 7:
        same.add([halves], weight)
    is_number = ~halves.isnan()
    assert torch.equal(same.result()[0].view(torch.int16)[is_number], halves.view(torch.int16)[is_number])
    assert same.result()[0][~is_number].isnan().all()
    neighbours = halves[halves.isfinite() & ((halves.abs() > 1e-30) | (halves == 0))]
    between.add([neighbours[1:]])
    between.add([neighbours[:-1]])
    assert torch.equal(
        between.result()[0], ((neighbours[1:].double() + neighbours[:-1].double()) / 2).to(dtype)
    )


@pytest.mark.parametrize(("rule", "expected"), [("max", [[10, -1], [True]]), ("mean", [[4, -4], [False]])])
def test_integers_follow_their_rule(make, rule, expected):
    average = make(integers=rule)
    average.add([torch.tensor([99, 99]), torch.tensor([True])], 0)
    average.add([torch.tensor([10, -1]), torch.tensor([True])], 1)
    average.add([torch.tensor([1, -5]), torch.tensor([False])], 2)
    assert [each.tolist() for each in average.result()] == expected


def test_lists_of_arrays_and_modules_come_back_in_their_form():
    average = training.Average()
    zeros = np.zeros(2, np.float32)
    average.add([zeros, zeros, np.int64(3)])
    average.add((np.ones(2, ">f4"), np.full(2, 4, np.float32), np.array(5)), 3)
    np.testing.assert_equal(average.result(), [[0.75, 0.75], [3, 3], 5])
    assert [type(each) for each in average.result()] == [np.ndarray] * 3

    norm, average = torch.nn.BatchNorm1d(3), training.Average()
    average.add(norm)
    average.add(dict(reversed(norm.state_dict().items())))
    assert average.result()._metadata == norm.state_dict()._metadata
    norm.load_state_dict(average.result())


def test_tensors_on_a_device_never_come_to_the_host():
    # A tensor there has no elements, so any copy to the host raises.
    model = {"w": torch.empty(3, dtype=torch.float16, device="meta"), "n": torch.tensor(2, device="meta")}
    average = training.Average()
    for step in 1, 3:
        average.add({**model, "step": torch.tensor(float(step))})
    result = average.result()
    assert [(each.device.type, each.dtype) for each in result.values()] == [
        ("meta", torch.float16),
        ("meta", torch.int64),
        ("cpu", torch.float32),
    ]
    assert result["step"] == 2


@pytest.mark.parametrize(
    ("model", "weight", "text"),
    [
        ({"a": torch.ones(2), "b": torch.ones(3)}, 1, "'b'.* where the first model has"),
        ({"a": torch.ones(2), "b": torch.ones(2).double()}, 1, "float64"),
        ({"a": torch.ones(2), "c": torch.ones(2)}, 1, "'c'"),
        ({"a": torch.ones(2)}, 1, "has 1 tensors"),
        ({"a": torch.ones(2), "b": torch.ones(2).to_sparse()}, 1, "'b' must be a dense"),
        ({"a": torch.ones(2), "b": torch.ones(2)}, float("nan"), "weight must be finite"),
        ("weights", 1, "this is a str"),
    ],
)
def test_a_model_that_does_not_fit_changes_nothing(make, model, weight, text):
    average = make()
    with pytest.raises(tc.UsageError, match="no average"):
        average.result()
    average.add({"a": torch.zeros(2), "b": torch.zeros(2)})
    with pytest.raises(tc.UsageError, match=text):
        average.add(model, weight)
    assert (average.count, average.result()["a"].tolist()) == (1, [0, 0])


def test_no_model_is_kept(make):
    average, model = make(), torch.ones(10)
    average.add([model])
    storage = weakref.ref(model.untyped_storage())
    del model
    assert storage() is None


def test_results_of_calls_are_added_without_those_that_fail_or_are_late():
    over = threading.Event()
    with group() as (server, client):

        @client.serve
        def train(value):
            if value == 0:
                over.wait(WAIT_LIMIT)
            return [np.array([1 / value])], value

        average = training.Average()
        errors = average.add_results(server.call_async(1, "train", value) for value in (1, "2", 4))
        errors.update(average.add_results([server.call_async(1, "train", 0)], timeout=0.01))
        over.set()
    assert {place: type(error) for place, error in errors.items()} == {1: TypeError, 0: tc.TimeoutError}
    assert average.result()[0].tolist() == [pytest.approx(2 / 5)]


@pytest.mark.unsanitized("the sanitizer's `new` aborts where it should throw")
def test_a_model_too_large_for_memory_is_refused_and_changes_nothing():
    huge, average = [np.broadcast_to(np.float32(1), (2**25, 2**25))], training.Average()
    with pytest.raises(tc.UsageError, match="not enough memory"):
        average.add(huge)
    average.add([np.ones(2)])
    assert (average.count, average.result()[0].tolist()) == (1, [1, 1])
