"""Versions that are read from the publisher's own tensors. test_cuda_weight_sync.py has those on a GPU."""

import contextlib
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import WAIT_LIMIT, eventually, group, joined, meeting
from weights import OnDevice, assert_same, make_weights, scramble, step, synced, zeros_like

import tensorcall as tc
from tensorcall.training import ModelSync, Slice, _accelerator


@contextlib.contextmanager
def on_one_machine(size=2, **options):
    with group(size) as agents:
        yield agents, [ModelSync(agent, **options) for agent in agents]


def on_device(model):
    return {name: each.as_subclass(OnDevice) for name, each in model.items()}


def has_used_a_copy(agent):
    return "tensorcall:internal/model/model/list" in agent.stats().functions


def after_first_window(monkeypatch, action):
    unpack = _accelerator.Accelerator.unpack

    def once(*arguments):
        monkeypatch.undo()
        unpack(*arguments)
        action()

    monkeypatch.setattr(_accelerator.Accelerator, "unpack", once)


@pytest.mark.parametrize(("here", "there"), [(dict, dict), (dict, on_device), (on_device, on_device)])
def test_a_pull_on_the_same_machine_reads_the_publishers_tensors(here, there):
    odd = {"large": torch.empty(3, 300_001), "scalar": torch.empty(()), "none": torch.empty(0, 2)}
    model = make_weights(2) | scramble(odd | {"flags": torch.empty(7, dtype=torch.bool)})
    with torch.inference_mode():
        model["uncounted"] = torch.ones(3)
    copy = zeros_like(model)
    for each in model, copy:
        each |= {"tied": each["layer0"], "layer1": each["layer1"].t()}
    with on_one_machine() as (agents, (server, client)):
        for number in 1, 2:
            step(model)
            with server.publish_live(here(model), keep=False) as version:
                client.pull(into=there(copy), newer=True)
            assert version == client.version == number
            assert_same(copy, model)
        assert not has_used_a_copy(agents[1])

        step(model)
        server.publish(model)
        client.pull(into=copy, newer=True)
        assert_same(copy, model)


def test_windows_fit_the_agents_limit_on_messages():
    model, copy = make_weights(1), make_weights(1)
    with group(limits=tc.Limits(max_message_bytes=1 << 19)) as agents:
        server, client = map(ModelSync, agents)
        with server.publish_live(model, keep=False):
            client.pull(into=copy)
    assert_same(copy, model)


def test_a_slice_is_read_from_the_live_shards_that_hold_it():
    whole = make_weights(1)["layer0"]
    columns = {"w": torch.zeros(512, 100, dtype=whole.dtype)}
    with on_one_machine(3, server=[0, 1]) as (agents, syncs), contextlib.ExitStack() as blocks:
        for rank, rows in enumerate(whole.chunk(2)):
            shard = {"w": Slice(rows, (256 * rank, 0), whole.shape)}
            blocks.enter_context(syncs[rank].publish_live(shard, version=7))
        syncs[2].pull(into={"w": Slice(columns["w"], (0, 300), whole.shape)})
        assert_same(columns, {"w": whole[:, 300:400]})
        assert not has_used_a_copy(agents[2])


@pytest.mark.parametrize("how", ["tcp", "prefetch", "stream", "copy"])
def test_any_other_pull_has_the_publisher_copy_the_version(how):
    model, copy = make_weights(1), make_weights(1)
    with (synced if how == "tcp" else on_one_machine)() as (agents, (server, client)):
        server.publish(copy)
        with server.publish_live(model, keep=False):
            if how == "tcp":
                client.pull(into=copy)
            elif how == "prefetch":
                client.prefetch(copy).apply()
            else:
                copy = client.pull() if how == "copy" else dict(client.stream())
        assert has_used_a_copy(agents[1])
        assert_same(copy, model)


@pytest.mark.parametrize("keep", [True, False])
def test_a_late_pull_gets_the_version_if_it_was_kept_and_never_an_earlier_one(keep):
    model = {"w": torch.ones(3)}
    with on_one_machine() as (_, (server, client)):
        server.publish({"w": torch.zeros(3)})
        with server.publish_live(model, keep=keep):
            pass
        tensor = weakref.ref(model.pop("w").fill_(2).untyped_storage())
        if keep:
            assert client.pull()["w"].tolist() == [1, 1, 1]
        else:
            with pytest.raises(tc.TimeoutError):
                client.pull(timeout=0.05)
        assert server.publish({}) == 3
        eventually(lambda: tensor() is None)


