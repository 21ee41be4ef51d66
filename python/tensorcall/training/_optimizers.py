"""Makes a table step, and be saved and loaded, with the optimizer that was given its handle."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, SparseAdam

from .._errors import UsageError
from ._gradient import push
from ._handle import MARK, Handle
from ._table import EmbeddingTable

_SAME_KIND = {"sgd": (SGD,), "adagrad": (Adagrad,), "adam": (Adam, AdamW, SparseAdam)}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {},
    "adagrad": {"eps": 1e-10},
    "adam": {"eps": 1e-8, "betas": (0.9, 0.999)},
}
_STATE = {"sgd": (), "adagrad": ("sum",), "adam": ("exp_avg", "exp_avg_sq")}
_LEAVE_IT_OUT = "leave out the parameter of its Embedding, and freeze that or set its auto_step"

Group = dict[str, Any]


class _Hooks:
    """Those of one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._handles: list[Handle] = []
        # A table keeps this, and so does not keep the optimizer alive.
        self._identity = object()
        self._loaded: dict[Handle, dict[str, Any]] = {}
        # The tables step when the step of this class begins, since one that calls it may first clip the
        # gradients or set a rate, or not call it at all. If it is Optimizer, a wrapped optimizer steps them.
        classes = [each for each in type(optimizer).__mro__ if "step" in vars(each)]
        self.updater = next(each for each in classes if not _may_call_another_step(each))
        self._run_last: Callable[[], None] = lambda: None
        if self.updater is classes[0]:
            registration = optimizer.register_step_pre_hook(self.before_step)
            # The program's own hooks may clip gradients, so those that it adds later must still run first.
            pre_hooks: Any = optimizer._optimizer_step_pre_hooks
            self._run_last = partial(pre_hooks.move_to_end, registration.id)
            optimizer.register_step_post_hook(self.after_step)
        elif self.updater is not Optimizer:
            _watch_step(self.updater)
        optimizer.register_state_dict_post_hook(self._after_save)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def add(self, optimizer: Optimizer, group: Group, handle: Handle) -> None:
        if not any(each is handle for each in self._handles):
            self._handles.append(handle)
        # A wrapper must not replace what the optimizer within it has set.
        if self.updater is not Optimizer or not handle.tied:
            handle.on_gradient = self._run_last
        tied = [each for each in self._handles if each.table is handle.table]
        for each in tied:
            each.tied = tied
        table, rate = handle.table, group.get("lr")
        if table._lr is None:
            handle.follows_rate |= isinstance(optimizer, _SAME_KIND[table._optimizer])
        else:
            # The optimizer's may be a float32 tensor.
            handle.follows_rate |= rate is not None and abs(float(rate) - table._lr) <= 1e-6 * table._lr

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._step(optimizer)
        for handle in self._handles if isinstance(optimizer, torch.optim.LBFGS) else ():
            raise UsageError(f"LBFGS cannot train the table {handle.table.name!r}: {_LEAVE_IT_OUT}")
        closure = self._then_step(optimizer, closure)
        return (
            ((args[0], closure, *args[2:]), kwargs)
            if len(args) > 1
            else (args, {**kwargs, "closure": closure})
        )

    def _then_step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        has_run = False

        def closure_then_step() -> Any:
            nonlocal has_run
            if has_run:
                raise UsageError(
                    f"{type(optimizer).__name__} calls its closure more than once a step, and so cannot "
                    f"train a table: {_LEAVE_IT_OUT}"
                )
            has_run = True
            loss = closure()
            self._step(optimizer)
            return loss

        return closure_then_step

    def _step(self, optimizer: Optimizer) -> None:
        """Tables go first, so that one which refuses leaves the other parameters as they were."""
        # One optimizer may call another, and then only the outer one counts.
        handles = [each for each in self._handles if not each.is_hidden]
        # A GradScaler leaves it to a fused optimizer to unscale and to skip.
        scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if found_inf is None or not found_inf:
            for handle in handles:
                if scale is not None and handle.rows is not None:
                    handle.rows.values.div_(scale.to(handle.device))
            _push_all(optimizer, [each for each in handles if each.steps_with_optimizer], self._identity)
        for handle in handles:
            handle.hide_gradient()

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for handle in self._handles:
            handle.show_gradient()

    def _after_save(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        for number, handle in _with_state(optimizer, saved):
            state = handle.read("optimizer")
            saved["state"][number] = {**state, "step": int(state["step"])}

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        states = dict(saved["state"])
        self._loaded = {}
        for number, handle in _with_state(optimizer, saved):
            if number in states:
                self._loaded[handle] = states.pop(number)
            # Adagrad makes a state for each parameter at once, and counts on it.
            if handle in optimizer.state:
                states[number] = optimizer.state[handle]
        return {**saved, "state": states}

    def _after_load(self, optimizer: Optimizer) -> None:
        loaded, self._loaded = self._loaded, {}
        for handle, state in loaded.items():
            tensors = {name: torch.as_tensor(each).detach().cpu() for name, each in state.items()}
            handle.table._load_state(
                "optimizer",
                {name: each.long() if name == "step" else each.float() for name, each in tensors.items()},
            )
        for handle in self._handles:
            _take_state(optimizer, handle, None if self.updater is Optimizer else self._identity)


def _may_call_another_step(cls: type) -> bool:
    """Whether the class is a program's own, and one of its methods uses an attribute `step`."""
    if inspect.unwrap(vars(cls)["step"]).__module__.startswith("torch."):
        return False
    methods = (inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each))
    return any("step" in each.__code__.co_names for each in methods if inspect.isfunction(each))


