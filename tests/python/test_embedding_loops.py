"""Each ordinary PyTorch loop runs on nn.Embedding and on training.Embedding, and must give the same."""

import contextlib
import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
from support import group
from tables import contents, tables
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import tensorcall as tc
from tensorcall import training

ROWS, DIM, RATE = 30, 4, 0.1
BATCHES = torch.randint(ROWS - 5, (8, 6, 3), generator=torch.Generator().manual_seed(0))
OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        self.head = nn.Linear(DIM, 1)
        nn.init.constant_(self.head.weight, 0.3)
        nn.init.zeros_(self.head.bias)

    def forward(self, ids):
        return (self.head(self.embedding(ids).sum(1) * self.embedding(ids[:, 0])).float() - 1).square().mean()


@contextlib.contextmanager
def twins(sparse=False, module=None, **options):
    """A model on a table, and one on an nn.Embedding with the same rows."""
    with tables(2, ROWS, DIM, servers=[0, 1], trainers=1, **{"lr": RATE, **options}) as (_, (_, table)):
        local = nn.Embedding.from_pretrained(torch.from_numpy(contents(table)), freeze=False, sparse=sparse)
        yield Model(training.Embedding(table, **module or {})), Model(local)


def assert_alike(ours, theirs, tolerance=1e-4):
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, check_dtype=False)
    close(torch.from_numpy(contents(ours.embedding.table)), theirs.embedding.weight.detach())
    close(ours.state_dict(), theirs.state_dict())


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def plain(model, optimizer, batches=BATCHES, between=lambda model: None):
    seen = []
    for ids in batches:
        optimizer.zero_grad()
        model(ids).backward()
        seen.append(between(model))
        optimizer.step()
    return [each for each in seen if each is not None]


def scaled(model, optimizer, clips=False):
    # So large a scale overflows float16 at first.
    scaler, seen = torch.amp.GradScaler("cpu", init_scale=2.0**17, backoff_factor=0.125), []
    for ids in BATCHES:
        optimizer.zero_grad()
        for half in ids.chunk(2):
            with torch.autocast("cpu", torch.float16):
                loss = model(half)
            scaler.scale(loss).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        seen.append(scaler.get_scale())
    assert 2.0**17 > seen[-1] == seen[-2]
    return seen


def overflowing_in_the_table_alone(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for ids, factor in zip(BATCHES, (1, 1e38, 1), strict=False):
        optimizer.zero_grad()
        scaler.scale(model(ids) + model.embedding(ids).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def clipped(model, optimizer, **options):
    return plain(
        model, optimizer, between=lambda each: nn.utils.clip_grad_norm_(each.parameters(), 0.5, **options)
    )


def clipped_by_value(model, optimizer):
    plain(model, optimizer, between=lambda each: nn.utils.clip_grad_value_(each.parameters(), 0.05))


def clipped_in_a_hook(model, optimizer):
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.05))
    plain(model, optimizer)


def changing_gradients_by_hand(model, optimizer):
    def change(model):
        for each in model.parameters():
            each.grad = each.grad / 3
            each.grad.data.clamp_(-0.1, 0.2)
        return sum(each.grad.square().sum() for each in model.parameters())

    return plain(model, optimizer, between=change)


def clipped_in_tensor_hooks(model, optimizer):
    seen = []
    for each in model.parameters():
        each.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        each.register_hook(lambda gradient: gradient * 0).remove()
        each.register_hook(lambda gradient: 3 * gradient / (1 + gradient.norm()))
    next(model.parameters()).register_hook(lambda gradient: seen.append(gradient.abs().sum()))
    accumulating(model, optimizer)
    return seen


def putting_gradients_back(model, optimizer):
    for ids in BATCHES:
        model(ids).backward()
        saved = [each.grad.clone() for each in model.parameters()]
        model(ids + 5).backward()
        optimizer.zero_grad()
        for each, gradient in zip(model.parameters(), saved, strict=True):
            each.grad = gradient.clone()
            each.grad += 0.5 * gradient
        optimizer.step()
        optimizer.zero_grad()


def maximizing(model, optimizer):
    plain(model, type(optimizer)(model.parameters(), lr=RATE, maximize=True), BATCHES[:2])


def accumulating(model, optimizer):
    for number, ids in enumerate(BATCHES):
        (model(ids) / 3).backward()
        if number % 3 == 2:
            optimizer.step()
            model.zero_grad()


