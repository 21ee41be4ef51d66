"""What a model costs on the socket, and rounds."""

import contextlib
import os
import socket
import struct
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import group, joined, meeting, together
from torch import nn

import tensorcall as tc
from tensorcall import training

# An allowance for the calls of a pull or push. They take about 1,000 bytes, which varies with the order of
# the answers, and with whether the last pull's one-way `close` has arrived.
TALK = 4000


def socket_bytes():
    """What the kernel has delivered to this process over TCP, which is what both of its agents have sent."""
    total = 0
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            copy = os.dup(int(entry.name))
            stack.callback(os.close, copy)
            connection = socket.socket(fileno=copy)
            stack.callback(connection.detach)
            # tcpi_bytes_received
            total += struct.unpack_from(
                "Q", connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136), 128
            )[0]
    return total


def cost(action):
    before = socket_bytes()
    action()
    return socket_bytes() - before


@contextlib.contextmanager
def syncs(size=2, **options):
    with group(size, transports=["tcp"], heartbeat_timeout=None) as agents:
        for agent in agents[1:]:
            agent.call(0, "echo", 0)
        yield [training.ModelSync(agent, **options) for agent in agents]


def make_model():
    torch.manual_seed(0)
    blocks = (layer for _ in range(30) for layer in (nn.Linear(256, 256), nn.BatchNorm1d(256)))
    return nn.Sequential(*blocks, nn.Linear(256, 100))


def raw_bytes(module):
    return sum(each.nbytes for each in module.state_dict().values())


def nudge(module):
    for each in module.state_dict().values():
        each += 1e-4 * torch.randn_like(each) if each.is_floating_point() else 1


def assert_same(state, module):
    torch.testing.assert_close(state, module.state_dict(), rtol=0, atol=0)


def test_a_model_costs_its_raw_bytes_and_a_head_costs_its_own():
    model, copy = make_model(), make_model()
    with syncs() as (server, client):
        for changed in model, model, model[-1]:
            nudge(changed)
            server.publish(model)
            raw = raw_bytes(changed)
            # A link that seems slow gets compressed deltas.
            assert raw / 4 <= cost(partial(client.pull, into=copy)) <= 1.01 * raw + TALK
            assert_same(copy.state_dict(), model)
            nudge(copy if changed is model else copy[-1])
            assert raw <= cost(partial(client.push, copy, 3)) <= 1.01 * raw + TALK
            model.load_state_dict(server.collect([1]).model)
            assert_same(copy.state_dict(), model)
            server.publish(model)
            client.pull(into=copy)

        model[-1] = nn.Linear(256, 50)
        server.publish(model)
        assert cost(client.pull) <= raw_bytes(model[-1]) + TALK
        assert_same(client.pull(), model)
        assert client.pull()._metadata == model.state_dict()._metadata


def test_frozen_tensors_stay_free_after_an_average_of_uneven_weights():
    model = make_model()
    with syncs(4) as (server, *clients):
        server.publish(model)
        for weight, client in zip((0.1, 7, 0.3), clients, strict=True):
            state = client.pull()
            state["60.bias"] += weight
            client.push(state, weight)
        server.publish(server.collect([1, 2, 3]).model)
        assert cost(clients[0].pull) < TALK


def test_a_delta_is_exact_and_smaller_and_never_larger():
    random = np.random.default_rng(0)
    kinds = [np.float16, np.float32, np.float64, np.complex64, np.int64, np.int8, np.bool_]
    noise = [random.integers(256, size=40_000, dtype=np.uint8) for _ in range(2)]
    model = [(10 * random.normal(size=(100, 101))).astype(kind) for kind in kinds]
    with syncs(compress=True) as (server, client):
        server.publish(model)
        plain = cost(client.pull)
        model = [(each * 1.0001).astype(each.dtype, order="F") for each in model]
        model[1][0, :3] = np.nan, -np.inf, -0.0
        server.publish(model)
        assert cost(client.pull) < 0.7 * plain
        assert [each.tobytes() for each in client.pull()] == [each.tobytes() for each in model]
        server.publish(noise[:1])
        client.pull()
        server.publish(noise[1:])
        assert cost(client.pull) <= noise[1].nbytes + TALK


