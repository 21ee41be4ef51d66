"""Models for the tests of weight sync."""

import contextlib

import numpy as np
import torch
from support import group

from tensorcall import training

_random = np.random.default_rng(0)


class OnDevice(torch.Tensor):
    """Takes the way of a GPU's tensors, with the CPU's operations. A test can step in there."""

    is_cpu = False


def make_weights(layers=8):
    """Of 1 MiB each."""
    return scramble(
        {f"layer{number}": torch.empty(512, 1024, dtype=torch.bfloat16) for number in range(layers)}
    )


def zeros_like(model):
    return {
        name: torch.zeros((*each.shape, each.itemsize), dtype=torch.uint8).view(each.dtype).squeeze(-1)
        for name, each in model.items()
    }


def bytes_of(tensor):
    """A row for each element. It is a view if the tensor is row-major."""
    plain = tensor.detach().as_subclass(torch.Tensor).contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).view(-1, plain.itemsize).numpy()


def scramble(model):
    for each in model.values():
        bytes_of(each)[:] = _random.integers(256, size=(each.numel(), each.itemsize), dtype=np.uint8)
    return model


def step(model, share=0.02):
    for each in model.values():
        changed = _random.choice(each.numel(), _random.binomial(each.numel(), share), replace=False)
        end = 2 if each.dtype == torch.bool else 256
        bytes_of(each)[changed] ^= _random.integers(1, end, (len(changed), each.itemsize), np.uint8)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        assert (found[name].dtype, found[name].shape) == (each.dtype, each.shape), name
        assert np.array_equal(bytes_of(found[name]), bytes_of(each)), name


def sent(agent):
    return sum(agent.stats(rank).sent.wire_bytes for rank in range(agent.world_size))


def received(agent, ranks=None):
    return sum(agent.stats(rank).received.wire_bytes for rank in ranks or range(agent.world_size))


@contextlib.contextmanager
def synced(size=2, **options):
    with group(size, transports=["tcp"], heartbeat_timeout=None) as agents:
        yield agents, [training.ModelSync(agent, **options) for agent in agents]
