"""An actor in a Ray instance of its own, which contacts nothing beyond loopback."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from python_echo.echo import Handler, Remote, echo, invert


class Server:
    echo = staticmethod(echo)
    invert = staticmethod(invert)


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
def pair(setting: str, folder: Path) -> Iterator[Remote]:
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
        actor = ray.remote(Server).remote()

        def remote(handler: Handler) -> Handler:
            method = getattr(actor, handler.__name__)
            return lambda payload: ray.get(method.remote(payload))

        yield remote
    finally:
        ray.shutdown()
