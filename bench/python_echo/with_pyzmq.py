"""pyzmq with bare bytes, over PAIR sockets, which have no envelope. The setting is `ipc` or `tcp`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zmq  # type: ignore[import-not-found, unused-ignore]

from python_echo.bare_bytes import EchoBytes
from python_echo.processes import Tell, forked


@contextmanager
def bytes_pair(setting: str, size: int, folder: Path) -> Iterator[EchoBytes]:
    # Below pyzmq's own threshold, a copy costs less than a frame that avoids it.
    copy = size < zmq.COPY_THRESHOLD

    def serve(tell: Tell) -> None:
        server: Any = zmq.Context().socket(zmq.PAIR)
        server.bind(f"ipc://{folder}/socket" if setting == "ipc" else "tcp://127.0.0.1:*")
        tell(server.last_endpoint.decode())
        send, receive = server.send, server.recv
        send(receive()[::-1])
        while True:
            send(receive(0, copy), 0, copy)

    with forked(serve) as server, zmq.Context() as context, context.socket(zmq.PAIR) as client:
        client.linger = 0
        client.connect(server.recv())
        send: Any = client.send
        receive: Any = client.recv

        def call(request: bytes) -> Any:
            send(request, 0, copy)
            return receive(0, copy)

        yield call
