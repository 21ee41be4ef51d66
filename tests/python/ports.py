"""Ports for servers. The WebSocket example's test uses this too, and has neither pytest nor the package."""

import contextlib
import socket


@contextlib.contextmanager
def reserved_port():
    """The kernel gives it to nobody else, but a server that sets SO_REUSEADDR can listen on it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]
