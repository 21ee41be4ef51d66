"""Seeded random graphs over three workers, against the same graphs in one process."""

import contextlib
import random
from functools import cache

import torch
from support import SANITIZED
from torch.utils.checkpoint import checkpoint
from workers import allow_time_to_compile, on_rank_zero

from tensorcall.torch import autograd, rpc

# The first optimizer imports much of PyTorch, which the forked ranks then need not.
torch.optim.SGD([torch.ones(1)])

WORKERS = 3
SEEDS = 50 if SANITIZED else 150
weights = [torch.linspace(-1, 1 + rank, 3, dtype=torch.float64).requires_grad_() for rank in range(WORKERS)]
# What each weight's hook has seen in `.grad`.
seen = [[] for _ in weights]


class Marked(torch.Tensor):
    pass


def mix(first, second):
    return (first * second + first).tanh()


@cache
def compiled(function):
    return torch.compile(function, backend="aot_eager")


def scale_remotely(tensor, rank):
    return rpc.rpc_sync(rank, torch.mul, (tensor.sin(), 2)).cos()


def call(is_local, how, rank, seed, depth, *inputs):
    if is_local:
        return [each.clone() for each in tangle(True, rank, seed, depth, *(each.clone() for each in inputs))]
    sent = (each.as_subclass(Marked) if seed < 0.2 else each for each in inputs)
    request = rank, tangle, (False, rank, seed, depth, *sent)
    if how == "sync":
        return rpc.rpc_sync(*request)
    return rpc.rpc_async(*request).wait() if how == "async" else rpc.remote(*request).to_here()


def tangle(is_local, rank, seed, depth, *inputs):
    """A graph with shared and unused parts, which calls go on with on any worker."""
    choices = random.Random(seed)
    # PyTorch cannot compile the backward pass of a subclass.
    values = [each.as_subclass(torch.Tensor) for each in inputs]
    for _ in range(5):
        first, second = choices.choices(values, k=2)
        other = choices.randrange(WORKERS)
        request = is_local, choices.choice(["sync", "async", "remote"]), other, choices.random(), depth - 1
        steps = ["mix", "weight", "hook", "view", "subclass", "checkpoint", "compiled", "compiled call"]
        step = choices.choice(steps + ["call", "call", "call", "checkpointed call"] * 2 * bool(depth))
        with torch.no_grad() if choices.random() < 0.1 else contextlib.nullcontext():
            match step:
                case "mix":
                    values.append(mix(first, second))
                case "weight":
                    values.append(first * weights[rank])
                case "hook":
                    values.append(first + second)
                    if values[-1].requires_grad:
                        values[-1].register_hook(lambda gradient: None if gradient is None else 2 * gradient)
                case "view":
                    values.append(torch.stack((first, second), 1)[:, 0])
                case "subclass":
                    values.append((first.as_subclass(Marked) * second).as_subclass(torch.Tensor))
                case "checkpoint":
                    values.append(checkpoint(mix, first, second, use_reentrant=False))
                case "compiled":
                    values.append(compiled(mix)(first + 0, second + 0))
                case "compiled call":
                    values.append(
                        (2 * first.sin()).cos() if is_local else compiled(scale_remotely)(first + 0, other)
                    )
                case "call":
                    values += call(*request, first, second)
                case "checkpointed call":
                    values += checkpoint(call_and_mix, *request, first, second, use_reentrant=False)
    return choices.choices(values[2:], k=2)


def call_and_mix(*request):
    first, second = call(*request)
    return [mix(first, second), second]


def watch_weight(rank):
    weights[rank].register_post_accumulate_grad_hook(lambda weight: seen[rank].append(or_zeros(weight.grad)))


def or_zeros(gradient):
    return torch.zeros(3, dtype=torch.float64) if gradient is None else gradient.clone()


def outcome(rank, context):
    try:
        gradient = autograd.get_gradients(context).get(weights[rank])
    except RuntimeError:  # No call came here.
        gradient = None
    hooked, seen[rank] = seen[rank], []
    assert weights[rank].grad is None
    assert [each.tolist() for each in hooked] in ([], [or_zeros(gradient).tolist()])
    return gradient


@on_rank_zero(size=WORKERS, rpc_timeout=0)
def test_random_graphs_give_the_local_gradients_and_run_hooks_once():
    for rank in range(WORKERS):
        rpc.rpc_sync(rank, allow_time_to_compile)
    rpc.rpc_sync(1, watch_weight, (1,))
    torch.manual_seed(0)
    for seed in range(SEEDS):
        leaves = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]

        def loss(is_local, seed=seed, leaves=leaves):
            return (sum(tangle(is_local, 0, seed, 2, *leaves)) + leaves[1]).sum()

        local = loss(True)
        expected = torch.autograd.grad(local, leaves + weights, allow_unused=True)
        hooked = []
        leaves[0].register_hook(hooked.append)
        with autograd.context() as context:
            autograd.backward(context, [distributed := loss(False)])
            found = [autograd.get_gradients(context).get(leaf) for leaf in leaves]
            found += [rpc.rpc_sync(rank, outcome, (rank, context)) for rank in range(WORKERS)]
        torch.testing.assert_close([distributed, *found], [local, *expected], msg=f"seed {seed}: {{}}".format)
        assert len(hooked) <= 1
        assert [leaf.grad for leaf in leaves] == [None, None]
