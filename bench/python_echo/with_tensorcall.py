"""tensorcall. The setting is the transport, and after a plus sign perhaps a style of call. `shm` is what the
defaults choose, and `tcp` is asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tensorcall as tc
from python_echo.echo import HANDLERS, Handler, Payload, Remote
from python_echo.processes import Tell, forked, reserved_port

SERVER, CLIENT = 0, 1


def served(handler: Handler, style: str) -> Callable[[Payload], object]:
    """A result that the server keeps is one that other threads could change."""
    kept: list[Payload] = []

    def keep_and_return(payload: Payload) -> object:
        kept[:] = [handler(payload)]
        return tc.borrow(kept[0]) if style.endswith("borrow") else kept[0]

    return keep_and_return if style.startswith("kept_result") else handler


def caller(agent: tc.Caller, style: str, handler: Handler) -> Handler:
    name = handler.__name__
    if style == "async":
        return lambda payload: agent.call_async(SERVER, name, payload).result()
    if style == "async_borrow":
        return lambda payload: agent.call_async(SERVER, name, tc.borrow(payload)).result()
    return partial(agent.call, SERVER, name)


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Remote]:
    transport, _, style = setting.partition("+")
    member = partial(
        tc.ProcessGroupAgent,
        world_size=2,
        master_addr="127.0.0.1",
        transports=["tcp"] if transport == "tcp" else None,
    )

    def serve(port: int, tell: Tell) -> None:
        agent = member(rank=SERVER, rendezvous_port=port)
        for handler in HANDLERS:
            agent.serve(served(handler, style), name=handler.__name__)
        tell("ready")
        agent.join()
        agent.shutdown()

    with reserved_port() as port, forked(partial(serve, port)) as server:
        server.recv()
        with member(rank=CLIENT, rendezvous_port=port) as agent:
            yield partial(caller, agent, style)
            if (used := agent.stats(SERVER).transport) != transport:
                raise RuntimeError(f"the calls went over {used} instead of {transport}")
