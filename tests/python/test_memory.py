"""`allocate`, `give` and `share` on the CPU. test_cuda_placement.py has them on a GPU."""

import os
import signal
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, group, meeting, output_of, program
from torch import nn

import tensorcall as tc

COUNT = 1 << 16


@dataclass
class Box:
    contents: object


def place_of(tensor):
    """The file that the first element is mapped from, and where in it. It is the same in every mapping."""
    address = tensor.data_ptr() if isinstance(tensor, torch.Tensor) else tensor.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            return inode, int(offset, 16) + address - start
    raise AssertionError("it is not mapped")


def counting(agent):
    return torch.arange(COUNT, out=agent.allocate(COUNT, torch.int64))


def is_counting(tensor):
    return tensor.tolist() == list(range(COUNT))


@pytest.fixture
def link():
    """An agent, and a function that returns the arguments of a call as its peer received them."""
    with group(transports=["shm"], allow=[Box]) as (sender, receiver):
        inbox = []
        receiver.serve(lambda *args, **kwargs: inbox.append([*args, *kwargs.values()]), name="keep")

        def deliver(*args, **kwargs):
            sender.call(1, "keep", *args, **kwargs)
            return inbox.pop()

        yield sender, deliver


@pytest.mark.parametrize("shape", [(), 0, 5, [2, 0], (3, np.int64(4)), torch.Size([300, 300])], ids=str)
def test_the_dtype_chooses_between_a_tensor_and_an_array(shape):
    agent = tc.ProcessGroupAgent(rank=0, world_size=1, tensors="numpy")
    for dtype in torch.float32, torch.bfloat16, torch.float8_e5m2, torch.bool:
        made = agent.allocate(shape, dtype, torch.device("cpu"))
        assert (type(made), made.dtype, made.shape) == (torch.Tensor, dtype, torch.empty(shape).shape)
    for dtype in np.float32, "int16", bool, np.dtype("c8"), ml_dtypes.bfloat16:
        made = agent.allocate(shape, dtype)
        assert (type(made), made.dtype, made.shape) == (np.ndarray, dtype, np.empty(shape).shape)
        assert made.flags.writeable


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((2.5, "f4"), "shape is 2.5"),
        (((2, -1), "f4"), "negative extent"),
        (((2**40, 2**40), "f4"), "too large"),
        ((2**70, "f4"), "too large"),
        ((2, "floaty"), "PyTorch's or NumPy's"),
        ((2, None), "PyTorch's or NumPy's"),
        ((2, "U3"), "only numbers"),
        ((2, ">f4"), "native byte order"),
        ((2, torch.qint8), "needs a scale"),
        ((2, "f4", "cuda:0"), "an array cannot be on a GPU"),
        ((2, torch.float32, "mps"), "device is 'mps'"),
    ],
)
def test_allocate_says_what_is_wrong(arguments, words):
    with pytest.raises(tc.UsageError, match=words):
        tc.ProcessGroupAgent(rank=0, world_size=1).allocate(*arguments)


@pytest.mark.parametrize("mark", [tc.give, tc.share])
def test_only_dense_tensors_can_be_given_or_shared(mark):
    for value in {"w": torch.ones(1)}, torch.eye(2).to_sparse(), np.array(["a"]), np.ma.array([1]), 1.0:
        with pytest.raises(tc.UsageError, match="one dense Tensor"):
            mark(value)
    with pytest.raises(tc.UsageError, match="one dense Tensor"):
        mark(torch.empty(1, device="meta"))