@cache
def _watch_step(cls: Any) -> None:
    """PyTorch runs its hooks around a subclass's step, and not always around that of its base."""
    step = cls.step

    @wraps(step)
    def watched_step(*args: Any, **kwargs: Any) -> Any:
        optimizer = args[0]
        hooks = vars(optimizer).get("_tensorcall_hooks")
        if hooks is None or hooks.updater is not cls or type(optimizer).step is cls.step:
            return step(*args, **kwargs)
        args, kwargs = hooks.before_step(optimizer, args, kwargs) or (args, kwargs)
        result = step(*args, **kwargs)
        hooks.after_step(optimizer, args, kwargs)
        return result

    cls.step = watched_step


def _take_state(optimizer: Optimizer, handle: Handle, identity: object) -> None:
    """Marks stand for the servers' state in the optimizer's, so that a change by hand shows."""
    table = handle.table
    table._state_owner = identity
    names = _STATE[table._optimizer] if isinstance(optimizer, _SAME_KIND[table._optimizer]) else ()
    for each in (each for group in optimizer.param_groups for each in group["params"]):
        for name in names if isinstance(each, Handle) and each.table is table else ():
            optimizer.state[each].setdefault("step", torch.tensor(0.0))
            optimizer.state[each][name] = torch.full(each.shape, MARK, device="cpu")


def _has_marks(optimizer: Optimizer, handle: Handle) -> bool:
    state = optimizer.state.get(handle, {})
    return all(
        name in state and state[name].tolist() == [[[MARK]]] for name in _STATE[handle.table._optimizer]
    )


