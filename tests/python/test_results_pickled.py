"""A result that takes Python code to read is sent as it was when the handler returned, or its call fails."""

import collections
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from captures import LARGE, ZEROS, Box, Stateful, Writer, holds
from numpy.lib.stride_tricks import as_strided
from support import group

import tensorcall as tc


class WritesWhenPickled:
    """As another thread could, since the interpreter may change threads in any Python code."""

    def __init__(self, *weights):
        self.weights = weights

    def __reduce__(self):
        for each in self.weights:
            each += 1
        return int, ()


Pair = collections.namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Frozen:
    contents: object


WRAPPERS = {
    "list": lambda weights: [weights],
    "object": Box,
    "namedtuple": lambda weights: Pair(weights, weights),
    "deque": lambda weights: collections.deque([weights]),
    "slots": Frozen,
}


@pytest.mark.parametrize("kind", ["array", "tensor"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_result_is_copied_before_it_is_pickled(transport, wrapper, kind):
    large, small = ZEROS[kind](), ZEROS[kind]()[:3]
    result = WritesWhenPickled(large, small), WRAPPERS[wrapper]([large, small])
    with group(transports=transport, allow_pickle=True) as (caller, server):
        server.serve(lambda: result, name="get")
        for version in range(2):
            wrapped = caller.call(1, "get")[1]
            for each in wrapped.contents if wrapper in ("object", "slots") else wrapped[0]:
                assert np.unique(each).tolist() == [version]


def test_what_a_pickle_leaves_out_or_borrows_is_not_copied():
    cache, borrowed, held = np.zeros(LARGE), np.zeros(LARGE), []

    class Probe:
        def __init__(self):
            self.cache = cache

        def __reduce__(self):
            held.append(server.stats().held_bytes)
            return int, ()

    with group(transports="tcp", allow_pickle=True) as (caller, server):
        server.serve(lambda: Box([Probe(), tc.borrow(borrowed), np.ones(LARGE)]), name="spared")
        server.serve(lambda: Box([Probe(), cache]), name="copied")
        caller.call(1, "spared")
        caller.call(1, "copied")
    assert held[0] == 0
    assert held[-1] >= cache.nbytes


class Tagged(torch.Tensor):
    pass


class Derived(Stateful):
    def __getstate__(self):
        return {"contents": self.contents.half()}


def test_a_tensor_subclass_is_copied_before_it_is_pickled():
    weights = torch.zeros(LARGE).as_subclass(Tagged)
    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: (WritesWhenPickled(weights), weights), name="get")
        arrived = caller.call(1, "get")[1]
    assert type(arrived) is Tagged
    assert holds(arrived, 0)


NOT_COPIED_FIRST = {
    "own state": Stateful,
    "array in own state": lambda weights: Stateful(weights.numpy()[:4]),
    "subclass in own state": lambda weights: Stateful(weights.as_subclass(Tagged)),
    "derived in own state": Derived,
    "array subclass": lambda weights: weights.numpy().view(np.recarray),
    "dates": lambda weights: weights.numpy().view("datetime64[s]"),
    "sparse": lambda weights: torch.sparse_coo_tensor([[0]], weights[:1], (1,), check_invariants=True),
}


@pytest.mark.parametrize("form", NOT_COPIED_FIRST)
def test_a_write_before_the_copy_fails_the_call(form):
    weights = torch.zeros(LARGE // 4)
    result = NOT_COPIED_FIRST[form](weights)
    write = (lambda: result.mul_(2)) if form == "sparse" else (lambda: weights.add_(1))
    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: [result], name="quiet")
        server.serve(lambda: [Writer(write), result], name="get")
        caller.call(1, "quiet")
        with pytest.raises(tc.SerializationError, match="was written to before it had been copied") as caught:
            caller.call(1, "get")
    assert caught.value.may_have_run


@pytest.mark.filterwarnings("ignore:Sparse .* is in beta")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("wrapper", [lambda each: each, Box])
def test_the_values_of_a_sparse_tensor_are_copied_first(wrapper, layout):
    blocks = (2, 2) if layout.startswith("b") else None
    sparse = torch.ones(8, 8).to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)
    values = sparse.values().numpy()
    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: (Writer(lambda: values[3:4].fill(2)), wrapper(sparse)), name="get")
        arrived = caller.call(1, "get")[1]
    assert getattr(arrived, "contents", arrived).to_dense().equal(torch.ones(8, 8))
    assert sparse.values().max() == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.quantize_per_tensor(torch.ones(999), 1.0, 0, torch.qint8),
        lambda: torch.nested.nested_tensor([torch.ones(500), torch.ones(3)]),
        lambda: torch._neg_view(torch.ones(999)),
    ],
)
def test_a_write_through_the_storage_of_a_tensor_that_is_read_late_fails_the_call(make):
    tensor = make()
    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: tensor, name="quiet")
        server.serve(lambda: (Writer(lambda: tensor.untyped_storage().__setitem__(5, 9)), tensor), name="get")
        caller.call(1, "quiet")
        with pytest.raises(tc.SerializationError, match="was written to"):
            caller.call(1, "get")


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.broadcast_to(np.array([None]), (1 << 40,)),
        lambda: as_strided(np.array(["ab"]), (1 << 40,), (0,)),
        lambda: as_strided(np.array(["ab"] * 4), (1 << 40, 2), (0, 16)),
        lambda: Stateful(torch.ones(1).expand(1 << 40).numpy()),
        lambda: Stateful(as_strided(np.zeros(1 << 21), (1 << 20, 1 << 20), (8, 8))),
    ],
)
def test_a_result_that_repeats_its_elements_is_refused_before_they_are_visited(make):
    view = make()
    with group(allow_pickle=isinstance(view, Stateful)) as (caller, server):
        server.serve(lambda: view, name="get")
        with pytest.raises(tc.SerializationError, match=r"broadcast array|max_"):
            caller.call(1, "get")


