"""Building blocks for training: sparse embeddings, weight sync, averaging and simulated clients."""

from typing import TYPE_CHECKING, Any

from ._average import Average
from ._clients import ShardCache, assign_clients, sample_clients, share_dataset
from ._receiving import Prefetched, WeightStream
from ._slices import Slice
from ._sync import ModelSync, RoundResult
from ._table import EmbeddingTable

if TYPE_CHECKING:
    from ._module import Embedding as Embedding

# Without Embedding, which alone needs PyTorch.
__all__ = [
    "Average",
    "EmbeddingTable",
    "ModelSync",
    "Prefetched",
    "RoundResult",
    "ShardCache",
    "Slice",
    "WeightStream",
    "assign_clients",
    "sample_clients",
    "share_dataset",
]

for _name in __all__:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> Any:
    if name != "Embedding":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._module import Embedding

    return Embedding