@pytest.mark.parametrize(
    "carry",
    [
        lambda deliver, gift: deliver(gift)[0],
        lambda deliver, gift: deliver(1, weights=gift)[1],
        lambda deliver, gift: deliver({"layer": [gift]})[0]["layer"][0],
        lambda deliver, gift: deliver(gift, Box(1))[0],
        lambda deliver, gift: deliver(Box(gift))[0].contents,
    ],
    ids=["alone", "keyword", "nested", "beside a pickle", "in a pickle"],
)
def test_a_gift_arrives_as_the_same_memory_and_leaves_an_empty_tensor(link, carry):
    agent, deliver = link
    tensor = counting(agent)
    place = place_of(tensor)
    arrived = carry(deliver, tc.give(tensor))
    assert (tensor.shape, place_of(arrived)) == ((0,), place)
    assert is_counting(arrived)
    arrived += 1


def test_a_result_can_be_a_gift(pair):
    caller, callee = pair
    tensor = counting(callee)
    place = place_of(tensor)
    callee.serve(lambda: {"weights": tc.give(tensor)}, name="fetch")
    assert place_of(caller.call(1, "fetch")["weights"]) == place


def test_a_parameter_and_an_inference_tensor_can_be_given(link):
    agent, deliver = link
    with torch.inference_mode():
        inferred = agent.allocate(COUNT, torch.bfloat16)
    for tensor in nn.Parameter(agent.allocate(COUNT, torch.float32)), inferred:
        place = place_of(tensor)
        (arrived,) = deliver(tc.give(tensor))
        assert (type(arrived), arrived.requires_grad) == (type(tensor), tensor.requires_grad)
        assert (tensor.numel(), place_of(arrived)) == (0, place)


@pytest.mark.parametrize(
    "keep", [lambda x: x[:], lambda x: x.detach(), lambda x: x.numpy()], ids=["view", "alias", "array"]
)
def test_a_gift_is_copied_while_another_view_is_alive(link, keep):
    agent, deliver = link
    tensor = counting(agent)
    view = keep(tensor)
    (arrived,) = deliver(tc.give(tensor))
    assert is_counting(arrived)
    arrived.zero_()
    assert is_counting(view)


def test_an_array_is_handed_over_once_it_has_been_dropped(link):
    agent, deliver = link
    array = agent.allocate(COUNT, np.int64)
    assert place_of(deliver(tc.give(array))[0]) != place_of(array)
    # A worker may not yet have let go of that one.
    array = agent.allocate(COUNT, np.int64)
    place = place_of(array)
    gift = tc.give(array)
    del array
    assert place_of(deliver(gift)[0]) == place


def test_a_gift_is_sent_once(link):
    agent, deliver = link
    gift = tc.give(counting(agent))
    with pytest.raises(tc.SerializationError, match="pickling failed"):
        deliver(gift, lambda: 0)
    first, second = deliver(gift, gift)
    assert first is second
    assert is_counting(first)
    with pytest.raises(tc.SerializationError, match="a gift can be sent once"):
        deliver(gift)


def test_each_receiver_of_an_encoded_gift_gets_a_copy(link):
    agent, deliver = link
    message = agent.encode(tc.give(counting(agent)))
    agent.serve(lambda: message, name="fetch")
    for receive in [lambda: deliver(message)[0], partial(agent.call, 0, "fetch")] * 2:
        arrived = receive()
        assert is_counting(arrived)
        arrived.zero_()


@pytest.mark.parametrize("mark", [tc.give, tc.share])
def test_other_memory_is_copied(link, mark):
    agent, deliver = link
    array = np.arange(COUNT)
    for arrived in deliver(mark(torch.from_numpy(array)))[0], agent.call(0, "echo", mark(array)):
        assert is_counting(arrived)
        arrived[:] = 0
        assert is_counting(array)


def test_shared_views_of_one_buffer_show_later_changes(link):
    agent, deliver = link
    flat = agent.allocate(2 * COUNT, torch.float32).zero_()
    weight = nn.Parameter(flat[:COUNT].view(256, 256).T)
    weights = {"weight": tc.share(weight), "tied": tc.share(weight), "bias": tc.share(flat[COUNT:][:256])}
    arrivals = [deliver(weights)[0], deliver(Box(weights))[0].contents, deliver(agent.encode(weights))[0]]
    flat.copy_(torch.arange(2 * COUNT))
    for arrived in arrivals:
        assert type(arrived["weight"]) is nn.Parameter
        assert arrived["tied"] is arrived["weight"]
        assert torch.equal(arrived["weight"], weight)
        assert torch.equal(arrived["bias"], flat[COUNT:][:256])


