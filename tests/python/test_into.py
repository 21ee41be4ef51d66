"""`into` writes all or nothing, whatever the targets are. test_reuse.py has the ordinary cases."""

import collections
import sys
import threading
import types

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, group, together

import tensorcall as tc
from tensorcall import _into

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def store():
    """Stores a value in a destination, by way of another agent."""
    with group(allow_pickle=True) as (caller, _):
        yield lambda into, value: caller.with_options(into=into).call(1, "echo", value)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


class Fussy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def read_only():
    with group() as (sender, receiver):
        weights = sender.allocate(4, torch.float32)
        sender.serve(lambda: tc.share(weights), name="weights")
        return receiver.call(0, "weights")


def with_storage_of(size):
    tensor = torch.zeros(4)
    tensor.untyped_storage().resize_(size)
    return tensor


UNWRITABLE = {
    "expanded": (lambda: torch.zeros(1).expand(4), "share memory"),
    "unfolded": (lambda: torch.zeros(4).unfold(0, 2, 1), "share memory"),
    "windows": (
        lambda: np.lib.stride_tricks.sliding_window_view(np.zeros(4), 2, writeable=True),
        "share memory",
    ),
    "meta": (lambda: torch.zeros(4, device="meta"), "meta"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.zeros(4), 1, 0, torch.qint8), "quantized"),
    "sparse": (lambda: torch.zeros(4).to_sparse(), "sparse"),
    "nested": (lambda: torch.nested.nested_tensor([torch.zeros(4)]), "nested"),
    "wrapper": (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), "Wrapper"),
    "masked": (lambda: np.ma.zeros(4), "masked"),
    "freed": (lambda: with_storage_of(0), "freed"),
    "shrunk": (lambda: with_storage_of(15), "shrunk"),
    "shared": (read_only, "came by share"),
    "view of shared": (lambda: read_only()[1:], "came by share"),
    "array of shared": (lambda: read_only().numpy()[1:], "came by share"),
}


@pytest.mark.parametrize(("make", "cause"), UNWRITABLE.values(), ids=UNWRITABLE)
def test_a_target_that_cannot_hold_a_result_is_refused(pair, make, cause):
    with pytest.raises(tc.UsageError, match=rf"into\[1\] must be .*, but it .*{cause}"):
        pair[0].with_options(into=[torch.zeros(4), make()])


@pytest.mark.parametrize(
    ("make", "spoil"),
    [(torch.zeros, lambda x: x.untyped_storage().resize_(0)), (np.zeros, lambda x: x.setflags(write=False))],
    ids=["freed", "made read-only"],
)
def test_a_target_is_checked_again_when_the_result_has_come(pair, make, spoil):
    first, second = make(4), make(4)
    pair[1].serve(lambda: (spoil(second), [make(4) + 1, make(4) + 1])[1], name="spoil")
    with pytest.raises(tc.UsageError, match=r"into\[1\]") as failure:
        pair[0].with_options(into=[first, second]).call(1, "spoil")
    assert failure.value.may_have_run
    assert not first.any()


def in_inference_mode():
    with torch.inference_mode():
        return torch.zeros(4)


WRITABLE = {
    "conjugate": lambda: torch.zeros(4, dtype=torch.cfloat).conj(),
    "conjugate of 16 bytes": lambda: torch.zeros(4, dtype=torch.cdouble).conj(),
    "negative": lambda: torch.zeros(4, dtype=torch.cfloat).conj().imag,
    "parameter": lambda: torch.nn.Parameter(torch.zeros(4)),
    "non-leaf": lambda: torch.zeros(4, requires_grad=True) * 2,
    "one of several views": lambda: torch.zeros(2, 4, requires_grad=True).unbind()[1],
    "inference": in_inference_mode,
    "with gaps": lambda: torch.zeros(4, 3, dtype=torch.int16)[:, 1],
}


@pytest.mark.parametrize("make", WRITABLE.values(), ids=WRITABLE)
@pytest.mark.parametrize("as_array", [False, True])
def test_any_other_tensor_reads_as_the_result_afterwards(store, make, as_array):
    target = make()
    sent = torch.tensor([1 + 2j, -3j, 4, 5 - 1j]).to(target.dtype)
    assert store(target, sent.numpy() if as_array else sent) is target
    assert target.tolist() == sent.tolist()


def test_a_subclass_is_written_as_a_plain_tensor_is(store):
    plain, records = torch.zeros(4), np.zeros(2, [("a", "i4")])
    store([plain.as_subclass(Fussy), records.view(np.recarray)], [torch.ones(4), np.ones(2, [("a", "i4")])])
    assert (plain.tolist(), records.tolist()) == ([1] * 4, [(1,)] * 2)


