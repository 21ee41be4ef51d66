"""A Monarch actor in a process of its own, over the default Unix sockets.

The setting is what travels: `tensors`, which Monarch pickles through `torch.save`, or `arrays` that view
them.
"""

import importlib
import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from python_echo.echo import HANDLERS, Handler, Payload, Remote, named, payload_of

Arrays = dict[str, Any]
BY_NAME = {handler.__name__: handler for handler in HANDLERS}


def to_arrays(payload: Payload) -> Arrays:
    return {name: tensor.numpy() for name, tensor in named(payload).items()}


def to_tensors(arrays: Arrays) -> Payload:
    return payload_of(OrderedDict((name, torch.from_numpy(array)) for name, array in arrays.items()))


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Remote]:
    # Its logs go with the trial's other files.
    os.environ.update(HOME=str(folder), TMPDIR=str(folder))
    monarch = importlib.import_module("monarch.actor")
    as_arrays = setting == "arrays"

    async def run(self: object, name: str, sent: Any) -> Any:
        handler = BY_NAME[name]
        return to_arrays(handler(to_tensors(sent))) if as_arrays else handler(sent)

    server = type("Server", (monarch.Actor,), {"run": monarch.endpoint(run)})
    call = monarch.this_host().spawn_procs(per_host={"servers": 1}).spawn("server", server).run.call_one

    def remote(handler: Handler) -> Handler:
        if as_arrays:
            return lambda payload: to_tensors(call(handler.__name__, to_arrays(payload)).get())
        return lambda payload: call(handler.__name__, payload).get()

    try:
        yield remote
    finally:
        monarch.shutdown_context().get()
