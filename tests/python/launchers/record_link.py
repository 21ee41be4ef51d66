"""Appends every packet on one interface of a test's node to a file, which exists once it listens."""

import socket
import sys
from pathlib import Path

EVERY_PROTOCOL = 3

with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as link:
    link.bind((sys.argv[1], EVERY_PROTOCOL))
    with Path(sys.argv[2]).open("wb", buffering=0) as file:
        while True:
            file.write(link.recv(1 << 17))
