"""tensorcall. The setting is the transport, and after a plus sign perhaps a style of call. `shm` is what the
defaults choose, and `tcp` is asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

import tensorcall as tc
from python_echo.echo import HANDLERS, Handler, Payload, Remote, invert
from python_echo.inference import CALLERS, Callers, policy
from python_echo.processes import Tell, forked, reserved_port
from python_echo.streams import Open, numbers, tensor_at, tensors

SERVER, CLIENT = 0, 1


class Server:
    def echo(self, payload: Payload) -> Payload:
        return payload

    def invert(self, payload: Payload) -> Payload:
        return invert(payload)


def served(handler: Handler, style: str) -> Callable[[Payload], object]:
    """A result that the server keeps is one that other threads could change."""
    kept: list[Payload] = []

    def keep_and_return(payload: Payload) -> object:
        kept[:] = [handler(payload)]
        return tc.borrow(kept[0]) if style.endswith("borrow") else kept[0]

    return keep_and_return if style.startswith("kept_result") else handler


def caller(agent: tc.Caller, style: str, handler: Handler) -> Handler:
    name = handler.__name__
    if style == "actor":
        method: Handler = getattr(agent.create(SERVER, Server), name)
        return method
    if style == "async":
        return lambda payload: agent.call_async(SERVER, name, payload).result()
    if style == "async_borrow":
        return lambda payload: agent.call_async(SERVER, name, tc.borrow(payload)).result()
    return partial(agent.call, SERVER, name)


@contextmanager
def client_of(
    set_up: Callable[[tc.ProcessGroupAgent], object], transport: str = "shm"
) -> Iterator[tc.Caller]:
    """Forks a server, in which `set_up` says what is served."""
    member = partial(
        tc.ProcessGroupAgent,
        world_size=2,
        master_addr="127.0.0.1",
        transports=["tcp"] if transport == "tcp" else None,
    )

    def serve(port: int, tell: Tell) -> None:
        agent = member(rank=SERVER, rendezvous_port=port)
        set_up(agent)
        tell("ready")
        agent.join()
        agent.shutdown()

    with reserved_port() as port, forked(partial(serve, port)) as server:
        server.recv()
        with member(rank=CLIENT, rendezvous_port=port) as agent:
            yield agent
            if (used := agent.stats(SERVER).transport) != transport:
                raise RuntimeError(f"the calls went over {used} instead of {transport}")


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Remote]:
    transport, _, style = setting.partition("+")

    def set_up(server: tc.ProcessGroupAgent) -> None:
        if style == "actor":
            server.serve_class(Server)
        else:
            for handler in HANDLERS:
                server.serve(served(handler, style), name=handler.__name__)

    with client_of(set_up, transport) as agent:
        yield partial(caller, agent, style)


@contextmanager
def number_stream(setting: str, folder: Path) -> Iterator[Open[int]]:
    with client_of(lambda server: server.serve(numbers)) as agent:
        yield partial(agent.stream, SERVER, "numbers")


@contextmanager
def tensor_stream(setting: str, size: int, folder: Path) -> Iterator[Open[torch.Tensor]]:
    if setting.endswith("+calls"):
        with client_of(lambda server: server.serve(tensor_at)) as agent:
            yield lambda count: (agent.call(SERVER, "tensor_at", size, index) for index in range(count))
    else:
        with client_of(lambda server: server.serve(tensors)) as agent:
            yield partial(agent.stream, SERVER, "tensors", size)


@contextmanager
def callers(setting: str, folder: Path) -> Iterator[Callers]:
    batch = None if setting.endswith("+unbatched") else tc.Batch()
    with client_of(lambda server: server.serve(policy(), name="act", batch=batch)) as agent:
        yield Callers([partial(agent.call_async, SERVER, "act")] * CALLERS)
