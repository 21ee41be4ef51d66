"""A transport for TorchRL's inference server, and a scheme for its weight sync. It needs torchrl."""

from ._inference import PolicyClient, Transport
from ._weight_sync import ModelSyncScheme

__all__ = ["ModelSyncScheme", "PolicyClient", "Transport"]

for _name in __all__:
    globals()[_name].__module__ = __name__
