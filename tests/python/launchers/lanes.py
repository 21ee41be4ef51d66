"""Takes the name of a scenario, which rank 0 plays against rank 1."""

import subprocess
import sys
import time

import numpy as np

import tensorcall as tc

LARGE = np.random.default_rng(0).integers(0, 255, 12 << 20, dtype=np.uint8)


def echo(caller, value=LARGE):
    assert np.array_equal(caller.call(1, "echo", value), value)


def open_lanes(agent, count=8, value=LARGE):
    deadline = time.monotonic() + 60
    while len(agent.stats(1).lanes) < count:
        assert time.monotonic() < deadline
        echo(agent, value)
    echo(agent, value)


def styles(agent):
    echo(agent)
    open_lanes(agent)
    scratch = LARGE.copy()
    futures = []
    for number in range(4):
        scratch[:] = number
        futures.append(agent.call_async(1, "echo", {"whole": scratch, "parts": np.split(scratch.copy(), 96)}))
        agent.call_async(1, "echo", scratch).cancel()
    for number, result in enumerate(future.result() for future in futures):
        assert (result["whole"] == number).all() and all((part == number).all() for part in result["parts"])
    assert [np.array_equal(item, LARGE) for item in agent.stream(1, "repeat", 3)] == [True] * 3
    in_place = agent.with_options(into=tc.borrow(scratch))
    scratch[:] = 0
    future = in_place.call_async(1, "echo", LARGE)
    while not scratch[::65536].any() and not future.wait(0.001):
        pass
    if not future.cancel():
        future.result()
    scratch[:] = 0
    echo(agent)
    assert not scratch.any()
    in_place.call(1, "echo", LARGE)
    assert np.array_equal(scratch, LARGE)
    assert agent.stats(1).sent.wire_bytes > 6 * LARGE.nbytes
    assert agent.call(1, "lanes") == ["tcp 10.0.0.1"] * 8


def interfaces(agent):
    open_lanes(agent, 16)
    assert sorted(agent.stats(1).lanes) == ["tcp 10.0.0.2"] * 8 + ["tcp 10.0.1.2"] * 8


def one_machine(agent):
    for _ in range(3):
        echo(agent)
    assert not agent.stats(1).lanes
    open_lanes(agent, value=np.tile(LARGE, 3))


def own_ports():
    sockets = subprocess.check_output(["ss", "-Htn", "state", "established"], text=True)
    return {line.split()[2].rpartition(":")[2] for line in sockets.splitlines()}


def harm_a_lane(agent, verdict):
    agent.call(1, "echo", 0)
    before = own_ports()
    open_lanes(agent)
    port = min(own_ports() - before)
    subprocess.run(["nft", f"add rule ip test out tcp sport {port} {verdict}"], check=True)
    try:
        for _ in range(1000):
            echo(agent.with_options(timeout=60))
    except tc.PeerLostError:
        return echo(agent)
    raise AssertionError("the lane was never used")


def reset(agent):
    harm_a_lane(agent, "reject with tcp reset")


def silenced(agent):
    harm_a_lane(agent, "drop")


if __name__ == "__main__":
    agent = tc.ProcessGroupAgent()
    agent.serve(lambda value: value, name="echo")
    agent.serve(lambda count: (LARGE for _ in range(count)), name="repeat")
    agent.serve(lambda: agent.stats(0).lanes, name="lanes")
    with agent:
        if agent.rank == 0:
            globals()[sys.argv[1]](agent)