def discarding(model, optimizer):
    def by_hand():
        for each in model.parameters():
            each.grad = torch.zeros_like(each)

    ways = optimizer.zero_grad, partial(optimizer.zero_grad, False), partial(model.zero_grad, False), by_hand
    for ids, discard in zip(BATCHES, ways, strict=False):
        model(ids + 5).backward()
        discard()
        optimizer.step()
        model(ids).backward()
        optimizer.step()


def freezing(model, optimizer):
    model.requires_grad_(False)
    model.head.requires_grad_(True)
    plain(model, optimizer, BATCHES[:2])
    model.requires_grad_(True)
    plain(model, optimizer, BATCHES[2:4])
    for each in model.embedding.parameters():
        each.requires_grad = False
    plain(model, optimizer, BATCHES[4:])


def evaluating(model, optimizer):
    def evaluate(model):
        with torch.no_grad():
            first = model.eval()(BATCHES[0])
        with torch.inference_mode():
            return first + model.train()(BATCHES[1])

    return plain(model, optimizer, between=evaluate)


def taking_other_gradients(model, optimizer):
    def take(model):
        torch.autograd.grad(model(BATCHES[0]), list(model.head.parameters()))
        model(BATCHES[1]).backward(inputs=[model.head.bias])
        rows = model.embedding(BATCHES[2])
        (slope,) = torch.autograd.grad(model.head(rows).tanh().sum(), rows, create_graph=True)
        slope.square().mean().backward()

    plain(model, optimizer, between=take)


def checkpointed(model, optimizer, reentrant):
    def part(ids, factor):
        return model(ids) * factor

    def nested(ids, factor):
        return checkpoint(part, ids, factor, use_reentrant=reentrant)

    for ids in BATCHES:
        optimizer.zero_grad()
        factor = torch.tensor(0.2, requires_grad=True)
        sum(
            checkpoint(each, ids, factor, use_reentrant=reentrant) for each in (part, nested, part)
        ).backward()
        optimizer.step()


def with_a_closure(model, optimizer):
    def closure(ids):
        optimizer.zero_grad()
        loss = model(ids)
        loss.backward()
        return loss.detach()

    return [
        optimizer.step(partial(closure, BATCHES[0])),
        optimizer.step(closure=partial(closure, BATCHES[1])),
    ]


def scheduled(model, optimizer, schedule):
    scheduler = schedule(optimizer)
    for ids in BATCHES:
        plain(model, optimizer, [ids])
        scheduler.step()


def resuming(model, optimizer):
    plain(model, optimizer, BATCHES[:3])
    optimizer.param_groups[0]["lr"] = 0.03
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    plain(model, optimizer, BATCHES[3:])
    optimizer = type(optimizer)(model.parameters(), lr=RATE)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    plain(model, optimizer, BATCHES[5:])


def keeping_an_average(model, optimizer):
    average = copy.deepcopy(model).requires_grad_(False)
    for ids in BATCHES:
        plain(model, optimizer, [ids])
        for own, latest in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            own.lerp_(latest, 0.25)
    return average(BATCHES[0]), average.embedding.weight


def converting(model, optimizer):
    def there_and_back(model):
        dtype = model.double().embedding(BATCHES[0]).dtype
        return torch.zeros((), dtype=dtype), model.to("cpu", torch.float32)(BATCHES[0]).detach()

    return plain(model, optimizer, between=there_and_back)


def compiled(model, optimizer):
    plain(torch.compile(model, backend="eager"), optimizer, BATCHES[:3])


def touching_every_parameter(model, optimizer):
    for ids in BATCHES:
        optimizer.zero_grad()
        (model(ids) + 0 * sum(each.sum() for each in model.parameters())).backward()
        optimizer.step()


