"""What training.Embedding cannot do as nn.Embedding does must raise, and change nothing."""

import copy
import warnings
from functools import partial

import pytest
import torch
from loops import overflowing_in_the_table_alone, with_a_closure
from support import group
from torch import nn
from twins import BATCHES, DIM, ROWS, assert_alike, plain, sgd, twins

import tensorcall as tc
from tensorcall import training


def scaling_without_the_table(model):
    overflowing_in_the_table_alone(model, sgd(model.head))


def overflowing_without_a_scaler(model):
    optimizer = sgd(model)
    (model(BATCHES[0]) + model.embedding(BATCHES[0, 0, 0]).sum() * float("inf")).backward()
    optimizer.step()


def initialising(model):
    nn.init.zeros_(next(model.parameters()))
    plain(model, sgd(model))


def keeping_close_to_a_copy(model):
    optimizer, saved = sgd(model), [each.detach().clone() for each in model.parameters()]
    distance = sum((each - old).square().sum() for each, old in zip(model.parameters(), saved, strict=True))
    (model(BATCHES[0]) + distance).backward()
    optimizer.step()


def differentiating_gradients(model):
    optimizer = sgd(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using backward.. with create_graph=True")
        model(BATCHES[0]).backward(create_graph=True)
    optimizer.step()


def replacing_it_in_the_optimizer(model):
    optimizer = sgd(model)
    optimizer.param_groups[0]["params"][0] = torch.zeros(1, requires_grad=True)
    plain(model, optimizer)


def adding_another_batch(model):
    optimizer, handle = sgd(model), model.embedding.handle
    model(BATCHES[0]).backward()
    saved = handle.grad.clone()
    optimizer.zero_grad()
    model(BATCHES[0] + 1).backward()
    handle.grad += saved


def with_the_gradient(change, model):
    optimizer = sgd(model)
    model(BATCHES[0]).backward()
    change(model.embedding.handle)
    optimizer.step()


def masking_in_a_hook(model):
    model.embedding.handle.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(0), 0))
    plain(model, sgd(model))


def pulling_into_a_state_dict(model):
    with group(1) as (agent,):
        sync = training.ModelSync(agent)
        sync.publish({key: torch.zeros_like(each) for key, each in model.state_dict().items()})
        sync.pull(into=model.state_dict())


def calling_into_a_state_dict(model):
    with group(1) as (agent,):
        zeros = {key: torch.zeros_like(each) for key, each in model.state_dict().items()}
        agent.with_options(into=model.state_dict()).call(0, "echo", zeros)


def with_the_copy(change, model):
    change(model.state_dict()["embedding.weight"])