def test_a_peer_that_has_missed_any_versions_catches_up():
    random = np.random.default_rng(1)
    model = {}
    with syncs(4, compress=True) as (server, *clients):
        for version in range(1, 200):
            name = f"layer{random.integers(6)}"
            match random.integers(6):
                case 0:
                    model[name] = random.normal(size=random.integers(500))
                case 1:
                    model.pop(name, None)
                case 2 if model:
                    model[name] = next(iter(model.values()))
                case _ if name in model:
                    model[name] = model[name] + 2.0**-30
            assert server.publish(model) == version
            for number, client in enumerate(clients):
                if random.integers(1 + 3 * number) == 0:
                    np.testing.assert_equal(client.pull(), model)


def test_either_side_may_be_restarted():
    options = {**meeting(), "elastic": True}
    with joined(options, rank=0) as agent:
        ours = training.ModelSync(agent, "ours", compress=True)
        theirs = training.ModelSync(agent, "theirs", server=1)
        for life in range(2):
            with joined(options, rank=1) as other:
                ours.publish([np.full(1000, life)])
                assert training.ModelSync(other, "ours").pull()[0][999] == life
                training.ModelSync(other, "theirs", server=1).publish([np.full(3, life)])
                agent.with_options(retry=tc.Retry(attempts=20, idempotent=True)).call(
                    1, other.serve(os.getpid).__name__
                )
                assert theirs.pull(newer=True)[0].tolist() == [life] * 3


def test_tied_tensors_travel_once_and_stay_tied():
    weight = torch.randn(100, 100, dtype=torch.bfloat16)
    with syncs() as (server, client):
        server.publish({"in": weight, "out": weight})
        assert cost(client.pull) < weight.nbytes + TALK
        state = client.pull()
        state["in"] += 1
        client.push(dict(reversed(state.items())))
        mean = server.collect([1]).model
        assert mean["in"] is mean["out"]
        assert torch.equal(mean["out"], weight + 1)


