"""Backward passes across workers, beyond what PyTorch's own tests try."""

import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import eventually
from torch import nn
from torch.utils.checkpoint import checkpoint
from workers import allow_time_to_compile, on_rank_zero

import tensorcall as tc
from tensorcall.torch import autograd, rpc
from tensorcall.torch.optim import DistributedOptimizer

# The first optimizer imports much of PyTorch, which the forked ranks then need not.
torch.optim.SGD([torch.ones(1)])

tracked = []


@on_rank_zero()
def test_a_chain_of_residual_calls_is_walked_once():
    value = leaf = torch.ones(1, dtype=torch.float64, requires_grad=True)
    with autograd.context() as context:
        for _ in range(50):
            value = value + rpc.rpc_sync(1, torch.clone, (value,))
        autograd.backward(context, [value])
        assert autograd.get_gradients(context)[leaf] == 2**50


def double_in_place(tensor):
    return tensor.mul_(2)


def has_leaf_parameters(first, module):
    return all(
        type(each) is nn.Parameter and each.is_leaf and each.requires_grad for each in module.parameters()
    )


@on_rank_zero()
def test_a_parameter_is_recorded_unless_it_is_part_of_a_module():
    layer = nn.Linear(2, 2)
    with autograd.context() as context:
        assert rpc.rpc_sync(1, has_leaf_parameters, (layer.weight, layer))
        autograd.backward(context, [rpc.rpc_sync(1, double_in_place, (layer.bias,)).sum()])
        assert autograd.get_gradients(context)[layer.bias].tolist() == [2, 2]


@on_rank_zero()
def test_a_graph_that_cannot_be_followed_is_explained():
    with autograd.context():
        old = rpc.rpc_sync(1, torch.sum, (torch.ones(2, requires_grad=True),))
    with pytest.raises(RuntimeError, match="goes on to rank 1"):
        old.backward()
    with autograd.context() as context, pytest.raises(RuntimeError, match="another autograd context"):
        autograd.backward(context, [2 * old])


@on_rank_zero()
def test_a_checkpoint_works_unless_it_is_reentrant():
    layer, batch = nn.Linear(1, 1), torch.ones(1, requires_grad=True)
    with autograd.context() as context:
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            autograd.backward(context, [checkpoint(layer, batch, use_reentrant=True)])
        autograd.backward(context, [checkpoint(layer, batch, use_reentrant=False)])
        assert autograd.get_gradients(context)[layer.bias] == 1


def first_of(first, second):
    return first


@on_rank_zero()
def test_the_unused_part_of_a_message_gets_no_gradient_and_callbacks_record_their_calls():
    used, unused = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    with autograd.context() as context:
        future = rpc.rpc_async(1, first_of, (used, unused))
        result = future.then(lambda done: rpc.rpc_sync(1, torch.mul, (done.wait(), 3))).wait()
        autograd.backward(context, [result])
        assert autograd.get_gradients(context) == {used: 3}


def doubled_and_root(tensor):
    return 2 * tensor, tensor.sqrt()


@on_rank_zero()
def test_an_unused_result_with_an_infinite_derivative_and_a_frozen_leaf_add_nothing():
    zero, frozen = torch.zeros(1, requires_grad=True), torch.ones(1, requires_grad=True)
    with autograd.context() as context:
        loss = rpc.rpc_sync(1, doubled_and_root, (zero,))[0] + rpc.rpc_sync(1, torch.neg, (frozen,))
        frozen.requires_grad_(False)
        autograd.backward(context, [loss])
        assert autograd.get_gradients(context) == {zero: 2}


def change_part(whole, part):
    part.mul_(3)
    return whole * 1


@on_rank_zero()
def test_a_change_to_one_of_two_views_that_overlap_is_refused():
    hidden = torch.ones(4, requires_grad=True) * 1
    with autograd.context() as context, pytest.raises(RuntimeError, match="overlap"):
        autograd.backward(context, [rpc.rpc_sync(1, change_part, (hidden, hidden[:2])).sum()])


@on_rank_zero()
def test_a_view_stays_in_its_graph_whatever_the_mode_in_which_it_arrives():
    leaf = torch.ones(2, 2, requires_grad=True)
    with autograd.context() as context:
        for mode in torch.no_grad, torch.inference_mode:
            future = rpc.rpc_async(1, torch.select, (leaf, 1, 0))
            with mode():
                column = future.wait()
            autograd.backward(context, [column.sum()])
        assert autograd.get_gradients(context)[leaf].tolist() == [[2, 0], [2, 0]]