@pytest.mark.parametrize(
    ("habit", "text"),
    [
        (adding_another_batch, "only the rows that were looked up"),
        (masking_in_a_hook, "only the rows that were looked up"),
        *(
            (partial(with_the_gradient, change), "the rows that were looked up")
            for change in (
                lambda each: each.grad.__setitem__(0, 0),
                lambda each: each.grad.data[0].zero_(),
                lambda each: each.grad.add_(0.1),
                lambda each: each.grad.mul_(torch.rand(each.grad.shape)),
                lambda each: each.grad.norm(dim=1),
                lambda each: each.grad.mean(),
                lambda each: each.grad.mul_(each.data),
                lambda each: setattr(each, "grad", torch.ones(each.grad.shape)),
            )
        ),
        (pulling_into_a_state_dict, "copy of an embedding table"),
        (calling_into_a_state_dict, "copy of an embedding table"),
        *(
            (partial(with_the_copy, change), "copy of the rows")
            for change in (
                lambda rows: rows.data.copy_(torch.zeros(ROWS, DIM)),
                lambda rows: rows.detach()[2].__setitem__(0, 1),
                lambda rows: rows.__imul__(2),
                lambda rows: [each.zero_() for each in rows],
                lambda rows: torch.mul(rows, 2, out=rows),
                lambda rows: torch._foreach_zero_([rows]),
                torch.inference_mode()(lambda rows: rows.zero_()),
                nn.init.normal_,
            )
        ),
        (lambda model: model.eval()(BATCHES[0]).backward(), "eval mode"),
        (scaling_without_the_table, "scaled by a GradScaler"),
        (overflowing_without_a_scaler, "an infinity or a NaN"),
        (lambda model: (model.embedding(BATCHES[0]).sum() * float("nan")).backward(), "an infinity or a NaN"),
        (
            lambda model: torch.autograd.grad(model(BATCHES[0]), list(model.parameters())),
            "autograd.grad cannot",
        ),
        (lambda model: with_a_closure(model, torch.optim.LBFGS(model.parameters())), "LBFGS cannot"),
        (
            lambda model: (model(BATCHES[0]) + sum(each.sum() for each in model.parameters())).backward(),
            "penalty",
        ),
        (initialising, "would write to"),
        (lambda model: model.embedding.reset_parameters(), "cannot draw new rows"),
        (partial(with_the_gradient, lambda each: each.grad.mul_(each.detach().norm())), "their norm"),
        (lambda model: torch._foreach_norm(list(model.parameters())), "their norm"),
        (
            lambda model: plain(model, torch.optim.SGD(model.embedding.parameters(), lr=0.01)),
            "Give both the same",
        ),
        (keeping_close_to_a_copy, "penalty"),
        (differentiating_gradients, "cannot be differentiated"),
        (replacing_it_in_the_optimizer, "taken out of its optimizer"),
        (lambda model: (sgd(model), model.embedding.step()), "steps with its optimizer"),
        (lambda model: setattr(model.embedding, "weight", model.head.weight), "has no weight"),
        (
            lambda model: torch.func.functional_call(model, {"embedding.weight": torch.ones(1)}, BATCHES[0]),
            "was replaced",
        ),
    ],
)
def test_what_cannot_be_done_is_refused_and_changes_nothing(habit, text):
    with twins() as (ours, theirs):
        with pytest.raises(tc.UsageError, match=text):
            habit(ours)
        assert_alike(ours, theirs, tolerance=0)


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam])
@pytest.mark.parametrize(
    "clear",
    [
        lambda state: state.clear(),
        lambda state: [each.zero_() for own in state.values() for each in own.values()],
    ],
)
def test_a_step_is_refused_once_the_optimizers_state_has_been_cleared_by_hand(clear, kind):
    with twins(optimizer=kind.__name__.lower()) as (ours, _):
        optimizer = kind(ours.parameters(), lr=0.1)
        fresh = copy.deepcopy(optimizer.state_dict())
        plain(ours, optimizer, BATCHES[:2])
        before = copy.deepcopy(ours.state_dict())
        clear(optimizer.state)
        with pytest.raises(tc.UsageError, match="cleared or changed by hand"):
            plain(ours, optimizer)
        torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)
        optimizer.load_state_dict(fresh)
        plain(ours, optimizer)


def one_by_one(write, parameters, saved):
    for each, old in zip(parameters, saved, strict=True):
        write(each, old)


def receiving(parameters, saved):
    with group(1) as (agent,):
        agent.with_options(into=parameters).call(0, "echo", saved)


@pytest.mark.parametrize("view", [lambda each: each, lambda each: each.data, torch.Tensor.detach])
@pytest.mark.parametrize(
    "write",
    [
        partial(one_by_one, lambda each, old: each.copy_(old)),
        partial(one_by_one, lambda each, old: each.view(-1).copy_(old.view(-1))),
        partial(one_by_one, lambda each, old: each.__setitem__(..., old)),
        partial(one_by_one, lambda each, old: torch.mul(old, 1, out=each)),
        partial(one_by_one, lambda each, old: each.clamp_(-0.1, 0.1)),
        partial(one_by_one, lambda each, old: each.__imul__(1 - 1e-4)),
        torch._foreach_copy_,
        partial(torch._foreach_lerp_, weight=0.5),
        lambda parameters, saved: torch._foreach_clamp_max_(parameters, 0.1),
        receiving,
    ],
)
def test_a_write_to_all_parameters_is_refused_and_changes_none(write, view):
    with twins() as (ours, theirs):
        saved = [each.detach().clone() for each in ours.parameters()]
        for model in ours, theirs:
            plain(model, sgd(model), BATCHES[:1])
        with torch.no_grad(), pytest.raises(tc.UsageError, match=r"stands for (the|an embedding) table"):
            write([view(each) for each in ours.parameters()], saved)
        assert_alike(ours, theirs)


def test_one_tables_parameter_cannot_be_given_anothers():
    with twins() as (ours, theirs), twins(seed=1) as (other, _):
        with pytest.raises(tc.UsageError, match="would write to"):
            nn.utils.vector_to_parameters(
                nn.utils.parameters_to_vector(other.parameters()), ours.parameters()
            )
        with pytest.raises(RuntimeError, match="has none of its rows"):
            ours.load_state_dict(dict(other.named_parameters()), strict=False)
        assert_alike(ours, theirs, tolerance=0)
