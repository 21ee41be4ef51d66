"""A rank of test_relay.py. Its arguments are the root and the dial-only ranks."""

import json
import os
import sys
from unittest import TestCase

import numpy as np

import tensorcall as tc

SIZE = 4 << 20


def state(seed):
    random = np.random.default_rng(seed)
    return {
        "large": random.integers(0, 256, SIZE, dtype=np.uint8),
        "small": random.random((3, 5)),
        "step": seed,
    }


def targets():
    """One has gaps, and None leaves a part as it comes."""
    return {"large": np.zeros(2 * SIZE, np.uint8)[::2], "small": np.zeros((3, 5)), "step": None}


def is_state(value, seed):
    return all(np.array_equal(value[name], part) for name, part in state(seed).items())


def broadcast_into_targets(agent, root, seed):
    into = targets()
    result = agent.with_options(into=into).broadcast(state(seed) if agent.rank == root else None, root)
    assert result["large"] is into["large"] and is_state(result, seed)


def broadcast_past_a_relay_whose_targets_do_not_fit(agent, root, seed):
    if agent.rank != root + 1:
        return broadcast_into_targets(agent, root, seed)
    into = targets() | {"small": np.zeros(2)}
    with TestCase().assertRaisesRegex(tc.SerializationError, "small"):
        agent.with_options(into=into).broadcast(None, root)
    assert not into["large"].any()
    return None


def call_all(agent, root, seed):
    if agent.rank != root:
        return
    others = [rank for rank in range(agent.world_size) if rank != root]
    with TestCase().assertRaisesRegex(tc.UsageError, "into"):
        agent.with_options(into=targets()).call_all(others, "is_state", state(seed), seed)
    assert all(future.result() for future in agent.call_all(others, "is_state", state(seed), seed))


def main():
    root, dial_only, rank = int(sys.argv[1]), json.loads(sys.argv[2]), int(os.environ["RANK"])
    agent = tc.ProcessGroupAgent(dial_only=rank in dial_only)
    agent.serve(is_state)
    with agent:
        for seed, step in enumerate(
            [call_all, broadcast_into_targets, broadcast_past_a_relay_whose_targets_do_not_fit]
        ):
            step(agent, root, seed)
            agent.barrier()


main()
