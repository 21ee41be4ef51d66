"""When the table of a training.Embedding steps, if not with an optimizer."""

from functools import partial

import pytest
import torch
from loops import LOOPS
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import BATCHES, RATE, assert_alike, plain, sgd, twins

import tensorcall as tc


@pytest.mark.parametrize(
    "loop", ["plain", "taking_other_gradients", "checkpointed", "checkpointed_reentrantly"]
)
@pytest.mark.parametrize("is_left_out", [False, True])
def test_with_auto_step_a_table_steps_at_the_end_of_each_pass(loop, is_left_out):
    with twins(optimizer="adagrad", module={"auto_step": True}) as (ours, theirs):
        own = torch.optim.Adagrad(theirs.embedding.parameters(), lr=RATE)
        optimizers = sgd(ours.head if is_left_out else ours), sgd(theirs.head)
        if loop.startswith("checkpointed"):
            optimizers[1].register_step_post_hook(lambda *_: (own.step(), own.zero_grad()))
        else:
            theirs.embedding.weight.register_post_accumulate_grad_hook(
                lambda _: (own.step(), own.zero_grad())[1]
            )
        for pair in zip((ours, theirs), optimizers, strict=True):
            LOOPS[loop](*pair)
        assert_alike(ours, theirs)


def test_without_auto_step_an_optimizer_neither_steps_nor_clears_the_table():
    with twins(module={"auto_step": False}) as (ours, theirs):
        plain(ours, torch.optim.SGD(ours.parameters(), lr=RATE))
        ours.embedding.step()
        plain(theirs, torch.optim.SGD(theirs.head.parameters(), lr=RATE))
        torch.optim.SGD(theirs.embedding.parameters(), lr=RATE).step()
        assert_alike(ours, theirs)


def test_tables_that_are_all_that_a_pass_trains_step_with_no_optimizer():
    with twins() as first, twins() as second:
        for model, other in zip(first, second, strict=True):
            model.head.requires_grad_(False)
            (model(BATCHES[0]) + other.embedding(BATCHES[0]).sin().mean()).backward()
        for ours, theirs in first, second:
            sgd(theirs).step()
            assert_alike(ours, theirs)


def test_parameters_that_a_pass_leaves_out_do_not_keep_the_table_from_its_step():
    with twins() as (ours, theirs):
        for model in ours, theirs:
            model(BATCHES[0]).backward(inputs=list(model.embedding.parameters()))
        sgd(theirs).step()
        assert_alike(ours, theirs)


def leaving_it_out(model):
    plain(model, sgd(model.head))


def leaving_it_out_of_a_checkpoint(model):
    checkpoint(model.head, model.embedding(BATCHES[0]), use_reentrant=True).sum().backward()


def leaving_it_out_beside_a_bare_tensor(model):
    (model.embedding(BATCHES[0]) * torch.ones(1, requires_grad=True)).sum().backward()


def leaving_it_out_beside_another_table(model):
    with twins() as (other, _):
        optimizer = sgd(other.embedding)
        (model.embedding(BATCHES[0]) * other.embedding(BATCHES[0])).sum().backward()
        optimizer.step()


def by_hand(update, model, clears_first=False):
    for ids in BATCHES:
        if clears_first:
            model.zero_grad()
        model(ids).square().mean().backward()
        with torch.no_grad():
            update(list(model.parameters()))
        model.zero_grad()


UPDATES = (
    lambda parameters: [each.__isub__(RATE * each.grad) for each in parameters],
    lambda parameters: [each.sub_(RATE * each.grad) for each in parameters if each.grad is not None],
    lambda parameters: [each.data.add_(each.grad, alpha=-RATE) for each in parameters],
    lambda parameters: torch._foreach_add_(parameters, [each.grad for each in parameters], alpha=-RATE),
)


@pytest.mark.parametrize("lr", [None, RATE])
@pytest.mark.parametrize(
    "loop",
    [
        leaving_it_out,
        leaving_it_out_of_a_checkpoint,
        leaving_it_out_beside_a_bare_tensor,
        leaving_it_out_beside_another_table,
        *(partial(by_hand, each) for each in UPDATES),
        lambda model: by_hand(UPDATES[0], model.embedding, clears_first=True),
    ],
)
def test_a_pass_that_may_not_mean_to_train_the_table_is_refused(loop, lr):
    with twins(lr=lr) as (ours, theirs):
        with pytest.raises(tc.UsageError, match=r"requires_grad_\(False\).*optimizer.*auto_step=True"):
            loop(ours)
        assert_alike(ours, theirs, tolerance=0)


def test_a_table_does_not_step_at_a_rate_that_nobody_chose():
    with twins(lr=None) as (ours, theirs):
        with pytest.raises(tc.UsageError, match="no optimizer or lr of its own"):
            ours.embedding(BATCHES[0]).sum().backward()
        assert_alike(ours, theirs, tolerance=0)


def test_the_ways_out_of_that_refusal_work():
    with twins() as (ours, theirs):
        with pytest.raises(tc.UsageError):
            leaving_it_out(ours)
        for model in ours, theirs:
            model.embedding.requires_grad_(False)
            leaving_it_out(model)
            plain(model.requires_grad_(True), sgd(model))
        assert_alike(ours, theirs)


@pytest.mark.parametrize("update", UPDATES)
def test_with_auto_step_an_update_by_hand_passes_the_table_by(update):
    with twins(module={"auto_step": True}) as models:
        for model in models:
            by_hand(update, nn.Sequential(model.embedding, model.head))
        assert_alike(*models)


def test_a_gradient_that_a_pass_has_used_up_cannot_be_used_again():
    with twins() as (ours, theirs):
        for model in ours, theirs:
            model.embedding(BATCHES[0]).square().mean().backward()
        sgd(theirs).step()
        with pytest.raises(tc.UsageError, match="has stepped in the backward pass"):
            nn.utils.clip_grad_norm_(ours.parameters(), 1)
        assert_alike(ours, theirs)
