"""An actor in a Ray instance of its own, which contacts nothing beyond loopback."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from python_echo.echo import Handler, Remote, echo, invert
from python_echo.streams import Open, numbers


class Server:
    echo = staticmethod(echo)
    invert = staticmethod(invert)

    def numbers(self, count: int) -> Iterator[int]:
        yield from numbers(count)


def confine(folder: Path) -> None:
    # Even with statistics off, Ray asks the clouds' metadata servers where it runs, unless this file exists.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(folder),
        RAY_USAGE_STATS_ENABLED="0",
        # Despite its name, this is what keeps Ray on loopback on Linux too. Otherwise it replaces 127.0.0.1
        # with the address that routes to a public name server.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )


@contextmanager
def started(folder: Path) -> Iterator[tuple[Any, Any]]:
    """Yields the module `ray` and an actor."""
    confine(folder)
    os.environ["RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"] = "1"
    # Ray reads its variables as it is imported.
    ray = importlib.import_module("ray")
    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        num_cpus=1,
        num_gpus=0,
        # On a machine with TPUs, Ray would ask a metadata server about them.
        resources={"TPU": 0},
        _temp_dir=str(folder),
    )
    try:
        # Task events serve only Ray's dashboard and state API.
        yield ray, ray.remote(enable_task_events=False)(Server).remote()
    finally:
        ray.shutdown()


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Remote]:
    with started(folder) as (ray, actor):

        def remote(handler: Handler) -> Handler:
            method = getattr(actor, handler.__name__)
            return lambda payload: ray.get(method.remote(payload))

        yield remote


@contextmanager
def number_stream(setting: str, folder: Path) -> Iterator[Open[int]]:
    with started(folder) as (ray, actor):
        yield lambda count: map(ray.get, actor.numbers.remote(count))
