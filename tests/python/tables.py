"""Embedding tables on agents in this process."""

import contextlib

import numpy as np
from support import group

from tensorcall import training


@contextlib.contextmanager
def tables(size, rows, dim, *, agent_options=None, **options):
    """Yields the agents, and each one's table."""
    with group(size, **agent_options or {}) as agents:
        yield agents, [training.EmbeddingTable(agent, "items", rows, dim, **options) for agent in agents]


def contents(table):
    return table.pull(np.arange(table.rows))
