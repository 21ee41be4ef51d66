"""tensorcall. The setting is the transport: `shm` is what the defaults choose, and `tcp` is asked for."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tensorcall as tc
from python_echo.echo import HANDLERS, Remote
from python_echo.processes import Tell, forked

SERVER, CLIENT = 0, 1


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Remote]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    member = partial(
        tc.ProcessGroupAgent,
        world_size=2,
        master_addr="127.0.0.1",
        rendezvous_port=port,
        transports=["tcp"] if setting == "tcp" else None,
    )

    def serve(tell: Tell) -> None:
        agent = member(rank=SERVER)
        for handler in HANDLERS:
            agent.serve(handler)
        tell("ready")
        agent.join()
        agent.shutdown()

    with forked(serve) as server:
        server.recv()
        with member(rank=CLIENT) as agent:
            yield lambda handler: partial(agent.call, SERVER, handler.__name__)
            if (used := agent.stats(SERVER).transport) != setting:
                raise RuntimeError(f"the calls went over {used} instead of {setting}")