def test_a_slow_receiver_holds_up_nothing_and_finishes_its_version_from_a_copy(monkeypatch):
    model = make_weights()
    wanted, copy = {name: each.clone() for name, each in model.items()}, zeros_like(model)
    with on_one_machine() as (_, (server, client)), contextlib.ExitStack() as block:
        block.enter_context(server.publish_live(model, keep=False))
        after_first_window(monkeypatch, lambda: (block.close(), scramble(model)))
        client.pull(into=on_device(copy))
        assert client.version == 1
        assert_same(copy, wanted)


def test_a_pull_whose_publisher_goes_halfway_says_so(monkeypatch):
    model = make_weights()
    with on_one_machine() as (agents, (server, client)), server.publish_live(model, keep=False):
        after_first_window(monkeypatch, agents[0].close)
        with pytest.raises(tc.PeerLostError, match="needs another pull"):
            client.pull(into=on_device(zeros_like(model)))
        assert client.version == 0


def test_no_copy_is_made_for_a_receiver_that_has_gone_halfway(monkeypatch):
    model, options, has_left = make_weights(), {**meeting(), "elastic": True}, threading.Event()
    with joined(options, rank=0) as publisher, joined(options, rank=1) as agent:
        server = ModelSync(publisher)
        publisher.watch_members(lambda change: change.kind == "left" and has_left.set())
        with server.publish_live(model, keep=False):
            after_first_window(monkeypatch, agent.close)
            with pytest.raises(tc.Error, match="needs another pull"):
                ModelSync(agent).pull(into=on_device(zeros_like(model)))
            assert has_left.wait(WAIT_LIMIT)
        with pytest.raises(tc.TimeoutError):
            server.pull(timeout=0.05)


def test_a_write_to_a_live_model_fails_both_sides(monkeypatch):
    model = make_weights()
    with on_one_machine() as (_, (server, client)), contextlib.ExitStack() as block:
        block.enter_context(server.publish_live(model))
        after_first_window(monkeypatch, model["layer7"].zero_)
        with pytest.raises(tc.UsageError, match=r"while version 1 was live.*needs another pull"):
            client.pull(into=on_device(zeros_like(model)))
        with pytest.raises(tc.UsageError, match="while version 1 was live"):
            block.close()
        server.publish(model)
        assert_same(client.pull(), model)


def test_the_optimizer_of_a_live_model_cannot_step_and_another_can():
    policy, critic, copy = (torch.nn.Linear(2, 2) for _ in range(3))
    # A fused step moves no version counter.
    own, other = (torch.optim.SGD(each.parameters(), 1, fused=True) for each in (policy, critic))
    critic(policy(torch.ones(2))).sum().backward()
    wanted = {name: each.clone() for name, each in policy.state_dict().items()}
    with on_one_machine() as (_, (server, client)):
        with server.publish_live(policy):
            other.step()
            with pytest.raises(tc.UsageError, match="step after publish_live"):
                own.step()
            assert_same(client.pull(into=copy), wanted)
        own.step()
        assert_same(client.pull(), wanted)


def test_ctrl_c_as_a_version_goes_live_ends_that_version():
    model, is_publishing, main = {"w": torch.ones(3)}, threading.Event(), threading.get_ident()

    def press_ctrl_c():
        """Publishing this keeps `publish_live` waiting in C++, so Python sees the signal only later."""
        is_publishing.set()
        eventually(lambda: sys._current_frames()[main].f_code.co_name == "publish_live")
        signal.raise_signal(signal.SIGINT)
        yield from model.items()

    with (
        on_one_machine() as (_, (server, client)),
        ThreadPoolExecutor() as pool,
        contextlib.ExitStack() as undo,
    ):
        undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        earlier = pool.submit(server.publish, press_ctrl_c())
        assert is_publishing.wait(WAIT_LIMIT)
        with pytest.raises(KeyboardInterrupt), server.publish_live(model):
            eventually(lambda: False)
        earlier.result()
        step(model, 1)
        server.publish(model)
        assert_same(client.pull(), model)


def test_what_cannot_be_done_with_a_live_version_is_refused():
    model = {"w": torch.ones(3)}
    with on_one_machine() as (_, (server, client)):
        with pytest.raises(tc.UsageError, match="all tensors at once"), server.publish_live(model.items()):
            pass
        with server.publish_live(model):
            with pytest.raises(tc.UsageError, match="is still live"), server.publish_live(model):
                pass
            with pytest.raises(tc.UsageError, match="is still live"):
                server.publish(model)
            with pytest.raises(tc.SerializationError, match="does not fit"):
                client.pull(into={"w": torch.ones(4)})
            copy = client.pull(into=zeros_like(model))
            with pytest.raises(tc.UsageError, match="read live"):
                client.push(copy)
