import gc
import threading
import warnings
import weakref
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, eventually, group
from torch import nn

import tensorcall as tc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "torch.q" not in str(d)}, key=str
)


def assert_same(back, sent):
    assert type(back) is type(sent)
    assert (back.requires_grad, back.is_conj()) == (sent.requires_grad, sent.is_conj())
    torch.testing.assert_close(back, sent, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_travels_bit_for_bit(echo, dtype):
    bits = torch.randint(0, 2 if dtype == torch.bool else 256, (3, 32), dtype=torch.uint8)
    sent = bits.view(dtype)
    for back in echo(sent), echo([sent])[0]:
        assert (back.dtype, back.shape) == (dtype, sent.shape)
        assert torch.equal(back.view(torch.uint8), bits)


MATRIX = torch.arange(24.0).reshape(4, 6)
COMPLEX = torch.complex(MATRIX, -MATRIX)
TENSORS = {
    "scalar": torch.tensor(1.5),
    "empty": torch.empty(0, 3),
    "large": torch.rand(1 << 20),
    "transposed": MATRIX.T,
    "gaps": MATRIX[1:, ::2],
    "expanded": MATRIX[0].expand(5, 6),
    "leaf": MATRIX.clone().requires_grad_(),
    "computed": MATRIX.clone().requires_grad_() * 2,
    "parameter": nn.Parameter(MATRIX),
    "frozen": nn.Parameter(MATRIX.long(), requires_grad=False),
    "conjugate": COMPLEX.conj(),
    "conjugate leaf": COMPLEX.conj()[:, ::2].requires_grad_(),
    "negative": COMPLEX.conj().imag,
    "coo": MATRIX.to_sparse(),
    "hybrid coo": MATRIX.to_sparse(1),
    "empty coo": torch.zeros(2, 2).to_sparse(),
    "coo leaf": MATRIX.to_sparse().requires_grad_(),
    "coo parameter": nn.Parameter(MATRIX.to_sparse()),
    "csr": MATRIX.to_sparse_csr(),
    "csr leaf": MATRIX.to_sparse_csr().requires_grad_(),
    "csc": MATRIX.to_sparse_csc(),
    "bsr": MATRIX.to_sparse_bsr((2, 2)),
    "bsc": MATRIX.to_sparse_bsc((2, 2)),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_arrives_as_it_was_alone_and_in_containers(echo, name):
    sent = TENSORS[name]
    for back in echo(sent), echo({"flat": sent})["flat"], echo([1, ({"deep": [sent]},)])[1][0]["deep"][0]:
        assert_same(back, sent)
        assert back.is_leaf


def test_dense_layouts_keep_their_strides(echo):
    for shape in (2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1):
        image = torch.empty(shape, memory_format=torch.channels_last)
        assert echo(image).stride() == echo([image])[0].stride() == image.stride()
    assert echo(MATRIX.T).stride() == (1, 6)


def test_an_uncoalesced_tensor_keeps_its_duplicates(echo):
    back = echo(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (10**12,)))
    assert not back.is_coalesced()
    assert (back._indices().tolist(), back._values().tolist(), back.shape) == ([[1, 1]], [2, 3], (10**12,))


def test_sparse_indices_out_of_range_are_refused(echo):
    with pytest.raises(tc.SerializationError, match="size is inconsistent"):
        echo(torch.sparse_coo_tensor([[99]], [1.0], (3,), check_invariants=False))


def test_quantized_tensors_keep_their_scales(echo):
    per_tensor = torch.quantize_per_tensor(MATRIX, 0.5, 3, torch.quint8)
    per_channel = torch.quantize_per_channel(MATRIX, torch.rand(4) + 0.1, torch.arange(4), 0, torch.qint8)
    for sent in per_tensor, per_channel:
        back = echo(sent)
        assert (back.dtype, back.qscheme()) == (sent.dtype, sent.qscheme())
        assert torch.equal(back.dequantize(), sent.dequantize())


def test_sizes_dtypes_and_devices_are_plain_data(echo):
    sent = [MATRIX.shape, torch.Size([]), torch.bfloat16, torch.device("cuda:1")]
    assert repr(echo(sent)) == repr(sent)


def test_unsorted_columns_pass_unless_one_is_out_of_range(echo):
    def row(*columns):
        return torch.sparse_csr_tensor([0, 3], columns, [1.0, 2.0, 3.0], (1, 3), check_invariants=False)

    assert echo(row(2, 1, 0)).to_dense().tolist() == [[3, 2, 1]]
    with pytest.raises(tc.SerializationError, match=r"out of range|ncols"):
        echo(row(1, 3, 0))


def test_meta_and_nested_tensors_need_the_opt_in(echo):
    odd = {"meta": torch.empty(2, device="meta"), "nested": torch.nested.nested_tensor([MATRIX, MATRIX[:1]])}
    with group(allow_pickle=True) as (caller, _):
        for name, sent in odd.items():
            with pytest.raises(tc.SerializationError, match=f"a {name} tensor.*allow_pickle"):
                echo(sent)
            assert repr(caller.call(1, "echo", sent)) == repr(sent)


def test_a_tensor_whose_storage_was_freed_is_refused(echo):
    whole = torch.ones(1000)
    view = whole[10:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(tc.SerializationError, match="freed"):
        echo(view)


def tied_model():
    model = nn.Sequential(nn.Linear(100, 100), nn.BatchNorm1d(100), nn.Linear(100, 100))
    model[2].weight = model[0].weight
    return model


def test_a_state_dict_goes_as_a_zip_with_its_metadata_and_ties(pair):
    sent = tied_model().state_dict()
    back = pair[0].call(1, "echo", sent)
    assert type(back) is OrderedDict
    assert (list(back), back._metadata) == (list(sent), sent._metadata)
    torch.testing.assert_close(back, sent, rtol=0, atol=0)
    assert back["0.weight"].data_ptr() == back["2.weight"].data_ptr()
    tied_model().load_state_dict(back)
    stats = pair[0].stats(1)
    assert stats.sent.messages["tensor_zip"] == stats.received.messages["tensor_zip"] == 1
    assert stats.sent.wire_bytes < 2 * sent["0.weight"].nbytes


def test_a_tied_parameter_stays_one_object_beside_its_data(echo):
    weight = nn.Parameter(MATRIX)
    first, data, second = echo((weight, weight.data, weight))
    assert first is second
    assert len(set(map(id, echo([weight.data, weight, weight])))) == 2
    sparse = nn.Parameter(MATRIX.to_sparse())
    assert len(set(map(id, echo([sparse, sparse])))) == 1
    assert (type(data), data.requires_grad, data.data_ptr()) == (torch.Tensor, False, first.data_ptr())


def test_a_slice_sends_only_its_own_elements():
    with group(transports=["tcp"]) as (caller, _):
        table = torch.rand(1000, 1000)
        for part in table[7], table[:, 7]:
            before = caller.stats(1).sent.wire_bytes
            back = caller.call(1, "echo", part)
            assert torch.equal(back, part)
            assert back.untyped_storage().nbytes() == 4000
            assert caller.stats(1).sent.wire_bytes - before < 5000


def test_a_received_tensor_is_the_receivers_own():
    sent = torch.zeros(1 << 18)
    with group() as (caller, callee):
        callee.serve(lambda tensor: tensor.add_(1), name="bump")
        results = [caller.call(1, "bump", sent) for _ in range(8)]
    assert not sent.any()
    assert all(result.eq(1).all() and result.data_ptr() % 64 == 0 for result in results)


def test_a_received_leaf_takes_gradients(echo):
    back = echo(nn.Parameter(torch.ones(2)))
    (back * 3).sum().backward()
    assert back.grad.tolist() == [3, 3]


def test_a_waiting_call_keeps_borrowed_memory_that_its_tensor_has_let_go_of_and_then_frees_it():
    with group(credit_bytes=1) as (caller, callee):
        gate = threading.Event()
        callee.serve(lambda value: gate.wait(WAIT_LIMIT) and value, name="wait")
        blocker = caller.call_async(1, "wait", True)
        tensor = torch.ones(1 << 22)
        storage = weakref.ref(tensor.untyped_storage())
        waiting = caller.call_async(1, "wait", tc.borrow(tensor))
        tensor.data = torch.zeros(1)
        gc.collect()
        assert storage() is not None
        gate.set()
        assert blocker.result()
        assert waiting.result().eq(1).all()
        eventually(lambda: caller.call(1, "echo", 1) and storage() is None)


def test_every_tensor_can_be_made_to_arrive_as_one_kind():
    with group(tensors="numpy") as (caller, _):
        assert caller.call(1, "echo", COMPLEX.conj()).tolist() == COMPLEX.conj().tolist()
        assert repr(caller.call(1, "echo", nn.Parameter(torch.ones(1)))) == "array([1.], dtype=float32)"
    with group(tensors="torch") as (caller, _), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(caller.call(1, "echo", MATRIX.numpy()), MATRIX)
        assert 3 in caller.call(1, "echo", {np.int64(3): "a scalar stays one"})


def test_a_result_is_received_into_a_models_own_tensors(pair):
    source, target = tied_model(), tied_model()
    pair[1].serve(source.state_dict)
    destination = target.state_dict(keep_vars=True)
    back = pair[0].with_options(into=destination).call(1, "state_dict")
    assert back["0.weight"] is target[0].weight
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_tensors_and_arrays_are_received_into_each_other(pair):
    tensor, array = torch.zeros(6, 4).T, torch.zeros(4, 6).numpy()
    pair[0].with_options(into=[tensor, array]).call(1, "echo", [MATRIX.numpy(), nn.Parameter(MATRIX)])
    assert tensor.tolist() == array.tolist() == MATRIX.tolist()


def test_bfloat16_and_inference_tensors_are_received_into(pair):
    array = np.zeros(2, ml_dtypes.bfloat16)
    with torch.inference_mode():
        tensor = torch.zeros(2, dtype=torch.bfloat16)
    sent = [np.ones(2, ml_dtypes.bfloat16), torch.ones(2, dtype=torch.bfloat16)]
    pair[0].with_options(into=[tensor, array]).call_async(1, "echo", sent).result()
    assert tensor.tolist() == array.tolist() == [1, 1]


class Image(torch.Tensor):
    pass


def test_a_listed_subclass_keeps_its_class_and_attributes(pair):
    sent = MATRIX.as_subclass(Image)
    sent.label = "cat"
    with pytest.raises(tc.SerializationError, match=r"test_torch\.Image"):
        pair[0].call(1, "echo", sent)
    for agent in pair:
        agent.allow(Image)
    back = pair[0].call(1, "echo", sent)
    assert (type(back), back.label, back.tolist()) == (Image, "cat", MATRIX.tolist())


def test_a_model_and_its_optimizer_pass_together_with_the_opt_in():
    model = tied_model()
    model[0].weight.note = "tied"
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def step(model, optimizer):
        model(torch.rand(4, 100)).square().sum().backward()
        optimizer.step()
        return model

    with group(allow_pickle=True) as (caller, callee):
        callee.serve(step)
        trained = caller.call(1, "step", model, optimizer=optimizer)
    assert trained[0].weight is trained[2].weight
    assert trained[0].weight.note == "tied"
    assert not torch.equal(trained[0].weight, model[0].weight)
