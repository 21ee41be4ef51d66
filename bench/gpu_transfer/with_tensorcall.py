"""tensorcall. The setting is the path that every tensor must take, or `staged` for `.cpu()` and `.cuda()`."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from python_echo.processes import Tell, forked, reserved_port

import tensorcall as tc
from gpu_transfer.transfer import HANDLERS, Handler, Sender, create_context

RECEIVER, SENDER = 0, 1


def after_upload(handler: Handler) -> Handler:
    return lambda tensor, *rest: handler(tensor.cuda(), *rest)


def sender_for(agent: tc.ProcessGroupAgent, setting: str) -> Sender:
    def sending(prepare: Callable[[torch.Tensor], object]) -> Callable[..., object]:
        return lambda handler, tensor, *rest: agent.call(RECEIVER, handler.__name__, prepare(tensor), *rest)

    def allocate(size: int) -> torch.Tensor:
        tensor: torch.Tensor = agent.allocate(size, torch.uint8, device="cuda")
        return tensor

    match setting:
        case "given":
            return Sender(sending(tc.give), allocate, spends_tensor=True)
        case "shared":
            return Sender(sending(tc.share), allocate)
        case "staged":
            return Sender(sending(torch.Tensor.cpu))
    return Sender(sending(lambda tensor: tensor))


def check_path(stats: tc.PeerStats, setting: str) -> None:
    used = {path: count for path, count in stats.sent.cuda_tensors.items() if count}
    if stats.transport != "shm" or list(used) != ([] if setting == "staged" else [setting]):
        raise RuntimeError(
            f"the tensors were to go over shm as {setting!r}, but went over {stats.transport} as {used}. "
            f"Refused: {stats.refusals}"
        )


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Sender]:
    member = partial(
        tc.ProcessGroupAgent,
        world_size=2,
        master_addr="127.0.0.1",
        token=secrets.token_hex(),
        transports=["shm"] if setting == "host" else None,
    )

    def serve(port: int, tell: Tell) -> None:
        agent = member(rank=RECEIVER, rendezvous_port=port)
        for handler in HANDLERS:
            agent.serve(after_upload(handler) if setting == "staged" else handler, name=handler.__name__)
        create_context()
        tell("ready")
        agent.join()
        agent.shutdown()

    with reserved_port() as port, forked(partial(serve, port)) as receiver:
        create_context()
        receiver.recv()
        with member(rank=SENDER, rendezvous_port=port) as agent:
            yield sender_for(agent, setting)
            check_path(agent.stats(RECEIVER), setting)
