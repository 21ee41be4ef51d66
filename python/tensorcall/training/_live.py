"""Guards a model that must stay unchanged while its version is live."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

from .._errors import UsageError
from ._models import named_values
from ._slices import Slice


@contextlib.contextmanager
def watching_for_writes(model: Any) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether the model is unchanged, as far as PyTorch's version counters show. Those miss
    the step of a fused optimizer, so an optimizer of the model is stopped before it writes."""
    values = (value.tensor if isinstance(value, Slice) else value for _, value in named_values(model))
    counted = list(filter(_has_version_counter, values))
    version_of = attrgetter("_version")
    before = list(map(version_of, counted))

    def refuse_step(optimizer: Any, *_: object) -> None:
        trained = (each for group in optimizer.param_groups for each in group["params"])
        if _storages_of(trained) & _storages_of(counted):
            raise UsageError("this step would change a model whose version is live: step after publish_live")

    with contextlib.ExitStack() as hooks:
        if optimizers := sys.modules.get("torch.optim.optimizer"):
            hooks.enter_context(optimizers.register_optimizer_step_pre_hook(refuse_step))
        yield lambda: list(map(version_of, counted)) == before


def _has_version_counter(value: Any) -> bool:
    try:
        return hasattr(value, "_version")
    except RuntimeError:  # An inference tensor says so in this way.
        return False


def _storages_of(tensors: Iterable[Any]) -> set[int]:
    """Their addresses. A DTensor's memory is that of its local part, and some tensors have none."""
    addresses = set()
    for each in tensors:
        with contextlib.suppress(RuntimeError):
            addresses.add(getattr(each, "_local_tensor", each).untyped_storage().data_ptr())
    return addresses - {0}