def _with_state(optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[tuple[int, Handle]]:
    """The handles whose tables have an optimizer's state to keep, each with its number in a state dict."""
    # PyTorch refuses groups that do not match.
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for each, number in zip(group["params"], saved_group["params"], strict=False):
            if isinstance(each, Handle) and each.persistent is not False and each.table._optimizer != "sgd":
                yield number, each


def _push_all(optimizer: Optimizer, handles: list[Handle], identity: object) -> None:
    """Takes one step of each table, however many modules use it."""
    gradients = {handle: each for handle in handles if (each := handle.gradient_to_push())}
    by_table: defaultdict[EmbeddingTable, list[Handle]] = defaultdict(list)
    for handle in handles:
        # The other trainers wait even if this one's batch has not reached the table.
        if handle in gradients or (handle.requires_grad and handle.table._waits_for_this_rank):
            by_table[handle.table].append(handle)
    groups = {table: _group_of(optimizer, own[0]) for table, own in by_table.items()}
    for table, own in by_table.items():
        _require_same_rule(optimizer, groups[table], own[0], identity)
    # The table checks its own, but another may have stepped by then.
    for handle, lookups in gradients.items() if len(by_table) > 1 else ():
        if not all(values.isfinite().all() for _, values in lookups):
            raise UsageError(
                f"the gradients of the table {handle.table.name!r} have an infinity or a NaN, so no step was "
                "taken. Skip this batch, or look for an overflow in the loss"
            )
    for table, own in by_table.items():
        lookups = [each for handle in own for each in gradients.get(handle, ())]
        if groups[table].get("maximize"):
            lookups = [(ids, -values) for ids, values in lookups]
        push(table, lookups, _rate(groups[table], own[0]))
        if table._state_owner is not identity:
            _take_state(optimizer, own[0], identity)


def _require_same_rule(optimizer: Optimizer, group: Group, handle: Handle, identity: object) -> None:
    """A table may step otherwise than its optimizer would only where the program has chosen that."""
    table, kind = handle.table, type(optimizer).__name__
    is_same_kind = isinstance(optimizer, _SAME_KIND[table._optimizer])
    extras = [name for name in ("momentum", "weight_decay") if group.get(name)]
    if not handle.has_own_optimizer and (extras or not is_same_kind):
        raise UsageError(
            f"the table {table.name!r} was given no optimizer, and would take plain SGD steps in place of "
            f"those of {kind}{' with ' + ' and '.join(extras) if extras else ''}. Make it with "
            'optimizer="sgd", "adagrad" or "adam", which have no momentum or decay, and an lr'
        )
    is_alone = all(isinstance(each, Handle) and each.table is table for each in group["params"])
    if is_alone and group.get("lr") and table._lr is not None and _rate(group, handle) is None:
        raise UsageError(
            f"the table {table.name!r} has lr={table._lr}, but its own group in {kind} has another. "
            "Give both the same, or set the Embedding's lr"
        )
    if not is_same_kind or not handle.follows_rate or handle.lr is not None:
        return
    for name, default in _DEFAULTS[table._optimizer].items() if table._lr is None else ():
        if name in table._unchosen and not torch.tensor(group[name]).equal(torch.tensor(default)):
            raise UsageError(
                f"{kind} has {name}={group[name]}, but the table {table.name!r} would use {default}. Make "
                f"the table with the {name} that it should have"
            )
    for name in ("lr_decay", "initial_accumulator_value") if table._lr is None else ():
        if group.get(name):
            raise UsageError(
                f"{kind} has {name}={group[name]}, which the table {table.name!r} cannot follow. To train it "
                "without that, give the table an lr of its own"
            )
    if table._state_owner is identity and not _has_marks(optimizer, handle):
        raise UsageError(
            f"the state of this {kind} was cleared or changed by hand, which does not reach that of the "
            f"table {table.name!r}. To keep the table's, set the Embedding's lr. To clear it, load a state "
            "dict that the optimizer gave before its first step, or reset the table and load its rows again"
        )
    if table._optimizer != "sgd" and table._state_owner not in (None, identity):
        raise UsageError(
            f"this {kind} has its own state, but the table {table.name!r} has that of another optimizer. "
            "To keep that, load the other's state_dict into this one, or set the Embedding's lr. To start "
            "afresh, take the Embedding's state_dict, call the table's reset, and load the state dict again"
        )


def _rate(group: Group, handle: Handle) -> float | None:
    # A rate of zero is a way to freeze a group, whatever the table's own is.
    if group.get("lr") == 0 or (handle.lr is None and handle.follows_rate):
        return float(group["lr"])
    return handle.lr


def _group_of(optimizer: Optimizer, handle: Handle) -> Group:
    for group in optimizer.param_groups:
        if any(each is handle for each in group["params"]):
            return group
    raise UsageError(
        f"the parameter of the table {handle.table.name!r} was taken out of its optimizer, or replaced by a "
        "copy there. To freeze the table, call requires_grad_(False)"
    )


def watch_optimizers() -> None:
    """A backward pass must know whether an optimizer's step will follow, and PyTorch has no hook for that."""
    add_param_group = Optimizer.add_param_group

    @wraps(add_param_group)
    def watched_add_param_group(self: Optimizer, param_group: Group) -> None:
        add_param_group(self, param_group)
        group = self.param_groups[-1]
        for each in group["params"]:
            if isinstance(each, Handle):
                if "_tensorcall_hooks" not in vars(self):
                    vars(self)["_tensorcall_hooks"] = _Hooks(self)
                vars(self)["_tensorcall_hooks"].add(self, group, each)

    Optimizer.add_param_group = watched_add_param_group  # type: ignore[method-assign]
