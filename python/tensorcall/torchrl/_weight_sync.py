"""TorchRL's weight sync, from a multi-process collector to its workers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.weight_update.weight_sync_schemes import (  # type: ignore[import-untyped]
    WeightSyncScheme,
    register_weight_sync_backend,
)

from .._agent import ProcessGroupAgent
from .._errors import Error, UsageError
from .._future import Future
from .._plug_ins import BACKEND, DEFAULT_TIMEOUT, Arrivals, Invitation
from ..training import ModelSync
from ._packing import pack, unpack

# TorchRL keeps what `get_extra_state` returns under this key. It does not lie in the model's tensors.
_EXTRA_STATE = "__extra_state__"
# A worker that joins starts from the last whole model that was sent to all. Other weights travel apart.
_COMMON, _OTHER = "common", "other"


@register_weight_sync_backend(BACKEND)
class ModelSyncScheme(WeightSyncScheme):  # type: ignore[misc]
    """A weight sync scheme for TorchRL's collectors. Each worker has its own copy of the model. It fetches
    what has changed while its policy runs, and switches to the new weights between two steps.

    Args:
        timeout: Seconds for a worker to join, and for each update.
        options: Keywords for the agents, which by default listen on loopback alone.
    """

    def __init__(self, *, timeout: float = DEFAULT_TIMEOUT, **options: Any) -> None:
        super().__init__("tensordict")
        self._transport: _Sender | _Receiver | None = None
        self._timeout = timeout
        self._options = {"network_interface": "lo", **options}
        self._invitation = Invitation()
        self._initial: Any = None

    def create_transport(
        self, *, worker_idx: int | None = None, devices: Sequence[Any] = ()
    ) -> _Sender | _Receiver:
        rank = 0 if worker_idx is None else worker_idx + 1
        agent = self._invitation.agent(rank, self._timeout, **self._options)
        return _Sender(agent, devices, self._timeout) if worker_idx is None else _Receiver(agent, self)

    def send(self, weights: Any = None, worker_ids: int | Sequence[int] | None = None) -> None:
        """Returns once the workers have the weights. If some fail, it raises after the others have them."""
        if not (isinstance(self._transport, _Sender) and self.synchronized_on_sender):
            raise UsageError("this scheme cannot send: it needs init_on_sender and connect, and no shutdown")
        workers = [worker_ids] if isinstance(worker_ids, int) else worker_ids
        if isinstance(weights, dict) and weights and all(isinstance(key, int) for key in weights):
            for worker in weights if workers is None else workers:
                self._transport.send_weights(self._prepared(weights[worker]), [worker])
        else:
            self._transport.send_weights(self._prepared(weights), workers)

    def shutdown(self) -> None:
        """Closes the scheme's agent."""
        transport, self._transport = self._transport, None
        if transport:
            transport.agent.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_transport": None, "_initial": None}

    def _init_on_sender_impl(
        self,
        *,
        model_id: str | None = None,
        context: Any = None,
        model: torch.nn.Module | None = None,
        weights: TensorDictBase | None = None,
        devices: Sequence[Any] | None = None,
        num_workers: int | None = None,
        ctx: object = None,
    ) -> None:
        if hasattr(context, "num_workers"):
            devices = context.policy_device
        if not (devices := devices or [None] * (num_workers or 0)):
            raise UsageError("this scheme needs a multi-process collector, or else devices or num_workers")
        self.model_id, self.context = model_id or "policy", context
        self._initial = model if weights is None else weights
        self._transport = self.create_transport(devices=devices)

    def _setup_connection_and_weights_on_sender_impl(self, *, weights: Any = None) -> None:
        assert isinstance(self._transport, _Sender)
        if weights is None and self._initial is None and self.context is not None:
            factories = self.context.policy_factory
            # Workers whose factories differ keep what those have made.
            if self.model_id != "policy" or all(each is factories[0] for each in factories):
                weights = self.context.get_model(self.model_id)
        elif weights is None:
            weights = self._initial
        self._transport.offer_first(TensorDict() if weights is None else self._prepared(weights))

    def _init_on_receiver_impl(
        self, *, model_id: str, context: Any = None, worker_idx: int | None = None, model: Any = None
    ) -> None:
        self.model_id, self.context, self.model = model_id, context, model
        self.worker_idx = getattr(context, "worker_idx", None) if worker_idx is None else worker_idx

    def _setup_connection_and_weights_on_receiver_impl(self, *, worker_idx: int | None = None) -> None:
        worker = self.worker_idx if worker_idx is None else worker_idx
        if worker is None or self._invitation.address is None:
            raise UsageError(
                "a worker needs a worker_idx, and a copy of the scheme from after init_on_sender"
            )
        self._transport = self.create_transport(worker_idx=worker)

    def _prepared(self, weights: Any) -> TensorDictBase:
        given = self._initial if weights is None else weights
        prepared = self.prepare_weights(given, self.model_id, self.strategy, self.context)
        if isinstance(prepared, dict):
            prepared = TensorDict(prepared).unflatten_keys(".")
        if not isinstance(prepared, TensorDictBase):
            raise UsageError(f"weights must be a module, a TensorDict or a dict, and are {prepared!r}")
        return prepared


