"""Ordinary PyTorch training loops. Each takes a model and its optimizer, and returns what it has seen."""

import copy
from functools import partial

import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from twins import BATCHES, RATE, plain, through_a_file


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
            each.grad.data *= 2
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


def freezing_before_the_pass(model, optimizer):
    plain(model, optimizer, BATCHES[:2])
    optimizer.zero_grad()
    loss = model(BATCHES[2])
    model.embedding.requires_grad_(False)
    loss.backward()
    optimizer.step()


def refilling_tensors(model, optimizer):
    ids, gradients = BATCHES[0].clone(), torch.ones(*BATCHES[0].shape, model.head.in_features)
    for _ in range(2):
        model.embedding(ids).backward(gradients)
        ids += 1
        gradients *= -0.5
        optimizer.step()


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


def compiled_with_its_optimizer(model, optimizer):
    torch.compile(plain, backend="eager")(model, optimizer, BATCHES[:2])


def touching_every_parameter(model, optimizer):
    for ids in BATCHES:
        optimizer.zero_grad()
        (model(ids) + 0 * sum(each.sum() for each in model.parameters())).backward()
        optimizer.step()


def with_a_step_of_its_own(model, optimizer):
    class Own(type(optimizer)):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls % 2 == 0:
                self.param_groups[0]["lr"] = 0.02 * self.calls
                nn.utils.clip_grad_value_(model.parameters(), 0.05)
                super().step()
                self.zero_grad()

    own = Own(model.parameters(), lr=RATE)
    for ids in BATCHES:
        model(ids).backward()
        own.step()


def with_a_wrapped_optimizer(model, optimizer):
    class Clipping(torch.optim.Optimizer):
        def step(self):
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()

    plain(model, Clipping(model.parameters(), {}))


def stepping_in_the_backward_pass(model, optimizer):
    _apply_optimizer_in_backward(type(optimizer), model.parameters(), {"lr": RATE})
    for ids in BATCHES:
        model(ids).backward()


def going_by_names(model, optimizer):
    plain(model, optimizer, BATCHES[:2])
    names = [name for name, each in model.named_parameters() if each.requires_grad]
    saved = {name: each.clone() for name, each in model.state_dict().items() if name in names}
    plain(model, optimizer, BATCHES[2:4])
    model.load_state_dict(saved, strict=False)
    for name, each in model.named_parameters():
        each.requires_grad = name != "embedding.weight"
    plain(model, optimizer, BATCHES[4:])
    return [len(saved)]


LOOPS = {
    **{
        each.__name__: each
        for each in (
            *(plain, scaled, overflowing_in_the_table_alone, clipped, clipped_by_value, accumulating),
            *(changing_gradients_by_hand, discarding, freezing, evaluating, taking_other_gradients),
            *(clipped_in_tensor_hooks, putting_gradients_back, maximizing),
            *(freezing_before_the_pass, refilling_tensors, compiled_with_its_optimizer),
            *(
                with_a_step_of_its_own,
                with_a_wrapped_optimizer,
                stepping_in_the_backward_pass,
                going_by_names,
            ),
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
