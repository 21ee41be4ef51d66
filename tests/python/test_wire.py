"""What passes between two machines, and what is refused there."""

import json
import uuid
from contextlib import contextmanager

import pytest
from commands import TENSORCALL
from launchers.meet import TEXT
from machines import DROP_IN, PYTHON, SCRIPTS, await_files, await_that, fail, meet, ranks_in, succeed, whole

pytest_plugins = ["machines"]

NAME = "a-telling-name"
FOUNDER = f"""
import threading, tensorcall as tc
with tc.ProcessGroupAgent(elastic=True, rank=0, name={NAME!r}):
    print("joined", flush=True)
    threading.Event().wait()
"""


@pytest.fixture
def recording(start, nodes, tmp_path):
    """Yields a set, which afterwards has those of TEXT and NAME that could be read on node 0's interface."""

    @contextmanager
    def recording(interface="eth0"):
        file, seen, end = tmp_path / uuid.uuid4().hex, set(), uuid.uuid4().hex
        recorder = start(PYTHON, SCRIPTS / "record_link.py", interface, file)
        await_files(file)
        yield seen
        # Once this is in the file, so is all that came before.
        target = "10.0.0.2" if interface == "eth0" else "127.0.0.1"
        nodes[0].run("bash", "-c", f"echo {end} >/dev/udp/{target}/9")
        await_that(lambda: end.encode() in file.read_bytes())
        recorder.close()
        packets = file.read_bytes()
        assert len(packets) > 1000
        seen.update(text for text in (TEXT, NAME) if text.encode() in packets)

    return recording


@pytest.fixture
def rank(start, nodes):
    """Starts one of two, by default on the node with its number."""

    def rank(number, on=None, **variables):
        place = {"RANK": number, "WORLD_SIZE": 2, "MASTER_ADDR": "node0", **variables}
        return start(*meet(2, name=f"{NAME}-{number}"), on=on or nodes[number], **place)

    return rank


@pytest.mark.parametrize(
    ("variables", "readable"),
    [
        ({}, set()),
        ({"TENSORCALL_TLS": 1}, set()),
        ({"TENSORCALL_RENDEZVOUS_FILE": "meeting"}, set()),
        ({"TENSORCALL_TLS": 0}, {TEXT, NAME}),
        # Joining stays on TCP, and so under TLS.
        ({"TENSORCALL_TRANSPORTS": "tensorpipe,tcp"}, {TEXT}),
    ],
    ids=str,
)
def test_nothing_can_be_read_between_machines_unless_the_user_says_so(
    recording, rank, monkeypatch, tmp_path, variables, readable
):
    monkeypatch.chdir(tmp_path)
    with recording() as seen:
        ranks = [rank(0, **variables), rank(1, **variables)]
        assert ranks_in(*ranks) == whole(2)
    if "does not have" in ranks[0].said():
        pytest.skip("this build has no TensorPipe")
    assert seen == readable


def test_the_drop_in_is_encrypted_too(recording, start, nodes):
    with recording() as seen:
        succeed(*[start(*DROP_IN, rank, 2, "tcp://node0:29500", on=nodes[rank]) for rank in range(2)])
    assert not seen


@pytest.mark.parametrize(("tls", "readable"), [("", {TEXT, NAME}), (1, set())])
def test_one_machine_pays_for_no_cipher_unless_asked(recording, rank, nodes, tls, readable):
    variables = {"MASTER_ADDR": "10.0.0.1", "TENSORCALL_TRANSPORTS": "tcp", "TENSORCALL_TLS": tls}
    with recording("lo") as seen:
        assert ranks_in(rank(0, **variables), rank(1, on=nodes[0], **variables)) == whole(2)
    assert seen == readable


