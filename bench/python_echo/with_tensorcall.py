"""tensorcall. The setting is the transport: `shm` is what the defaults choose, and `tcp` is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tensorcall as tc
from python_echo.echo import HANDLERS, Remote
from python_echo.processes import Tell, forked, reserved_port

SERVER, CLIENT = 0, 1


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Remote]:
    member = partial(
        tc.ProcessGroupAgent,
        world_size=2,
        master_addr="127.0.0.1",
        transports=["tcp"] if setting == "tcp" else None,
    )

    def serve(port: int, tell: Tell) -> None:
        agent = member(rank=SERVER, rendezvous_port=port)
        for handler in HANDLERS:
            agent.serve(handler)
        tell("ready")
        agent.join()
        agent.shutdown()

    with reserved_port() as port, forked(partial(serve, port)) as server:
        server.recv()
        with member(rank=CLIENT, rendezvous_port=port) as agent:
            yield lambda handler: partial(agent.call, SERVER, handler.__name__)
            if (used := agent.stats(SERVER).transport) != setting:
                raise RuntimeError(f"the calls went over {used} instead of {setting}")
