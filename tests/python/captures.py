"""What the tests share that show a message to be a value."""

from dataclasses import dataclass

import numpy as np
import torch

LINKS = {
    "shm": {"transports": ["shm"]},
    "tcp": {"transports": ["tcp"]},
    "tls": {"transports": ["tcp"], "tls": True},
}
LARGE = 4 << 20


@dataclass
class Box:
    contents: object


def leaves(value):
    if isinstance(value, Box):
        return leaves(value.contents)
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value]


def holds(value, mark):
    return all(len(leaf) and (np.asarray(leaf) == mark).all() for leaf in leaves(value))


class Stateful:
    def __init__(self, contents, cache=None):
        self.contents, self.cache = contents, cache

    def __getstate__(self):
        return {"contents": self.contents}


class Writer:
    """It is read before anything is copied late."""

    def __init__(self, write):
        self.write = write

    def __reduce__(self):
        self.write()
        return int, ()


ZEROS = {
    "array": lambda: np.zeros(LARGE // 4, np.float32),
    "tensor": lambda: torch.zeros(LARGE // 4),
    "uint16": lambda: torch.zeros(LARGE // 2, dtype=torch.uint16),
}