def die_in_backward(tensor):
    result = 2 * tensor
    result.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    return result


@on_rank_zero(size=3, survivors=(0, 1), rpc_timeout=0)
def test_a_death_during_backward_fails_it_everywhere():
    with autograd.context() as context:
        first = rpc.rpc_sync(1, torch.clone, (torch.ones(1, requires_grad=True),))
        last = rpc.rpc_sync(1, rpc.rpc_sync, (2, die_in_backward, (first,)))
        with pytest.raises(tc.Error, match="worker2"):
            autograd.backward(context, [last])


def track(tensor):
    leaf = torch.ones(1, requires_grad=True)
    tracked.append(weakref.ref(leaf))
    return leaf * tensor


def count_tracked():
    return sum(each() is not None for each in tracked)


def track_and_die():
    with autograd.context():
        rpc.rpc_sync(0, track, (1,))
        os.kill(os.getpid(), signal.SIGKILL)


@on_rank_zero(size=3, survivors=(0, 1))
def test_a_context_is_freed_everywhere_when_it_ends_or_its_creator_dies():
    with autograd.context() as context:
        autograd.backward(context, [rpc.rpc_sync(1, rpc.rpc_sync, (2, track, (1,)))])
        assert rpc.rpc_sync(2, count_tracked) == 1
    eventually(lambda: rpc.rpc_sync(2, count_tracked) == 0)
    with pytest.raises(tc.PeerLostError):
        rpc.rpc_sync(2, track_and_die)
    assert tracked
    eventually(lambda: count_tracked() == 0)


@on_rank_zero()
def test_a_step_leaves_grad_and_unused_parameters_alone():
    used, unused = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    unused.grad = before = torch.ones(1)
    idle = rpc.remote(1, torch.ones, (1,), {"requires_grad": True})
    optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.RRef(used), rpc.RRef(unused), idle], lr=0.25)
    with autograd.context() as context:
        autograd.backward(context, [2 * used])
        optimizer.step(context)
    assert (used.item(), unused.item(), idle.to_here().item()) == (0.5, 1, 1)
    assert used.grad is None
    assert unused.grad is before


teacher = torch.full((2,), 3.0, requires_grad=True)


def teach(tensor):
    return tensor * teacher


def count_gradients(context):
    return len(autograd.get_gradients(context))


@on_rank_zero()
def test_a_call_with_grad_mode_off_is_not_recorded():
    leaf = torch.ones(2, requires_grad=True)
    for mode in torch.no_grad, torch.inference_mode:
        with autograd.context() as context:
            with mode():
                direct, later = rpc.rpc_sync(1, teach, (leaf,)), rpc.remote(1, teach, (leaf,))
            taught = rpc.remote(1, teach, (leaf,))
            with mode():
                fetched = taught.to_here()
            targets = [direct.clone(), later.to_here(), fetched.clone()]
            assert [each.requires_grad for each in targets[:2]] == [False, False]
            autograd.backward(context, [(leaf * each).sum() for each in targets])
            assert autograd.get_gradients(context)[leaf].tolist() == [9, 9]
            assert rpc.rpc_sync(1, count_gradients, (context,)) == 0


@on_rank_zero()
def test_a_step_works_with_grad_mode_off():
    weight = rpc.remote(1, torch.ones, (1,), {"requires_grad": True})
    optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=0.25)
    with autograd.context() as context:
        autograd.backward(context, [2 * weight.to_here()])
        with torch.no_grad():
            optimizer.step(context)
    assert weight.to_here().item() == 0.5


def double_and_leave_grad_off(tensor):
    result = 2 * tensor
    torch.set_grad_enabled(False)
    return result


@rpc.functions.async_execution
def double_and_answer_in_inference_mode(tensor):
    future, result = torch.futures.Future(), 2 * tensor
    tracked.append(lambda: future.set_result(result))
    return future


def answer_in_inference_mode():
    eventually(lambda: tracked)
    with torch.inference_mode():
        tracked.pop()()


@on_rank_zero()
def test_a_reply_is_recorded_whatever_the_mode_in_which_it_is_sent():
    leaf = torch.ones(1, requires_grad=True)
    with autograd.context() as context:
        future = rpc.rpc_async(1, double_and_answer_in_inference_mode, (leaf,))
        rpc.rpc_sync(1, answer_in_inference_mode)
        autograd.backward(context, [rpc.rpc_sync(1, double_and_leave_grad_off, (future.wait(),))])
        assert autograd.get_gradients(context)[leaf] == 4