def test_autograd_notices_the_write(store):
    weight = torch.ones(4, requires_grad=True)
    loss = (weight * weight).sum()
    store(weight, torch.zeros(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("zeros", [torch.zeros, lambda size: np.zeros(size, "f4")], ids=["tensors", "arrays"])
def test_targets_may_share_memory_if_the_result_agrees_with_itself(store, zeros):
    first, matrix, values = zeros(1), zeros((3, 3)), torch.arange(9.0).reshape(3, 3)
    for views in lambda x: [x, x], lambda x: [x, x.T], lambda x: [x[:2], x[1:]]:
        with pytest.raises(tc.SerializationError, match="shares memory with another target"):
            store([first, *views(matrix)], [torch.ones(1), views(values)[0], views(-values)[1]])
        assert not first.any()
        assert not matrix.any()
    for views in lambda x: [x, x], lambda x: [x, x.T], lambda x: [x[:, 0], x[:, 1:]]:
        for separate in False, True:
            values += 1
            store(views(matrix), [view.clone() if separate else view for view in views(values)])
            assert matrix.tolist() == values.tolist()


def test_a_collectives_own_value_may_lie_in_the_targets_and_is_not_changed():
    with group(1) as (agent,):
        a, b = torch.zeros(2), torch.ones(2)
        value = collections.OrderedDict(a=b, b=a)
        back = agent.with_options(into={"a": a, "b": b}).broadcast(value)
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])
    assert (type(back), back["a"] is a, value["a"] is b) == (collections.OrderedDict, True, True)


def test_all_gather_stores_each_ranks_value():
    with group() as agents:
        rows = torch.zeros(2, 2, 3)
        together(
            *(
                lambda a=a: a.with_options(into=list(rows[a.rank])).all_gather(torch.full([3], a.rank + 1.0))
                for a in agents
            )
        )
    assert rows.tolist() == [[[1] * 3, [2] * 3]] * 2


class Frozen(dict):
    def __setitem__(self, key, item):
        raise TypeError("it is frozen")

    def update(self, other):
        raise TypeError("it is frozen")


@pytest.mark.parametrize("freeze", [types.MappingProxyType, Frozen])
def test_either_mapping_may_be_immutable(freeze):
    target = np.zeros(2)
    back = _into.receive_into(freeze({"w": target}), freeze({"w": np.ones(2)}))
    assert back["w"] is target
    assert target.tolist() == [1, 1]


def test_a_state_dict_keeps_its_metadata(store):
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert store(torch.nn.BatchNorm1d(2).state_dict(), state)._metadata == state._metadata


UNFIT = {
    "other fields": (np.zeros(2, "i4,f4"), np.ones(2, "f4,i4")),
    "other names": (np.zeros(2, [("a", "i4"), ("b", "i4")]), np.ones(2, [("b", "i4"), ("a", "i4")])),
    "fewer fields": (np.zeros(2, "i4,i4"), np.ones(2, [("f0", "i8")])),
    "other subarrays": (np.zeros(2, [("a", "i4", (2, 3))]), np.ones(2, [("a", "i4", (3, 2))])),
    "meta": (torch.zeros(2), torch.ones(2, device="meta")),
    "sparse": (torch.zeros(2), torch.ones(2).to_sparse()),
    "masked": (np.zeros(2), np.ma.masked_array([1.0, 2.0], [True, False])),
    "a Python number": (np.zeros(()), 1.0),
}


@pytest.mark.parametrize(("target", "source"), UNFIT.values(), ids=UNFIT)
def test_a_result_that_only_looks_alike_changes_nothing(store, target, source):
    first = np.zeros(2)
    with pytest.raises(tc.SerializationError, match=r"does not fit into\[1\]: expected"):
        store([first, target], [np.ones(2), source])
    assert not first.any()


ODD = {
    "reversed": np.arange(4, dtype="f4")[::-1],
    "reversed single": np.ones((1, 1), "f4")[::-1, ::-1],
    "reversed row": np.arange(3, dtype="f4")[None][::-1],
    "big-endian": np.arange(4, dtype=">f4"),
    "a field": np.array([(1, 2.0), (3, 4.0)], "i1,f4")["f1"],
    "broadcast": np.broadcast_to(np.float32(3), (2, 2)),
    "scalar": np.float32(5),
    "negative": torch.tensor([1 + 2j]).conj().imag,
}


@pytest.mark.parametrize("source", ODD.values(), ids=ODD)
def test_a_source_may_have_any_layout(store, source):
    with group(1) as (agent,):
        for receive in store, lambda into, value: agent.with_options(into=into).broadcast(value):
            for target in (
                torch.zeros(source.shape),
                np.zeros(source.shape, "f4"),
                np.zeros(source.shape, ">f4"),
            ):
                assert receive(target, source).tolist() == source.tolist()


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_ctrl_c_at_any_moment_leaves_all_or_nothing(zeros):
    """Python runs a signal handler only between the steps that a tracer sees, so this looks at each."""
    targets, written = [zeros(2) for _ in range(3)], set()

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        written.add(sum(sum(target.tolist()) for target in targets))
        return trace

    sources, before = [target + 1 for target in targets], sys.gettrace()
    sys.settrace(trace)
    try:
        _into.receive_into(targets, sources)
    finally:
        sys.settrace(before)
    assert written == {0, 6}


def test_a_future_whose_result_is_being_stored_cannot_be_cancelled(pair, monkeypatch):
    storing, go_on, check = threading.Event(), threading.Event(), _into.without_conflicts

    def slowly(writes):
        storing.set()
        go_on.wait(WAIT_LIMIT)
        return check(writes)

    monkeypatch.setattr(_into, "without_conflicts", slowly)
    targets = [np.zeros(2), np.zeros(2)]
    future = pair[0].with_options(into=targets).call_async(1, "echo", [np.ones(2), np.ones(2)])
    assert storing.wait(WAIT_LIMIT)
    was_cancelled = future.cancel()
    go_on.set()
    assert not was_cancelled
    assert np.array(future.result()).all()