LOOPS = {
    **{
        each.__name__: each
        for each in (
            *(plain, scaled, overflowing_in_the_table_alone, clipped, clipped_by_value, accumulating),
            *(changing_gradients_by_hand, discarding, freezing, evaluating, taking_other_gradients),
            *(clipped_in_tensor_hooks, putting_gradients_back, maximizing),
            *(with_a_closure, resuming, keeping_an_average, converting, compiled, touching_every_parameter),
        )
    },
    "clipped_in_a_hook": clipped_in_a_hook,
    "unscaled_and_clipped": partial(scaled, clips=True),
    "clipped_by_largest": partial(clipped, norm_type=float("inf"), foreach=True),
    "checkpointed": partial(checkpointed, reentrant=False),
    "checkpointed_reentrantly": partial(checkpointed, reentrant=True),
    "step_schedule": partial(scheduled, schedule=partial(lr_scheduler.StepLR, step_size=2, gamma=0.5)),
    "warm_up": partial(scheduled, schedule=partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 8)),
    "one_cycle": partial(
        scheduled, schedule=partial(lr_scheduler.OneCycleLR, max_lr=0.2, total_steps=9, cycle_momentum=False)
    ),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_gives_what_it_does_on_nn_embedding(loop, kind):
    with twins(optimizer=kind) as models:
        before = contents(models[0].embedding.table)
        ours, theirs = (LOOPS[loop](each, OPTIMIZERS[kind](each.parameters(), lr=RATE)) for each in models)
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
        assert_alike(*models, tolerance=2e-3 if "scaled" in loop else 1e-4)
        assert np.abs(contents(models[0].embedding.table) - before).max() > 0.01


@pytest.mark.parametrize("clips", [False, True])
def test_a_fused_optimizer_unscales_and_skips_for_the_table_too(clips):
    with twins() as models:
        for model in models:
            scaled(model, torch.optim.SGD(model.parameters(), lr=RATE, fused=True), clips)
        assert_alike(*models, tolerance=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_half_precision_trains_alike_within_its_rounding(dtype):
    with twins() as models:
        for model in models:
            plain(model.to(dtype), torch.optim.SGD(model.parameters(), lr=RATE), BATCHES[:3])
            assert model.embedding(BATCHES[0]).dtype == dtype
        assert_alike(*models, tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_checkpoints_pass_between_a_table_and_sparse_adam():
    with twins(sparse=True, optimizer="adam", lr=None) as models:
        optimizers = [torch.optim.SparseAdam(each.embedding.parameters(), lr=0.05) for each in models]
        for pair, batches in zip(zip(models, optimizers, strict=True), BATCHES.split([3, 5]), strict=True):
            plain(*pair, batches)
        saved = through_a_file(
            [(a.state_dict(), b.state_dict()) for a, b in zip(models, optimizers, strict=True)]
        )
        for states in saved:
            for model, optimizer in zip(models, optimizers, strict=True):
                model.load_state_dict(states[0])
                optimizer.load_state_dict(copy.deepcopy(states[1]))
                plain(model, optimizer, BATCHES[:3])
            assert_alike(*models)


def test_a_table_with_a_rate_of_its_own_keeps_it_and_its_optimizer():
    with twins(optimizer="adagrad") as (ours, theirs):
        dense = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5)
        own = torch.optim.Adagrad(theirs.embedding.parameters(), lr=RATE)
        halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
        scheduled(ours, dense(ours.parameters()), halving)
        optimizer = dense(theirs.head.parameters())
        optimizer.register_step_post_hook(lambda *_: (own.step(), own.zero_grad()))
        scheduled(theirs, optimizer, halving)
        assert_alike(ours, theirs)


@pytest.mark.parametrize(
    "loop", ["plain", "taking_other_gradients", "checkpointed", "checkpointed_reentrantly"]
)
def test_a_table_that_no_optimizer_has_steps_at_the_end_of_each_pass(loop):
    with twins(optimizer="adagrad") as (ours, theirs):
        own = torch.optim.Adagrad(theirs.embedding.parameters(), lr=RATE)
        optimizers = [torch.optim.SGD(each.head.parameters(), lr=RATE) for each in (ours, theirs)]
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


def test_modules_of_one_table_are_as_tied_weights():
    with twins(optimizer="adagrad") as (ours, theirs):
        for model, other in (ours, training.Embedding(ours.embedding.table)), (theirs, theirs.embedding):
            model.other = other
            model.register_forward_hook(lambda own, ids, loss: loss + own.other(ids[0]).sin().mean())
            clipped(model, torch.optim.Adagrad(model.parameters(), lr=RATE))
        assert_alike(ours, theirs)


def test_a_step_that_fails_leaves_no_gradient_behind():
    class Failing(torch.optim.SGD):
        def step(self):
            raise KeyboardInterrupt

    with twins() as (ours, theirs):
        failing = Failing(ours.parameters(), lr=RATE)
        with pytest.raises(KeyboardInterrupt):
            plain(ours, failing)
        plain(ours, torch.optim.SGD(ours.parameters(), lr=RATE))
        plain(theirs, torch.optim.SGD(theirs.embedding.parameters(), lr=RATE), BATCHES[:1])
        plain(theirs, torch.optim.SGD(theirs.parameters(), lr=RATE))
        assert_alike(ours, theirs)


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=RATE)