class _Sender:
    def __init__(self, agent: ProcessGroupAgent, devices: Sequence[Any], timeout: float) -> None:
        self.agent = agent
        self._devices = list(devices)
        self._timeout = timeout
        self._syncs = {name: ModelSync(agent, name) for name in (_COMMON, _OTHER)}
        self._arrivals = Arrivals(agent)
        self._sending = threading.Lock()
        self._keys: set[object] = set()
        self._start: list[object] = []
        self._offered: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._offered.set_running_or_notify_cancel()
        agent.serve(lambda: self._offered, name="await_start")
        agent.serve(lambda: self._start, name="start")
        agent.join()

    def offer_first(self, weights: TensorDictBase) -> None:
        self._keys = set(weights.keys(True, True))
        self._publish(weights, _COMMON)
        self._offered.set_result(None)

    def send_weights(self, weights: TensorDictBase, workers: Sequence[int] | None = None) -> None:
        known = range(len(self._devices))
        workers = known if workers is None else workers
        if unknown := [each for each in workers if each not in known]:
            raise UsageError(f"there is no worker {unknown[0]!r}: the scheme has {len(known)}")
        with self._sending:
            is_common = set(workers) == set(known) and set(weights.keys(True, True)) == self._keys
            sync = _COMMON if is_common else _OTHER
            names, rest = self._publish(weights, sync)
            deadline = time.monotonic() + self._timeout
            updates: dict[int, Future[None]] = {}
            failures: dict[int, Exception] = {}
            for worker in sorted(set(workers), key=lambda each: each + 1 not in self._arrivals):
                try:
                    self._arrivals.wait_for(worker + 1, f"worker {worker}", deadline)
                    updates[worker] = self.agent.call_async(worker + 1, "update", sync, names, rest)
                except Error as error:
                    failures[worker] = error
            for worker, update in updates.items():
                try:
                    update.result()
                except Exception as error:
                    failures[worker] = error
        if failures:
            causes = "; ".join(f"worker {worker}: {error}" for worker, error in sorted(failures.items()))
            raise Error(f"not every worker has the new weights: {causes}") from failures[min(failures)]

    def _publish(self, weights: TensorDictBase, sync: str) -> tuple[list[str], object]:
        """Returns the tensors' names, and all else in a form that a call can take."""
        tensors, rest = _tensors_of(weights), pack(weights.select(_EXTRA_STATE, strict=False))
        if tensors:
            self._syncs[sync].publish(tensors)
        if sync == _COMMON:
            homes = {name: str(tensor.device) for name, tensor in tensors.items()}
            self._start = [[each and str(each) for each in self._devices], homes, rest]
        return list(tensors), rest


class _Receiver:
    def __init__(self, agent: ProcessGroupAgent, scheme: ModelSyncScheme) -> None:
        self.agent = agent
        # The agent lives until the scheme's finalizer closes it.
        self._scheme = weakref.proxy(scheme)
        self._syncs = {name: ModelSync(agent, name) for name in (_COMMON, _OTHER)}
        self._updating = threading.Lock()
        agent.serve(self._update, name="update")
        with self._updating:
            try:
                agent.join()
                agent.call(0, "await_start")
                self._take_first(*agent.call(0, "start"))
            except BaseException:
                agent.close()
                raise

    def _take_first(self, devices: list[str | None], homes: dict[str, str], rest: object) -> None:
        """A collector sends its policy with tensors on the meta device, so these take their place."""
        model, strategy = self._scheme.model, self._scheme.strategy
        weights = unpack(rest)
        if homes:
            own = _named(_tensors_of(strategy.extract_weights(model)), list(homes))
            wanted = devices[self.agent.rank - 1]
            for name, tensor in self._syncs[_COMMON].stream():
                device = wanted or homes[name] if own[name].is_meta else own[name].device
                weights.set(tuple(name.split(".")), tensor.to(device))
        if not weights.is_empty():
            strategy.apply_weights(model, weights, inplace=False)

    def _update(self, sync: str, names: list[str], rest: object) -> None:
        with self._updating, torch.no_grad():
            scheme = self._scheme
            model, context = scheme.model, scheme.context
            own = scheme.strategy.extract_weights(model)
            fetched = self._syncs[sync].prefetch(_named(_tensors_of(own), names)) if names else None
            # A collector holds this while its policy runs.
            with getattr(context, "_weight_update_lock", contextlib.nullcontext()):
                if fetched:
                    fetched.apply()
                if not (extra := unpack(rest)).is_empty():
                    scheme.strategy.apply_weights(model, extra)
                # This counts the policy's version, and reaches the collectors below this one.
                if hasattr(context, "update_policy_weights_"):
                    context.update_policy_weights_(
                        model_id=scheme.model_id, policy_or_weights=scheme.strategy.extract_weights(model)
                    )


def _tensors_of(weights: Any) -> dict[str, torch.Tensor]:
    paths = (((key,) if isinstance(key, str) else key, value) for key, value in weights.items(True, True))
    return {".".join(path): value.detach() for path, value in paths if path[0] != _EXTRA_STATE}


def _named(tensors: dict[str, torch.Tensor], names: list[str]) -> dict[str, torch.Tensor]:
    if unknown := [name for name in names if name not in tensors]:
        raise UsageError(f"the weights have {unknown[0]!r}, which this worker's model lacks")
    return {name: tensors[name] for name in names}
