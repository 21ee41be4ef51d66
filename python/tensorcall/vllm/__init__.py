"""vLLM's weight transfer backend "tensorcall". Its classes need vllm, and are imported on first use."""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._trainer import ModelSyncTrainerEngine, ModelSyncTrainerInitInfo
    from ._worker import ModelSyncEngine

__all__ = ["ModelSyncEngine", "ModelSyncTrainerEngine", "ModelSyncTrainerInitInfo", "register"]

_MODULES = {
    "ModelSyncEngine": "._worker",
    "ModelSyncTrainerEngine": "._trainer",
    "ModelSyncTrainerInitInfo": "._trainer",
}


def register() -> None:
    """Adds the backend's name to vLLM's two factories. Each of vLLM's processes calls this through the entry
    point, whether or not it uses the backend, so a release without those factories is no error."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory, WeightTransferTrainerFactory
    except ImportError:
        return
    for factory, name in (
        (WeightTransferEngineFactory, "ModelSyncEngine"),
        (WeightTransferTrainerFactory, "ModelSyncTrainerEngine"),
    ):
        with contextlib.suppress(ValueError):  # It is registered already.
            factory.register_engine("tensorcall", __name__, name)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # vLLM loads no plug-ins in a trainer's process.
    register()
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