def test_a_shared_view_with_gaps_is_copied(link):
    agent, deliver = link
    tensor = counting(agent)
    (arrived,) = deliver(tc.share(tensor[::2]))
    tensor.zero_()
    assert arrived.tolist() == list(range(0, COUNT, 2))


def test_a_shared_array_says_that_it_is_read_only(pair):
    caller, callee = pair
    array = callee.allocate(COUNT, np.float32)
    array[:] = 1
    callee.serve(lambda: tc.share(array), name="fetch")
    arrived = caller.call(1, "fetch")
    with pytest.raises(ValueError, match="read-only"):
        arrived[0] = 2
    with pytest.raises(ValueError, match="WRITEABLE"):
        arrived.flags.writeable = True
    assert caller.with_options(into=torch.zeros(COUNT)).call(1, "fetch").sum() == COUNT


@pytest.mark.parametrize("has_own_handler", [False, True])
@pytest.mark.parametrize("fault", ["ctypes.memset(arrived.ctypes.data, 0, 1)", "ctypes.memset(8, 0, 1)"])
@pytest.mark.unsanitized("the sanitizer reports the fault, and exits in its own way")
def test_a_write_to_what_is_shared_is_explained_and_no_other_fault_is(fault, has_own_handler):
    source = f"""
        import ctypes, faulthandler, resource, sys, numpy as np, tensorcall as tc
        sys.path.append({str(Path(__file__).parent)!r})
        from support import group
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if {has_own_handler}:
            faulthandler.enable()
        with group() as (caller, callee):
            array = callee.allocate(1 << 20, np.uint8)
            callee.serve(lambda: tc.share(array), name="get")
            arrived = caller.call(1, "get")
            {fault}
    """
    with program(source) as process:
        errors = process.communicate(timeout=WAIT_LIMIT)[1]
    assert process.returncode == -signal.SIGSEGV
    assert errors.count("wrote to a tensor that it received by share") == ("arrived" in fault)
    assert ("Fatal Python error" in errors) == has_own_handler


def test_what_a_peer_still_shares_is_not_given_away(link):
    agent, deliver = link
    tensor = counting(agent)
    (shared,) = deliver(tc.share(tensor))
    deliver(tc.give(tensor))[0].zero_()
    assert is_counting(shared)


@pytest.mark.parametrize("mark", [tc.give, tc.share])
def test_without_shared_memory_both_are_copies(mark):
    with group(transports=["tcp"]) as (caller, _):
        assert is_counting(caller.call(1, "echo", mark(counting(caller))))


def test_the_example_keeps_weights_in_sync(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    source, options = (Path(__file__).parents[2] / "examples" / "weight_sync.py").read_text(), meeting()
    with program(source, options, 0, 2) as trainer, program(source, options, 1, 2) as inference:
        assert output_of(trainer).count("in sync: True") == 3
        assert output_of(inference) == ""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_can_free_an_allocated_array(pair):
    array = pair[0].allocate(COUNT, np.int64)
    if (child := os.fork()) == 0:
        del array
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_a_model_of_more_tensors_than_there_are_slabs_stays_in_step():
    with group() as (trainer, follower):
        kept = []
        follower.serve(kept.extend, name="load")
        weights = [trainer.allocate(8192, np.float32) for _ in range(1500)]
        trainer.call(1, "load", [tc.share(each) for each in weights])
        for index, each in enumerate(weights):
            each[:] = index
        assert [(each[0], each[-1]) for each in kept] == [(index, index) for index in range(1500)]