@pytest.mark.parametrize("proxied", [0, 1])
def test_a_proxy_that_hides_the_network_from_one_end_causes_no_downgrade(
    recording, rank, start, nodes, proxied
):
    port = {"TENSORCALL_RENDEZVOUS_PORT": 29600}
    if proxied == 0:
        start(PYTHON, SCRIPTS / "forward_port.py", "10.0.0.1", "127.0.0.1", 29600)
    else:
        start(PYTHON, SCRIPTS / "forward_port.py", "127.0.0.1", "10.0.0.1", 29600, on=nodes[1])
    # With no MASTER_ADDR an agent stays on loopback. It can still dial the other, which then calls it back.
    variables = [port | {"MASTER_ADDR": ""}, port | {"TENSORCALL_NETWORK_INTERFACE": "eth0"}]
    if proxied == 1:
        variables = [port | {"TENSORCALL_NETWORK_INTERFACE": "eth0"}, port | {"MASTER_ADDR": ""}]
    with recording() as seen:
        assert ranks_in(rank(0, **variables[0]), rank(1, **variables[1])) == whole(2)
    assert not seen


@pytest.mark.parametrize("first", ["", 0])
def test_a_rank_that_disagrees_is_refused_and_the_group_waits_on(recording, rank, first):
    founder = rank(0, TENSORCALL_TLS=first)
    with recording() as seen:
        fail(rank(1, TENSORCALL_TLS=0 if first == "" else ""), "TENSORCALL_TLS")
    assert not seen
    assert ranks_in(founder, rank(1, TENSORCALL_TLS=first)) == whole(2)
    assert "TENSORCALL_TLS" in founder.said()


def test_a_rank_that_disagrees_is_refused_on_rank_0s_own_machine_too(rank, nodes):
    for each in [rank(0), rank(1, on=nodes[0], TENSORCALL_TLS=0)]:
        fail(each, "set TENSORCALL_TLS=0 on all or none")


@pytest.mark.parametrize("tls", ["", 0])
def test_a_short_token_is_refused_at_once_where_a_host_is_named(rank, tls):
    for each in [rank(number, TENSORCALL_TOKEN="x" * 15, TENSORCALL_TLS=tls) for number in range(2)]:
        fail(each, "fewer than 16 bytes")
    assert ranks_in(*[rank(n, TENSORCALL_TOKEN="x" * 16, TENSORCALL_TLS=tls) for n in range(2)]) == whole(2)


def test_a_short_token_with_a_file_is_good_on_one_machine_only(rank, nodes, tmp_path):
    variables = {"TENSORCALL_TOKEN": "short", "TENSORCALL_RENDEZVOUS_FILE": tmp_path / "meeting"}
    founder = rank(0, **variables)
    fail(rank(1, **variables), "fewer than 16 bytes")
    assert ranks_in(founder, rank(1, on=nodes[0], **variables)) == whole(2)


def test_top_and_the_doctor_use_tls_from_another_machine(recording, start, nodes):
    founder = start(PYTHON, "-c", FOUNDER, MASTER_ADDR="node0")
    await_that(lambda: "joined" in founder.said())
    top = [TENSORCALL, "top", "node0", "--once", "--json"]
    with recording() as seen:
        watchers = [start(*each, on=nodes[1]) for each in (top, [TENSORCALL, "doctor", "node0", "--json"])]
        for watcher in watchers:
            (member,) = json.loads(watcher.finish()[1])["members"]
            assert (member["name"], member["state"]) == (NAME, "answers")
        fail(start(*top, on=nodes[1], TENSORCALL_TLS=0), "TENSORCALL_TLS")
        fail(start(*top, on=nodes[1], TENSORCALL_TOKEN="short"), "fewer than 16 bytes")
    assert not seen


def test_a_gateway_beyond_loopback_needs_a_certificate_or_the_users_word(start, nodes, tmp_path):
    def gateway(secret="s" * 16, tls="", **keywords):
        source = f"""import tensorcall as tc
tc.Gateway(tc.ProcessGroupAgent(), ["f"], host="0.0.0.0", secret={secret!r}, port=0, **{keywords}).close()"""
        return start(PYTHON, "-c", source, RANK=0, WORLD_SIZE=1, TENSORCALL_TLS=tls)

    pem = str(tmp_path / "both.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=node0"
    nodes[0].run(*command.split(), "-keyout", pem, "-out", pem)
    fail(gateway(), "set allow_plaintext")
    fail(gateway("s" * 15, tls_certificate=pem), "fewer than 16 bytes")
    assert gateway(tls_certificate=pem).finish() == gateway(allow_plaintext=True).finish() == (0, "")
    status, output = gateway(tls=0).finish()
    assert status == 0 and "no tls_certificate" in output
