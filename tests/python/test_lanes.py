"""Large messages between two machines, over several TCP connections."""

import pytest
from machines import PYTHON, SCRIPTS, succeed

pytest_plugins = ["machines"]


@pytest.fixture
def play(start, nodes):
    def play(scenario, hosts=nodes, **variables):
        place = {"WORLD_SIZE": 2, "MASTER_ADDR": "node0", **variables}
        script = SCRIPTS / "lanes.py"
        succeed(*[start(PYTHON, script, scenario, on=hosts[rank], RANK=rank, **place) for rank in range(2)])

    return play


@pytest.mark.parametrize("tls", ["", 0])
def test_every_style_of_call_arrives_whole(play, tls):
    play("styles", TENSORCALL_TLS=tls)


def test_lanes_use_each_interface_that_is_named(play, nodes):
    before = nodes[1].bytes_received("fast0")
    play("interfaces", TENSORCALL_NETWORK_INTERFACE="eth0, fast0")
    assert nodes[1].bytes_received("fast0") - before > 1 << 20


def test_on_one_machine_only_the_largest_messages_open_lanes(play, nodes):
    play("one_machine", hosts=[nodes[0]] * 2, TENSORCALL_TRANSPORTS="tcp")


@pytest.mark.parametrize("fate", ["reset", "silenced"])
def test_a_lane_that_fails_ends_its_calls_and_the_next_one_works(play, nodes, fate):
    with nodes[0].firewall("chain out { type filter hook output priority 0; }"):
        play(fate, TENSORCALL_HEARTBEAT_TIMEOUT=2)