def scaling_without_the_table(model):
    overflowing_in_the_table_alone(model, sgd(model.head))


def overflowing_without_a_scaler(model):
    optimizer = sgd(model)
    (model(BATCHES[0]) + model.embedding(BATCHES[0, 0, 0]).sum() * float("inf")).backward()
    optimizer.step()


def initialising(model):
    nn.init.zeros_(next(model.parameters()))
    plain(model, sgd(model))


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
        (lambda model: (model(BATCHES[0]) * float("nan")).backward(), "an infinity or a NaN"),
        (
            lambda model: torch.autograd.grad(model(BATCHES[0]), list(model.parameters())),
            "autograd.grad cannot",
        ),
        (lambda model: with_a_closure(model, torch.optim.LBFGS(model.parameters())), "LBFGS cannot"),
        (
            lambda model: (
                model(BATCHES[0]) + sum(each.square().sum() for each in model.parameters())
            ).backward(),
            "penalty",
        ),
        (initialising, "was written to"),
        (replacing_it_in_the_optimizer, "taken out of its optimizer"),
        (lambda model: (sgd(model), model.embedding.step()), "steps with its optimizer"),
        (lambda model: setattr(model.embedding, "weight", model.head.weight), "has no weight"),
        (
            lambda model: torch.func.functional_call(model, {"embedding.handle": torch.ones(1)}, BATCHES[0]),
            "was replaced",
        ),
    ],
)
def test_what_cannot_be_done_is_refused_and_changes_nothing(habit, text):
    with twins() as (ours, theirs):
        with pytest.raises(tc.UsageError, match=text):
            habit(ours)
        assert_alike(ours, theirs, tolerance=0)


def test_copies_of_the_rows_cannot_be_mistaken_for_the_table():
    with twins() as (ours, theirs):
        with pytest.raises(ValueError, match="read-only"):
            ours.state_dict()["embedding.weight"].numpy()[0] = 0
        with pytest.raises(AttributeError, match="has no weight"):
            nn.init.zeros_(ours.embedding.weight)
        with pytest.raises(RuntimeError, match=r"shape|size|dim"):
            torch.optim.swa_utils.AveragedModel(ours).update_parameters(ours)
        with pytest.raises(RuntimeError, match=r'Missing key.*"embedding.weight"'):
            ours.load_state_dict({f"head.{key}": each for key, each in ours.head.state_dict().items()})
        with pytest.raises(RuntimeError, match="size mismatch for weight"):
            ours.embedding.load_state_dict({"weight": torch.zeros(ROWS, DIM + 1)})
        assert_alike(ours, theirs, tolerance=0)


def test_a_state_dict_is_copied_saved_sent_and_averaged_as_plain_tensors(tmp_path):
    with twins() as (ours, theirs), group(1) as (agent,):
        state, average = ours.state_dict(), training.Average()
        tc.save(state, tmp_path / "state.pt")
        average.add(state)
        copies = copy.deepcopy(state), through_a_file(state), tc.load(tmp_path / "state.pt")
        for each in *copies, agent.call(0, "echo", state), average.result():
            assert type(each["embedding.weight"]) is torch.Tensor
            torch.testing.assert_close(dict(each), dict(theirs.state_dict()))


def copy_each(copy_one, saved, model):
    with torch.no_grad():
        for each, old in zip(model.parameters(), saved, strict=True):
            copy_one(each, old)


@pytest.mark.parametrize(
    "put_back",
    [
        partial(copy_each, lambda each, old: each.data.copy_(old)),
        partial(copy_each, lambda each, old: each.detach().copy_(old)),
        partial(copy_each, lambda each, old: each.copy_(old)),
        partial(copy_each, lambda each, old: each.__setitem__(..., old)),
        lambda saved, model: nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(saved), model.parameters()
        ),
    ],
)
def test_parameters_can_be_copied_in_until_the_table_has_trained(put_back):
    with twins() as (ours, theirs):
        saved = [each.detach().clone() for each in ours.parameters()]
        put_back(copy.deepcopy(saved), ours)
        for model in ours, theirs:
            plain(model, sgd(model))
        with pytest.raises(tc.UsageError, match="as they have been trained"):
            put_back(saved, ours)
        assert_alike(ours, theirs)


