"""What the tests share that show a message to be a value."""

from dataclasses import dataclass

import numpy as np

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