@on_rank_zero()
def test_hooks_after_accumulation_see_the_contexts_gradient():
    first, second = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    first.grad = second.grad = before = torch.full((1,), 100.0)
    seen = []
    first.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.item()))
    node = torch.autograd.graph.get_gradient_edge(second).node
    node.register_hook(lambda *_: seen.append(second.grad.item()))
    with autograd.context() as context:
        found = []
        for leaf in first, first, second, second:
            autograd.backward(context, [rpc.rpc_sync(1, torch.mul, (leaf, 3))])
            found.append(autograd.get_gradients(context)[leaf])
    assert seen == [each.item() for each in found] == [3, 6, 3, 6]
    assert (first.grad is before, second.grad is before, before.item()) == (True, True, 100)


@on_rank_zero()
def test_an_optimizer_in_backward_steps_once_for_each_of_concurrent_passes():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.zero_grad())

    def train(scale):
        with autograd.context() as context:
            autograd.backward(context, [weight + rpc.rpc_sync(1, torch.mul, (weight.clone(), scale))])
            return autograd.get_gradients(context)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(train, range(40))) == [{}] * 40
    assert (weight.item(), weight.grad) == (-sum(range(1, 41)), None)


@on_rank_zero()
def test_a_hook_that_raises_leaves_grad_as_it_was():
    leaf = torch.ones(1, requires_grad=True)
    with autograd.context() as context:
        with (
            leaf.register_post_accumulate_grad_hook(lambda _: 1 / 0),
            pytest.raises(RuntimeError, match="ZeroDivisionError"),
        ):
            autograd.backward(context, [2 * leaf])
        assert leaf.grad is None
        leaf.register_post_accumulate_grad_hook(lambda _: None)
        with ThreadPoolExecutor(1) as threads:
            threads.submit(autograd.backward, context, [3 * leaf]).result()
        assert autograd.get_gradients(context)[leaf] == 3


@on_rank_zero()
def test_compiled_code_makes_each_kind_of_call_and_the_pass_itself():
    for rank in 0, 1:
        rpc.rpc_sync(rank, allow_time_to_compile)
    held = rpc.remote(1, torch.full, ((2,), 2.0))

    def forward(x):
        x = x + rpc.rpc_sync(1, torch.mul, (x + 1, 2))
        x = 2 * rpc.rpc_async(1, torch.neg, (x,)).then(lambda done: done.wait().neg()).wait()
        x = 2 * rpc.remote(1, torch.clone, (rpc.RRef(x).local_value(),)).to_here()
        x = held.rpc_sync().mul(x) + held.rpc_async().mul(x).wait() + held.remote().mul(x).to_here()
        return x.sum()

    def step(x):
        with autograd.context() as context:
            autograd.backward(context, [compiled(x)])
            return autograd.get_gradients(context)[x]

    compiled = torch.compile(forward, backend="aot_eager")
    leaf = torch.ones(2, requires_grad=True)
    compiled(leaf)
    assert step(leaf).tolist() == [72, 72]
    assert torch.compile(step, backend="aot_eager")(leaf).tolist() == [72, 72]
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compiler.reset()
        with pytest.raises(tc.UsageError, match="compiled autograd"):
            torch.compile(step, backend="aot_eager")(leaf)
        assert step(leaf).tolist() == [72, 72]
    assert leaf.grad is None
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: rpc.rpc_sync(1, torch.neg, (x,)), backend="eager", fullgraph=True)(leaf)


@on_rank_zero()
def test_a_tensor_whose_gradient_could_not_come_back_is_refused():
    rows = torch.nested.as_nested_tensor([torch.ones(2, requires_grad=True)] * 2, layout=torch.jagged)
    with autograd.context():
        with pytest.raises(
            RuntimeError, match="no gradient can flow back through a call for a nested tensor"
        ):
            rpc.rpc_sync(1, torch.numel, (rows,))
        assert rpc.rpc_sync(1, len, ([rows.detach()],)) == 1


def describe_parameter(parameter):
    return isinstance(parameter, torch.nn.Parameter), parameter.note, parameter * 2


@on_rank_zero()
def test_a_recorded_parameter_arrives_as_one_with_its_attributes():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.note = "kept"
    with autograd.context() as context:
        is_parameter, note, doubled = rpc.rpc_sync(1, describe_parameter, (weight,))
        autograd.backward(context, [doubled.sum()])
        assert (is_parameter, note, autograd.get_gradients(context)[weight].item()) == (True, "kept", 2)