@pytest.mark.parametrize("columns", [64, 8])
def test_a_write_to_one_element_of_an_array_that_is_read_late_fails_the_call(columns):
    array = np.zeros((1000, 64), np.float32)[:, :columns]
    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: (Writer(lambda: array[7, 3:4].fill(1)), Stateful(array)), name="get")
        with pytest.raises(tc.SerializationError, match="was written to"):
            caller.call(1, "get")


def test_a_write_to_what_is_borrowed_or_left_out_fails_no_call():
    weights, cache = torch.zeros(LARGE), torch.zeros(2)
    writer = Writer(lambda: (weights.add_(1), cache.add_(1)))
    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: (writer, Stateful(tc.borrow(weights), cache), torch.ones(1)), name="get")
        assert holds(caller.call(1, "get")[1].contents, 1)


@pytest.mark.parametrize("change", ["replaced", "freed"])
def test_a_tensor_whose_memory_goes_while_it_is_pickled_is_sent_as_it_was_or_refused(change):
    def spoil(tensor):
        if change == "freed":
            return Writer(lambda: tensor.untyped_storage().resize_(0))
        return Writer(lambda: setattr(tensor, "data", torch.ones(3)))

    class Late:
        """It is read after the tensor's address has been taken."""

        def __dlpack__(self, **options):
            spoil(watched).write()
            return np.zeros(1).__dlpack__(**options)

    copied, watched = torch.zeros(16 * LARGE), torch.zeros(16 * LARGE)
    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: (spoil(copied), copied), name="copied")
        server.serve(lambda: (Stateful(watched), Late()), name="watched")
        assert torch.equal(caller.call(1, "copied")[1], torch.zeros(16 * LARGE))
        with pytest.raises(tc.SerializationError, match="was written to"):
            caller.call(1, "watched")


def test_views_with_wide_gaps_are_copied_first():
    numbers = torch.arange(4000.0) * 1j
    views = [numbers[::4], numbers.conj()[::4], numbers.numpy()[::-4], torch.nn.Parameter(numbers[::4])]
    expected = [(type(view), view.tolist()) for view in views]
    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: (Writer(lambda: numbers.numpy()[8:12].fill(0)), views), name="get")
        arrived = caller.call(1, "get")[1]
    assert [(type(each), each.tolist()) for each in arrived] == expected
    assert arrived[-1].requires_grad


def test_a_conjugate_view_and_what_an_array_of_objects_holds_are_copied_first():
    numbers, weights, objects = torch.zeros(4, dtype=torch.complex64), torch.zeros(4), np.empty(1, object)
    objects[0] = weights
    result = Writer(lambda: (numbers.add_(1j), weights.add_(1))), numbers.conj(), objects
    with group(allow_pickle=True) as (caller, server):
        server.serve(lambda: result, name="get")
        _, conjugate, (inner,) = caller.call(1, "get")
    assert (conjugate.tolist(), conjugate.is_conj(), inner.tolist()) == ([0] * 4, True, [0] * 4)


@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_what_an_exporter_of_dlpack_wraps_is_copied_first(kind):
    class Exporter:
        def __init__(self, inner):
            self.inner = inner

        def __dlpack__(self, **options):
            np.from_dlpack(weights)[7] += 1
            return self.inner.__dlpack__(**options)

    weights = ZEROS[kind]()
    with group() as (caller, server):
        server.serve(lambda: Exporter(weights), name="get")
        assert holds(caller.call(1, "get"), 0)
    assert weights[7] == 1