def test_a_group_with_no_rate_freezes_a_table_that_has_its_own():
    with twins() as models:
        for model in models:
            groups = [{"params": model.embedding.parameters(), "lr": 0}, {"params": model.head.parameters()}]
            plain(model, torch.optim.SGD(groups, lr=RATE))
        assert_alike(*models)


@pytest.mark.parametrize(
    ("kind", "make", "text"),
    [
        (None, lambda model: torch.optim.Adam(model.parameters()), "those of Adam"),
        (None, lambda model: torch.optim.SGD(model.parameters(), momentum=0.9), "SGD with momentum"),
        (None, lambda model: torch.optim.SGD(model.parameters(), weight_decay=0.1), "SGD with weight_decay"),
        (None, lambda model: sgd(model.head), "To freeze the table"),
        ("adam", lambda model: torch.optim.Adam(model.parameters(), betas=(0.5, 0.9)), "has betas"),
        ("adagrad", lambda model: torch.optim.Adagrad(model.parameters(), eps=0.1), "has eps"),
    ],
)
def test_a_table_does_not_depart_from_its_optimizer_unasked(kind, make, text):
    with twins(optimizer=kind, lr=None) as (ours, theirs):
        with pytest.raises(tc.UsageError, match=text):
            plain(ours, make(ours))
        assert_alike(ours, theirs, tolerance=0)


def test_a_table_that_was_given_nothing_follows_sgd_can_be_frozen_and_trains_with_no_optimizer():
    with twins(lr=None) as (ours, theirs):
        unrelated = sgd(theirs.head)
        for model in ours, theirs:
            model(BATCHES[0]).backward()
        torch.optim.SGD(theirs.embedding.parameters()).step()
        for model, optimizer in (ours, sgd(ours.head)), (theirs, unrelated):
            model.embedding.requires_grad_(False)
            plain(model, optimizer)
            plain(model.requires_grad_(True), sgd(model))
        assert_alike(ours, theirs)


def test_a_new_optimizer_does_not_inherit_the_state_of_another():
    with twins(optimizer="adagrad") as (ours, theirs):
        for model in ours, theirs:
            plain(model, torch.optim.Adagrad(model.parameters(), lr=RATE))
        second = torch.optim.Adagrad(ours.parameters(), lr=RATE)
        with pytest.raises(tc.UsageError, match="that of another optimizer"):
            plain(ours, second)
        rows = ours.embedding.state_dict()
        ours.embedding.table.reset()
        ours.embedding.load_state_dict(rows)
        plain(ours, second)
        plain(theirs, torch.optim.Adagrad(theirs.parameters(), lr=RATE))
        assert_alike(ours, theirs)


def test_one_table_that_refuses_a_step_keeps_another_from_it():
    with group(1) as (agent,):
        modules = nn.ModuleList(
            training.Embedding(training.EmbeddingTable(agent, name, 2, 1, init_std=0)) for name in "ab"
        )
        optimizer = sgd(modules)
        (modules[0](torch.tensor(0)) + modules[1](torch.tensor(0)) * float("inf")).backward()
        with pytest.raises(tc.UsageError, match="'b' have an infinity"):
            optimizer.step()
        assert not any(each.any() for each in modules.state_dict().values())


def test_a_large_table_is_in_a_state_dict_only_on_request(monkeypatch):
    monkeypatch.setattr("tensorcall.training._handle._MOST_BYTES_TO_COPY", 100)
    with tables(1, ROWS, DIM, optimizer="adam") as (_, (table,)):
        for copying in nn.Module.state_dict, copy.deepcopy:
            with pytest.raises(tc.UsageError, match="persistent=False"):
                copying(training.Embedding(table))
        assert list(training.Embedding(table, persistent=True).state_dict()) == ["weight"]
        left_out = training.Embedding(table, persistent=False)
        assert left_out.state_dict() == sgd(left_out).state_dict()["state"] == {}
        left_out.load_state_dict({})


def test_a_model_sync_leaves_the_table_to_its_servers():
    with twins() as (ours, theirs), group(1) as (agent,):
        sync = training.ModelSync(agent)
        sync.publish(ours)
        sync.pull(into=ours)
        sync.push(ours)
        for model in ours, theirs:
            plain(model, sgd(model.embedding))
        ours.load_state_dict(sync.collect([0]).model)
        assert_alike(ours, theirs)
