"""Clients: `tc.connect`, and `tensorcall call`."""

import asyncio
import json
import threading

import pytest
import torch
from commands import TOKEN, address_of, command
from support import WAIT_LIMIT, eventually, group, joined, meeting, output_of, program, together

import tensorcall as tc


class Tally:
    def __init__(self):
        self.count = 0

    def add(self, rows):
        self.count += 1
        return rows + self.count


@pytest.fixture
def job():
    options = {**meeting(), "token": TOKEN}
    with group(**options) as agents:
        agents[1].serve_class(Tally)
        agents[1].serve(lambda *args: args, name="all")
        agents[1].serve(lambda count: (yield from range(count)), name="count")
        yield agents, address_of(options)


def test_a_client_has_calls_actors_and_streams(job, monkeypatch):
    agents, address = job
    for name in (
        "RANK",
        "WORLD_SIZE",
        "MASTER_PORT",
        "TENSORCALL_JOB_ID",
        "SLURM_PROCID",
        "TENSORCALL_ELASTIC",
    ):
        monkeypatch.setenv(name, "of another job")
    with tc.connect(f" tcp://{address}\n", token=TOKEN) as client:
        assert client.members() == agents[0].members()
        tally = client.call(0, "echo", client.create("worker1", Tally))
        assert tally.add(torch.zeros(2)).tolist() == [1, 1] and list(client.stream(1, "count", 3)) == [
            0,
            1,
            2,
        ]
        assert [each.result() for each in client.call_all([0, 1], "echo", 7)] == [7, 7]
    with pytest.raises(tc.UsageError, match="has left"):
        client.call(0, "echo", 0)
    eventually(lambda: agents[1].stats().kept_values == 0)


def test_a_clients_coroutine_holds_up_no_shutdown(job):
    agents, address = job
    started = threading.Event()

    @agents[1].serve
    async def waits():
        started.set()
        await asyncio.Event().wait()

    async def main():
        async with tc.connect(address, token=TOKEN) as client:
            waiting = client.call_async(1, "waits")
            assert started.wait(WAIT_LIMIT)
            together(*(lambda agent=agent: agent.shutdown(WAIT_LIMIT) for agent in agents))
            await waiting

    with pytest.raises(tc.PeerLostError):
        asyncio.run(main())


def test_a_client_that_is_never_closed_delivers_its_sends(job):
    agents, address = job
    notes = []
    agents[0].serve(notes.append, name="note")
    with program(
        f"import tensorcall as tc; tc.connect({address!r}, token={TOKEN!r}).send(0, 'note', 5)"
    ) as process:
        assert output_of(process) == ""
    eventually(lambda: notes == [5])


def test_a_client_finds_a_group_by_its_file_and_its_name(tmp_path):
    options = {"rendezvous_file": tmp_path / "meet", "token": TOKEN, "elastic": True, "rank": 0}
    with joined(options, group="one", name="first"), joined(options, group="two", name="second"):
        for name, member in ("one", "first"), ("two", "second"):
            with tc.connect(tmp_path / "meet", token=TOKEN, group=name) as client:
                assert [each.name for each in client.members()] == [member]


def test_what_keeps_a_client_out_is_named(job):
    _, address = job
    with pytest.raises(tc.JoinError, match="different token"):
        tc.connect(address, token="not the token of this group")
    with pytest.raises(tc.JoinError, match="no group answers"):
        tc.connect(address_of(meeting()), token=TOKEN, timeout=0.01)
    twin = {**meeting(), "master_port": int(address.split(":")[1]), "token": TOKEN}
    with joined(twin, rank=0, world_size=1, name="twin"):
        # Once one group has answered, the other gets only a moment, which a busy machine may exceed.
        with pytest.raises(tc.JoinError, match=f"several answer.*{twin['job_id']}"):
            eventually(lambda: tc.connect(address, token=TOKEN).close())
        with tc.connect(address, token=TOKEN, job_id=twin["job_id"]) as client:
            assert client.name_of(0) == "twin"


def test_a_member_that_only_dials_out_cannot_be_called():
    options = {**meeting(), "elastic": True}
    with (
        joined(options, rank=0),
        joined(options, name="hidden", dial_only=True),
        tc.connect(address_of(options), token="test") as client,
        pytest.raises(tc.PeerLostError, match="a client takes no connections"),
    ):
        client.call("hidden", "echo", 0)


def test_the_command_takes_and_prints_json(job):
    agents, address = job
    values = [-5, 2**63, 1.5, "a \x1b[31m é", [1, [2, None]], {"key": True}, []]
    assert json.loads(command("call", address, "worker1", "all", *map(json.dumps, values)).stdout) == values
    assert command("call", "--stream", address, 1, "count", 3).stdout == "0\n1\n2\n"
    result = {
        "half": torch.tensor([[0.5, -2]]).half().t(),
        "nan": torch.tensor(torch.nan).bfloat16(),
        3: b"ab",
    }
    agents[0].serve(lambda: result, name="tensors")
    assert json.loads(command("call", address, 0, "tensors").stdout) == {
        "half": [[0.5], [-2]],
        "nan": "nan",
        "3": [97, 98],
    }


def test_the_command_names_what_went_wrong(job):
    agents, address = job
    agents[0].serve(lambda: 1 / 0, name="fails")
    agents[0].serve(Tally, name="pickled")
    for arguments, cause in {
        (0, "echo", "text"): "argument 1 is not JSON",
        (0, "echo", "[" * 50_000): "nested too deeply",
        (0, "fails"): "ZeroDivisionError",
        (0, "pickled"): "JSON cannot hold a test_connect.Tally",
        ("nobody", "echo"): "no member of the group is named",
    }.items():
        assert cause in command("call", address, *arguments, status=1).stderr
    assert (
        "different token" in command("call", address, 0, "echo", 1, status=1, TENSORCALL_TOKEN="wrong").stderr
    )
