"""A CUDA tensor that came by `share` can be read like any other, and PyTorch refuses to write to it.

The stand-in driver runs no kernels. So the operators are also tried on a CPU tensor with the same guard.
"""

import copy
import io

import pytest
import torch
from cuda_support import ON_STAND_IN, remote
from cuda_tensors import COUNT, filled, is_filled, needs_kernels, paths
from support import group
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import tensorcall as tc
from tensorcall import _sharing, _write_guard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZE = 16


@pytest.fixture(scope="module")
def agents():
    with group(2) as both:
        yield both


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_kernels)])
def tensors(request, agents):
    """The sender's tensor, and the receiver's."""
    values = torch.rand(SIZE, SIZE)
    if request.param == "cuda":
        sent = agents[0].allocate(values.shape, values.dtype, "cuda").copy_(values)
        name = f"get {request.node.name}"
        agents[0].serve(lambda: tc.share(sent), name=name)
        return sent, agents[1].call(0, name)
    received = torch.from_dlpack(values)
    _sharing.mark(received, None, is_read_only=True)
    _write_guard.guard(received)
    return values, received


def linear_with(weight):
    layer = nn.Linear(SIZE, SIZE, bias=False)
    layer.load_state_dict({"weight": weight}, assign=True)
    return layer


def as_data(x):
    parameter = nn.Parameter(torch.empty_like(x))
    parameter.data = x
    return parameter


def loaded(x):
    layer = nn.Linear(SIZE, SIZE, bias=False, device=x.device)
    layer.load_state_dict({"weight": x})
    return layer.weight


def gradient(x):
    weight = nn.Parameter(x)
    (weight @ weight).sum().backward()
    return weight.grad


def step(x, **options):
    weight = nn.Parameter(x)
    weight.grad = torch.ones_like(x)
    torch.optim.Adam([weight], **options).step()


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue())).add_(1)


def rows(x):
    return torch.tensor([3, 1], device=x.device)


def halved(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return x @ x


def counted(x):
    with FlopCounterMode(display=False):
        return (x @ x).add_(x)


def with_other_memory(x):
    return x.detach().set_(x.clone()).add_(1)


@torch.library.custom_op("tensorcall_test::add_to", mutates_args=["target"])
def add_to(target: torch.Tensor, source: torch.Tensor) -> None:
    target.add_(source)


def added(x):
    add_to(total := torch.ones_like(x), x)
    return total


READS = {
    "matmul": lambda x: x @ x.T,
    "linear": lambda x: linear_with(x)(x),
    "conv": lambda x: functional.conv2d(x.view(1, 4, 8, 8), x.view(4, 4, 4, 4)),
    "embedding": lambda x: functional.embedding(rows(x), x),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3),
    "batch_norm": lambda x: functional.batch_norm(x, x[0], x[1], x[2], x[3]),
    "compiled batch_norm": lambda x: torch._native_batch_norm_legit(x, x[0], x[1], x[2], x[3], False, 0.1, 1)[
        0
    ],
    "dispatch mode": counted,
    "autocast": halved,
    "copy_": lambda x: torch.empty_like(x).copy_(x),
    "add_": lambda x: torch.ones_like(x).add_(x, alpha=2),
    "out": lambda x: torch.mul(x, 2, out=torch.empty_like(x)),
    "wrapped number": lambda x: torch.pow(2.0, x) + torch.ldexp(x, x),
    "assignment": lambda x: torch.zeros_like(x).index_put_((rows(x),), x[:2]),
    "load_state_dict": loaded,
    "data": lambda x: as_data(x) * 2,
    "autograd": gradient,
    "views": lambda x: torch.cat([x.T[1:, ::2].flatten(), *x.view(torch.int32)[:2].float()]),
    "shape in place": lambda x: x.detach().t_().unsqueeze_(0).requires_grad_(),
    "other memory": with_other_memory,
    "clone": lambda x: x.clone().zero_() + copy.deepcopy(x).mul_(2),
    "new": lambda x: x.new_tensor([1, 2]) + x.new([3, 4]) + x.new_ones(2),
    "dlpack": torch.from_dlpack,
    "save": saved,
    "vmap": torch.vmap(torch.sum),
    "custom operator": added,
}

WRITES = {
    "mul_": lambda x: x.mul_(2),
    "operator": lambda x: x.__iadd__(1),
    "item": lambda x: x.__setitem__((0, 0), 1),
    "items": lambda x: x.__setitem__(rows(x), 1),
    "out": lambda x: torch.mm(x, x, out=x),
    "view": lambda x: x.T[1:].unbind()[0].view(torch.int32).zero_(),
    "detach": lambda x: x.detach().data.fill_(1),
    "data": lambda x: nn.init.normal_(as_data(x)),
    "inplace": lambda x: functional.relu(x, inplace=True),
    "max_norm": lambda x: functional.embedding(rows(x), x, max_norm=0.1),
    "batch_norm": lambda x: functional.batch_norm(x.clone(), x[0], x[1], training=True),
    "load_state_dict": lambda x: linear_with(x).load_state_dict({"weight": torch.ones_like(x)}),
    "optimizer": lambda x: step(x, foreach=True),
    "fused optimizer": lambda x: step(x, fused=True),
    "inference_mode": torch.inference_mode()(lambda x: x[0].zero_()),
    "custom operator": lambda x: add_to(x, x.clone()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_reader_sees_the_senders_later_changes(tensors, read):
    sent, received = tensors
    for _ in range(2):
        assert torch.equal(read(received), read(sent.clone()))
        sent.mul_(0.5)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_refused(tensors, write):
    sent, received = tensors
    before = sent.clone()
    # load_state_dict raises an error of its own, with the message of ours.
    with pytest.raises((tc.UsageError, RuntimeError), match="came by share, and is read-only"):
        write(received)
    assert torch.equal(sent, before)
    assert torch.equal(received, before)


@pytest.mark.skipif(ON_STAND_IN, reason="compiling takes seconds")
def test_compiled_code_reads_it(tensors):
    sent, received = tensors

    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y @ y, lambda y: y * 2, (x,)) + x.new_tensor([1.0])

    for variant in function, torch.compile(function, fullgraph=True, backend="aot_eager"):
        assert torch.allclose(variant(received), sent @ sent + 1)


def test_a_handler_that_writes_fails_only_that_call():
    with remote("import torch") as peer, peer.agent() as agent:
        weight = agent.allocate(COUNT, torch.float32, "cuda").copy_(filled(1))
        agent.call(1, "keep", [tc.share(weight), tc.share(nn.Parameter(weight))])
        for target in "kept[0]", "kept[0][1:]", "kept[1].data":
            with pytest.raises(tc.Error, match="came by share, and is read-only: clone it first"):
                peer.run(f"{target}.copy_({target}.cpu())")
        assert is_filled(weight, 1)
        weight.copy_(filled(2))
        torch.cuda.synchronize()
        assert all(is_filled(each, 2) for each in agent.call(1, "run", "result = kept"))
        assert list(paths(agent.stats(1).sent)) == ["shared"]
