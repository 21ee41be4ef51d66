"""TorchRL's inference server, in a process of its own.

The setting is the transport, and after a plus sign the server's `min_batch_size`.
"""

import multiprocessing
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.modules import inference_server  # type: ignore[import-untyped]

from python_echo.inference import ACTION, CALLERS, OBSERVATION, Callers, policy
from python_echo.processes import Tell, forked
from python_echo.with_tensorcall import SERVER, client_of
from tensorcall.torchrl import PolicyClient, Transport


def to_request(observation: torch.Tensor) -> TensorDict:
    return TensorDict({"observation": observation})


def act(batch: TensorDict) -> TensorDict:
    """Unlike a `TensorDictModule`, it does not send the observations back."""
    return TensorDict({"action": policy()(batch["observation"])}, batch.batch_size)


def start_server(transport: Any, min_batch_size: int) -> None:
    inference_server.InferenceServer(
        act,
        transport,
        max_batch_size=CALLERS,
        min_batch_size=min_batch_size,
        collate_fn=torch.stack,
        collect_stats=False,
        policy_version_key=None,
    ).start()


def own_transport(kind: str) -> Any:
    context = multiprocessing.get_context("fork")
    if kind == "queue":
        return inference_server.MPTransport(context)
    slots = {
        "process_slot": inference_server.ProcessSlotTransport,
        "shared_memory": inference_server.SharedMemoryTransport,
    }
    specs = to_request(torch.zeros(OBSERVATION)), TensorDict({"action": torch.zeros(ACTION)})
    return slots[kind](*specs, num_slots=CALLERS, ctx=context, copy_result=False)


@contextmanager
def callers(setting: str, folder: Path) -> Iterator[Callers]:
    kind, _, least = setting.partition("+")
    start = partial(start_server, min_batch_size=int(least))
    if kind == "shm":
        with client_of(lambda server: start(Transport(server))) as agent:
            yield Callers([PolicyClient(agent, SERVER).submit] * CALLERS, to_request, itemgetter("action"))
        return

    # The sockets over which a queue passes tensors go with the trial's other files.
    tempfile.tempdir = str(folder)
    transport = own_transport(kind)
    clients = [transport.client() for _ in range(CALLERS)]

    def serve(tell: Tell) -> None:
        start(transport)
        tell("ready")
        signal.pause()

    with forked(serve) as server:
        server.recv()
        yield Callers([client.submit for client in clients], to_request, itemgetter("action"))