@pytest.mark.parametrize(("lossy", "share", "error"), [("bfloat16", 0.5, 0.02), ("int8", 0.26, 0.02)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rounded_updates_are_small_and_close(lossy, share, error, dtype):
    base = {"weight": torch.randn(301, 301).to(dtype), "bias": torch.randn(301), "mask": torch.zeros(9, 9)}
    trained = {name: each + torch.randn_like(each) for name, each in base.items()}
    trained["mask"][0, 0] = -torch.inf
    with syncs(lossy=lossy) as (server, client):
        server.publish(base)
        client.pull()
        assert cost(partial(client.push, trained)) < share * 4 * 301 * 301 + TALK
        mean = server.collect([1]).model
    torch.testing.assert_close(mean["weight"], trained["weight"], rtol=0.002, atol=error)
    assert torch.equal(mean["bias"], trained["bias"])
    assert torch.equal(mean["mask"], trained["mask"])


def test_top_k_sends_what_it_has_left_out_later_but_not_what_came_too_late():
    step = np.random.default_rng(0).uniform(1, 2, (100, 100)).astype(np.float32)
    model = [np.zeros_like(step)]
    with syncs(lossy="top_k", top_k=0.1) as (server, client):
        for _ in range(100):
            server.publish(model)
            (start,) = client.pull()
            assert cost(partial(client.push, [start + step])) < step.nbytes / 12
            model = server.collect([1]).model
            assert not client.push([start + 1000 * step])
    # Each element is sent about every tenth round.
    assert (100 * step - model[0]).min() > -1
    assert (100 * step - model[0]).max() < 20


def test_a_round_goes_on_without_a_straggler_whose_update_then_does_not_count():
    with syncs(4) as (server, quick, idle, slow):
        server.publish([np.zeros(2), np.array(5)])
        for client in quick, idle, slow:
            client.pull()
        with pytest.raises(tc.TimeoutError, match="0 of the 1 updates"):
            server.collect([1, 2, 3], timeout=0.01)
        assert quick.push([np.array([4.0, 0]), np.int64(3)], 1)
        assert idle.push(idle.pull(), 3)
        result = server.collect({1: [10], 2: [11], 3: [12, 13]}, timeout=0.01)
        assert (result.updates, result.weight, result.missing) == (2, 4, [3, 3])
        np.testing.assert_equal(result.model, [[1, 0], 5])

        late = [np.ones(2), np.array(9)]
        assert not slow.push(late)
        with pytest.raises(tc.UsageError, match="no open round"):
            server.collect([3])
        server.publish(result.model)
        # Another handler of the straggler has begun the next round.
        together(slow.pull)
        assert not slow.push(late)
        assert server.collect(["worker3"], timeout=0, minimum=0).updates == 0


def test_misuse_is_named():
    with syncs() as (server, client):
        with pytest.raises(tc.UsageError, match="pull first"):
            client.push([np.zeros(2)])
        with pytest.raises(tc.UsageError, match="only rank 0"):
            client.publish([np.zeros(2)])
        with pytest.raises(tc.UsageError, match="'step' must be a dense tensor"):
            server.publish({"step": 1})
        server.publish({"w": np.zeros(2)})
        client.pull()
        with pytest.raises(tc.UsageError, match=r"'w', float64 of shape \(3\), where the model 'model' has"):
            client.push({"w": np.zeros(3)})
        with pytest.raises(tc.UsageError, match="weight must be finite"):
            client.push({"w": np.zeros(2)}, -1)


@pytest.mark.parametrize("form", [dict, lambda model: list(model.values())])
def test_a_backbone_stays_free_when_it_moves_within_the_model(form):
    random = np.random.default_rng(0)
    backbone = {f"layer{number}": random.random(50_000) for number in range(4)}
    heads = [{"weight": random.random(100), "bias": random.random(10)} for _ in range(3)]
    del heads[0]["bias"]
    with group(transports=["tcp"]) as agents:
        server, peer = (training.ModelSync(agent, compress=True) for agent in agents)
        server.publish(form({**heads[0], **backbone}))
        peer.pull()
        server.publish(form({**heads[1], **backbone}))
        last = form({**heads[2], "adapter": random.random(7), **backbone})
        server.publish(last)
        assert cost(peer.pull) < 2000 + TALK
        np.testing.assert_equal(peer.pull(), last)


def test_an_update_that_unties_two_tensors_is_refused():
    with group(1) as (agent,):
        sync = training.ModelSync(agent)
        sync.publish([np.zeros(3)] * 2)
        first, _ = sync.pull()
        with pytest.raises(tc.UsageError, match="tensor 0 and tensor 1 differ"):
            sync.push([first + 1, first + 2])


def test_a_handlers_thread_does_not_keep_the_version_of_an_earlier_call():
    with group() as agents:
        server, peer = (training.ModelSync(agent) for agent in agents)
        agents[1].serve(peer.pull)
        agents[1].serve(peer.push)
        for _ in range(10):
            server.publish([np.zeros(3)])
            agents[0].call(1, "pull")
            server.publish([np.ones(3)])
            assert agents[0].call(1, "push", peer.pull())


def test_after_a_missed_round_the_version_of_a_model_that_was_handed_over_is_not_guessed():
    with syncs() as (server, slow):
        server.publish([np.zeros(2)])
        (stale,) = together(slow.pull)
        first = slow.version
        server.collect([1], timeout=0, minimum=0)
        server.publish([np.ones(2)])
        (fresh,) = together(slow.pull)
        with pytest.raises(tc.UsageError, match="may be for a round that has ended"):
            slow.push(stale)
        assert not slow.push(stale, version=first)
        assert slow.push(fresh, version=slow.version)
        assert server.collect([1]).updates == 1


def test_a_model_too_large_for_memory_is_not_published():
    with group(1) as (agent,):
        sync = training.ModelSync(agent)
        with pytest.raises(tc.UsageError, match="not enough memory"):
            sync.publish([np.broadcast_to(np.float32(1), (2**25, 2**25))])
        assert sync.publish([np.ones(2)]) == 1
