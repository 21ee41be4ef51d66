"""Passes a port at one address on to the same port at another, as a tunnel or a sidecar does."""

import contextlib
import socket
import sys
import threading


def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


own, host, port = sys.argv[1], sys.argv[2], int(sys.argv[3])
with socket.create_server((own, port)) as server:
    while True:
        near, _ = server.accept()
        try:
            far = socket.create_connection((host, port))
        except OSError:
            near.close()
            continue
        for ends in (near, far), (far, near):
            threading.Thread(target=copy, args=ends, daemon=True).start()
