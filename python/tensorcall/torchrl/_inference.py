"""TorchRL's inference server, with actors anywhere in a group or outside it."""

from __future__ import annotations

import concurrent.futures
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.modules.inference_server import InferenceTransport  # type: ignore[import-untyped]

from .._agent import ProcessGroupAgent
from .._caller import Caller, Peer
from .._errors import CancelledError
from .._future import Future
from .._native import ServedCall
from .._serving import current_call
from ._packing import pack, unpack

_DEFAULT_NAME = "torchrl.infer"
# `PolicyClientModule` adds this entry, and the server refuses a batch in which it differs.
_INTERACTION_TYPE = "_torchrl_inference_interaction_type"


class PolicyClient:
    """Sends an actor's requests to the `Transport` on `peer`. Call it as a policy, or give it to TorchRL's
    `PolicyClientModule`. Any thread may use it, and each request has the caller's timeout."""

    def __init__(self, caller: Caller, peer: Peer, name: str = _DEFAULT_NAME) -> None:
        self._caller = caller
        self._peer = peer
        self._name = name

    def __call__(self, td: TensorDictBase) -> TensorDictBase:
        return unpack(self._caller.call(self._peer, self._name, pack(td)))

    def submit(self, td: TensorDictBase) -> Future[TensorDictBase]:
        """Sends a request and returns its future, without blocking. A request that is cancelled while it is
        queued does not reach the policy."""
        return self._caller.call_async(self._peer, self._name, pack(td)).then(unpack)


@dataclass
class _Request:
    td: TensorDictBase
    form: object
    call: ServedCall
    arrived: float = field(default_factory=time.monotonic)
    reply: concurrent.futures.Future[object] = field(default_factory=concurrent.futures.Future)


class Transport(InferenceTransport):  # type: ignore[misc]
    """Serves the function `name` on an agent, and queues its calls for one `InferenceServer`.

    The server fails a batch as a whole, so a batch has only requests with the same keys, shapes, dtypes,
    devices and interaction type. The server's `shutdown` fails the queued requests, but later ones wait for
    its next start. `close`, or the end of a `with` block, refuses those too.
    """

    _clients_require_registration = False

    def __init__(self, agent: ProcessGroupAgent, name: str = _DEFAULT_NAME) -> None:
        self._agent = agent
        self._name = name
        self._changed = threading.Condition()
        self._queue: deque[_Request] = deque()
        self._is_closed = False
        # The server may drain several times for one batch. This is that batch's form, until it is answered.
        self._form: object = None
        agent.serve(self._enqueue, name=name)

    def close(self) -> None:
        """Fails the queued requests, and refuses later ones."""
        with self._changed:
            self._is_closed = True
            while self._queue:
                self._queue.popleft().reply.set_exception(self._closed_error())

    def __enter__(self) -> Transport:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, td: TensorDictBase) -> Future[TensorDictBase]:
        """Sends a request from an actor in the server's own process. The agent must have joined."""
        return PolicyClient(self._agent, self._agent.rank, self._name).submit(td)

    def wait_for_work(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: any(map(self._fits, self._queue)), timeout)

    def drain(self, max_items: int) -> tuple[list[TensorDictBase], list[_Request]]:
        taken: list[_Request] = []
        others: list[_Request] = []
        with self._changed:
            while len(taken) < max_items and self._has_live_head():
                request = self._queue.popleft()
                if self._fits(request):
                    self._form = request.form
                    taken.append(request)
                else:
                    others.append(request)
            self._queue.extendleft(reversed(others))
        return [request.td for request in taken], taken

    def drain_with_timing(self, max_items: int) -> tuple[list[TensorDictBase], list[_Request], list[float]]:
        """Takes a batch for the server, with the times from which it works out how long the requests were
        queued."""
        items, requests = self.drain(max_items)
        return items, requests, [request.arrived for request in requests]

    def resolve(self, callback: _Request, result: TensorDictBase) -> None:
        self._form = None
        try:
            packed = pack(result)
        except Exception as error:  # The server would fail the whole batch, answered requests included.
            callback.reply.set_exception(error)
        else:
            callback.reply.set_result(packed)

    def resolve_exception(self, callback: _Request, exc: BaseException) -> None:
        self._form = None
        callback.reply.set_exception(exc)

    def _enqueue(self, packed: object) -> concurrent.futures.Future[object]:
        td = unpack(packed)
        interaction = td.get(_INTERACTION_TYPE, None)
        form = _form_of(td), None if interaction is None else interaction.tolist()
        request = _Request(td, form, current_call())
        with self._changed:
            if self._is_closed:
                raise self._closed_error()
            # Otherwise expired requests would pile up while no server drains them.
            self._has_live_head()
            self._queue.append(request)
            self._changed.notify()
        return request.reply

    def _has_live_head(self) -> bool:
        """Drops the oldest requests for as long as nobody waits for them, and says whether any is left."""
        while self._queue and self._queue[0].call.cancelled:
            self._queue.popleft().reply.set_exception(CancelledError("its caller no longer waits for it"))
        return bool(self._queue)

    def _fits(self, request: _Request) -> bool:
        return self._form is None or request.form == self._form

    def _closed_error(self) -> RuntimeError:
        return RuntimeError(f"the inference transport '{self._name}' is closed, and takes no more requests")


def _form_of(value: Any) -> object:
    """What requests must have in common to be stacked. Data other than tensors may differ."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.device, value.layout
    if isinstance(value, TensorDict):
        return value.batch_size, {key: _form_of(each) for key, each in value.items()}
    return None
