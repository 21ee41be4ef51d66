"""An embedding table on servers."""

import os
from collections.abc import Iterable, Sized
from typing import Any, Literal

import numpy

from .. import _native
from .._agent import ProcessGroupAgent
from .._errors import UsageError
from .._values import adapter_for
from ._arguments import choice, integer, number, optional_number, ranks

_OPTIMIZERS = ("sgd", "adagrad", "adam")
# In the order of the C++ enum.
_STATES = ("weight", "optimizer")


class EmbeddingTable:
    """A table of float32 rows that is spread over servers, which also run its optimizer. Only the distinct
    rows that a step touches travel. Any thread may use it.

    Bad arguments, such as an id out of range or a gradient that is not finite, raise UsageError and change
    nothing. Once a server has been restarted, calls to it raise PeerLostError until `load` or `reset`.
    """

    def __init__(
        self,
        agent: ProcessGroupAgent,
        name: str,
        rows: int,
        dim: int,
        *,
        servers: int | Iterable[int] = 0,
        trainers: int | Iterable[int] = (),
        optimizer: Literal["sgd", "adagrad", "adam"] | None = None,
        lr: float | None = None,
        eps: float | None = None,
        betas: tuple[float, float] | None = None,
        synchronous: bool = True,
        average: bool | None = None,
        on_loss: Literal["fail", "shrink"] = "fail",
        init_std: float = 1.0,
        seed: int = 0,
    ) -> None:
        """Make it with the same arguments on every rank that serves or uses it, before or after `join`.

        Args:
            servers: The ranks that hold the rows.
            trainers: The ranks that a synchronous step waits for. By default all but the servers, or all if
                all are servers.
            optimizer: As PyTorch's SGD, Adagrad and SparseAdam, with their defaults. With neither this nor
                `lr` it is SGD, and an Embedding needs an optimizer of PyTorch's that is plain SGD.
            synchronous: A step takes one push from every trainer. Otherwise each push is a step of its own.
            average: A synchronous step takes the mean of the trainers' gradients, instead of their sum.
                A model that averages its other gradients must say which it wants.
            on_loss: What a synchronous step does when a trainer has left the group.
            init_std: Rows start out normally distributed, and alike for any number of servers.
        """
        self.name = name
        self.rows = integer(rows, "rows")
        self.dim = integer(dim, "dim")
        self._has_own_optimizer = optimizer is not None or lr is not None
        self._unchosen = {name for name, each in (("eps", eps), ("betas", betas)) if each is None}
        betas = (0.9, 0.999) if betas is None else betas
        if not isinstance(betas, Sized) or len(betas) != 2:
            raise UsageError(f"betas is {betas!r}, but must be two numbers")
        beta1, beta2 = (number(each, "a beta") for each in betas)
        servers, trainers = ranks(servers, "servers"), ranks(trainers, "trainers")
        kind = choice("sgd" if optimizer is None else optimizer, "optimizer", _OPTIMIZERS)
        self._optimizer = _OPTIMIZERS[kind]
        self._lr = optional_number(lr, "lr")
        self._table = _native.EmbeddingTable(
            agent._agent,
            name,
            rows=self.rows,
            dim=self.dim,
            servers=servers,
            trainers=trainers,
            optimizer=kind,
            lr=self._lr,
            eps=optional_number(eps, "eps"),
            beta1=beta1,
            beta2=beta2,
            synchronous=bool(synchronous),
            average=bool(average),
            shrinks=bool(choice(on_loss, "on_loss", ("fail", "shrink"))),
            init_std=number(init_std, "init_std"),
            seed=integer(seed, "seed", least=0, end=2**64),
        )
        self._agent = agent
        self._is_synchronous = bool(synchronous)
        self._average = None if average is None and synchronous else bool(average and synchronous)
        self._has_left = False
        self._trainers = self._table.trainers()
        # Stands for the optimizer of PyTorch's in whose steps the servers' state was built up.
        self._state_owner: object = None

    def pull(self, ids: Any) -> Any:
        """Returns a row for each id. If `ids` is a tensor, the result is a tensor on the same device, and
        otherwise it is an array."""
        if _is_torch(ids):
            return self._table.pull(_as_ids(ids), "torch").to(ids.device)
        return self._table.pull(_as_ids(ids), "numpy")

    def push(self, ids: Any, gradients: Any, *, lr: float | None = None) -> int:
        """Sends a gradient for each id, and waits until the servers have taken the step. Returns how many
        trainers took part. `lr` replaces the table's learning rate for that step."""
        self._has_left = False
        return self._table.push(_as_ids(ids), _as_rows(gradients), optional_number(lr, "lr"))

    def leave(self) -> None:
        """Stops synchronous steps from waiting for this trainer, until it pushes again or all trainers have
        left."""
        self._table.leave()
        self._has_left = True

    def assign(self, ids: Any, rows: Any) -> None:
        """Overwrites rows, and leaves their optimizer state as it is."""
        self._table.assign(_as_ids(ids), _as_rows(rows))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the rows and the optimizer's state into a folder on this machine, as they are between two
        steps. It replaces the checkpoint there all at once."""
        self._table.save(os.fspath(folder))

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Reads a checkpoint, which may come from any number of servers. A damaged one raises
        SerializationError, and changes nothing."""
        self._table.load(os.fspath(folder))
        self._state_owner = None

    def reset(self) -> None:
        """Restores the initial rows, and clears the optimizer's state."""
        self._table.reset()
        self._state_owner = None

    def _state(self, which: str) -> dict[str, Any]:
        return dict(self._table.state(_STATES.index(which))[0])

    def _load_state(self, which: str, tensors: dict[str, Any]) -> None:
        self._table.load_state(_STATES.index(which), (list(tensors.items()), None))

    @property
    def _has_one_trainer(self) -> bool:
        return len(self._trainers) == 1

    @property
    def _waits_for_this_rank(self) -> bool:
        return self._is_synchronous and not self._has_left and self._agent.rank in self._trainers

    def _require_chosen_average(self) -> None:
        if self._average is None and not self._has_one_trainer:
            raise UsageError(
                f"this model combines its gradients across ranks, while the table {self.name!r} sums its "
                "own. Make the table with average=True for their mean, as DistributedDataParallel takes, or "
                "with average=False to keep the sum"
            )

    def __deepcopy__(self, memo: object) -> "EmbeddingTable":
        """It only names the rows on the servers."""
        return self

    def __repr__(self) -> str:
        return f"<tensorcall.training.EmbeddingTable {self.name!r}, {self.rows} x {self.dim}>"


def _is_torch(value: Any) -> bool:
    return not isinstance(value, numpy.ndarray) and adapter_for(value) is not None


def _as_ids(ids: Any) -> Any:
    if _is_torch(ids) and ids.is_floating_point():
        raise UsageError(f"ids must be integers, and not {ids.dtype}")
    array = numpy.asarray(ids.cpu() if _is_torch(ids) else ids)
    if array.dtype.kind not in "iu" and array.size:
        raise UsageError(f"ids must be integers, and not {array.dtype}")
    return array if array.dtype == numpy.int32 else array.astype(numpy.int64, copy=False)


def _as_rows(rows: Any) -> Any:
    return rows.detach().cpu().float() if _is_torch(rows) else numpy.asarray(rows, dtype=numpy.float32)
