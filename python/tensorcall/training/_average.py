"""The weighted mean of models, each tensor where it lies."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy

from .. import _native
from .._errors import TimeoutError
from .._future import Future
from ._arguments import choice, number, optional_number
from ._models import INTEGER_RULES, assemble, is_on_device, on_host, take_apart

if TYPE_CHECKING:
    from ._device_mean import DeviceMean

# Takes the place of a tensor that is on a device, so that the others keep their numbers in messages.
_ELSEWHERE = numpy.empty(0, numpy.float32)


class Average:
    """The weighted mean of models that are added one by one. It needs the memory of one model, however many
    are added. Any thread may use it.

    A model is a module, or a dict or list of tensors or arrays. Each tensor is averaged on the device where
    the first model has it. Half precision is accumulated in float32. An element on which all models agree
    keeps its exact value.
    """

    def __init__(self, *, integers: Literal["max", "mean"] = "max") -> None:
        """`integers` says what becomes of integer and bool tensors: their largest, or their rounded mean."""
        rule = choice(integers, "integers", INTEGER_RULES)
        self._takes_max = INTEGER_RULES[rule] == "max"
        self._host = _native.Average(rule)
        self._lock = threading.Lock()
        self._names: list[str] | None = None
        self._on_devices: dict[int, DeviceMean] = {}
        self._count = 0
        self._weight = 0.0

    @property
    def count(self) -> int:
        """How many models have been added."""
        return self._count

    @property
    def weight(self) -> float:
        """The sum of their weights."""
        return self._weight

    def add(self, model: Any, weight: float = 1.0) -> None:
        """Adds a model with this weight. Raises UsageError, and changes nothing, if its names, dtypes or
        shapes differ from those of the first model."""
        weight = number(weight, "weight")
        with self._lock:
            named, metadata = take_apart(model, self._names or ())
            on_devices = self._means_for(named) if self._names is None else self._on_devices
            rest = list(named)
            for index, mean in on_devices.items():
                if index < len(named):
                    name, tensor = named[index]
                    mean.require_fit(tensor, repr(name) if name else f"tensor {index}")
                    rest[index] = name, _ELSEWHERE
            self._host.add(on_host((rest, metadata)), weight)
            self._names, self._on_devices = [name for name, _ in named], on_devices
            self._count += 1
            self._weight += weight
            for index, mean in on_devices.items() if weight else ():
                mean.add(named[index][1], weight / self._weight)

    def add_results(
        self, futures: Iterable[Future[tuple[Any, float]]], *, timeout: float | None = 60.0
    ) -> dict[int, Exception]:
        """Adds the results of calls as they arrive. Each result is a model and its weight. After `timeout`,
        it cancels the remaining calls.

        Returns the error of each call that was not added, by the call's position. Pass the futures as a
        generator, since a future that you keep also keeps its model in memory.
        """
        timeout = optional_number(timeout, "timeout")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        errors: dict[int, Exception] = {}
        steps = {place: future.then(lambda result: self.add(*result)) for place, future in enumerate(futures)}
        try:
            for step in steps.values():
                step.wait(max(deadline - time.monotonic(), 0.0))
        finally:
            late = {place for place, step in steps.items() if step.cancel()}
        for place, step in steps.items():
            try:
                step.result()
            except Exception as error:
                too_late = TimeoutError(f"no result came within {timeout} s", may_have_run=True)
                errors[place] = too_late if place in late else error
        return errors

    def result(self) -> Any:
        """Returns the mean as a new model, in the form of the first. Raises UsageError if no weight has been
        added."""
        with self._lock:
            named, metadata = self._host.result()
            for index, mean in self._on_devices.items():
                named[index] = named[index][0], mean.result()
        return assemble((named, metadata))

    def _means_for(self, named: list[tuple[str, Any]]) -> dict[int, DeviceMean]:
        tensors = {index: tensor for index, (_, tensor) in enumerate(named) if is_on_device(tensor)}
        if not tensors:
            return {}
        from ._device_mean import DeviceMean

        return {index: DeviceMean(tensor, self._takes_max) for index, tensor in tensors.items()}
