"""Backward passes across workers, beyond what PyTorch's own tests try."""

import os
import random
import signal
import weakref

import pytest
import torch
from support import eventually
from torch import nn
from torch.utils.checkpoint import checkpoint
from workers import on_rank_zero

import tensorcall as tc
from tensorcall.torch import autograd, rpc
from tensorcall.torch.optim import DistributedOptimizer

tracked = []


def tangle(seed, depth, is_local, *inputs):
    """A random graph with shared and unused parts, which calls go on with on any worker."""
    choices = random.Random(seed)
    values = list(inputs)
    for _ in range(5):
        first, second = choices.choices(values, k=2)
        call = choices.randrange(3), tangle, (choices.random(), depth - 1, is_local, first, second)
        kind = choices.randrange(4 if depth else 1)
        if kind == 0:
            values.append((first * second + first).tanh())
        elif is_local:
            values += tangle(*call[2])
        elif kind == 1:
            values += rpc.rpc_sync(*call)
        else:
            values += rpc.rpc_async(*call).wait() if kind == 2 else rpc.remote(*call).to_here()
    return choices.choices(values[2:], k=2)


@on_rank_zero(size=3)
def test_random_graphs_give_the_local_gradients_and_run_hooks_once():
    for seed in range(40):
        leaves = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        expected = torch.autograd.grad(
            sum(tangle(seed, 2, True, *leaves)).sum(), leaves, materialize_grads=True
        )
        hooked = []
        leaves[0].register_hook(hooked.append)
        with autograd.context() as context:
            autograd.backward(context, [sum(tangle(seed, 2, False, *leaves)).sum()])
            found = autograd.get_gradients(context)
        torch.testing.assert_close([found.get(leaf, 0 * leaf) for leaf in leaves], list(expected))
        assert len(hooked) <= 1
        assert [leaf.grad for leaf in leaves] == [None, None]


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
def test_the_unused_part_of_a_message_gets_zeros_and_callbacks_record_their_calls():
    used, unused = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    with autograd.context() as context:
        future = rpc.rpc_async(1, first_of, (used, unused))
        result = future.then(lambda done: rpc.rpc_sync(1, torch.mul, (done.wait(), 3))).wait()
        autograd.backward(context, [result])
        assert [autograd.get_gradients(context)[each].item() for each in (used, unused)] == [3, 0]


@on_rank_zero()
def test_a_view_stays_in_its_graph_whatever_the_mode_in_which_it_arrives():
    leaf = torch.ones(2, 2, requires_grad=True)
    with autograd.context() as context:
        with torch.no_grad():
            future = rpc.rpc_async(1, torch.select, (leaf, 1, 0))
            column = future.wait()
        autograd.backward(context, [column.sum()])
        assert autograd.get_gradients(context)[leaf].tolist() == [[1, 0], [1, 0]]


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
