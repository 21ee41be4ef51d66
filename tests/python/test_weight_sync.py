"""Pulls into a model's own tensors: deltas, prefetching, streams and what they cost."""

import threading

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, eventually, group, together
from torch import nn
from weights import assert_same, make_weights, received, scramble, sent, step, synced, zeros_like

import tensorcall as tc
from tensorcall import training


def nbytes(model):
    return sum(each.nbytes for each in model.values())


def test_a_step_costs_a_few_percent_and_several_missed_steps_cost_their_sum():
    model = make_weights()
    copy = zeros_like(model)
    with synced() as (agents, (server, client)):
        server.publish(model)
        assert client.pull(into=copy) is copy
        for steps in 1, 3:
            for _ in range(steps):
                step(model)
                server.publish(model)
            before = received(agents[1])
            client.pull(into=copy, newer=True)
            assert_same(copy, model)
            assert received(agents[1]) - before < 0.05 * steps * nbytes(model)
        assert client.version == 5


@pytest.mark.parametrize(("transport", "compress"), [("tcp", False), ("shm", False), ("shm", True)])
def test_a_dense_delta_travels_only_where_the_link_repays_it(transport, compress):
    model = make_weights(2)
    copy = zeros_like(model)
    with group(transports=[transport], heartbeat_timeout=None) as agents:
        server, client = (training.ModelSync(agent, compress=compress) for agent in agents)
        server.publish(model)
        client.pull(into=copy)
        # Both bytes of an element change, so a delta takes twice the share.
        for shares in [0.02], [0.09], [0.11], [0.04, 0.04], [0.08, 0.08]:
            for share in shares:
                step(model, share)
                server.publish(model)
            fetched = client.prefetch(copy)
            is_whole = sum(shares) > 0.1 and transport == "shm" and not compress
            assert fetched.bytes / nbytes(model) == pytest.approx(1 if is_whole else 2 * sum(shares), rel=0.1)
            fetched.apply()
            assert_same(copy, model)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.float8_e4m3fn, torch.float32, torch.complex128, torch.bool]
)
def test_deltas_are_exact_for_any_dtype_shape_and_layout(dtype):
    def make(*shape):
        return torch.zeros((*shape, dtype.itemsize), dtype=torch.uint8).view(dtype).squeeze(-1)

    shapes = [(), (0, 3), (1,), (33,), (300_001,), (3, 270_000), (2, 3, 5, 7), (700, 431)]
    model = {f"w{number}": make(*shape) for number, shape in enumerate(shapes)}
    copy = zeros_like(model) | {"w7": make(431, 700).T, "w6": make(2, 3, 5, 14)[..., ::2]}
    with synced() as (_, (server, client)):
        for share in 0, 1e-5, 0.02, 0.02, 0.5:
            step(model, share)
            server.publish(model)
            client.pull(into=copy)
            assert_same(copy, model)


def test_weights_that_are_not_the_base_are_noticed_and_only_those_travel_whole():
    model = make_weights()
    copy = zeros_like(model)
    with synced() as (agents, (server, client)):
        server.publish(model)
        client.pull(into=copy)
        for has_changed_there in True, False:
            # Not even PyTorch's count of writes shows this.
            copy["layer3"].view(torch.int16).numpy()[500, 7] ^= 1
            step(model, 0.02 if has_changed_there else 0)
            server.publish(model)
            before = received(agents[1])
            client.pull(into=copy)
            assert_same(copy, model)
            assert received(agents[1]) - before < 0.1 * nbytes(model)
        other = zeros_like(model)
        client.pull(into=other)
        assert_same(other, model)


def test_a_generator_that_is_used_up_publishes_no_empty_version():
    model = make_weights(1)
    with synced() as (_, (server, client)):
        server.publish(pairs := iter(model.items()))
        with pytest.raises(tc.UsageError, match="yields no tensor"):
            server.publish(pairs)
        assert_same(dict(client.stream()), model)
        assert client.version == 1


def test_six_receivers_cost_the_publisher_far_less_than_six():
    """A busy machine adds copies for overdue relays, and then it measures another version. swarm_test.cpp has
    its own clock, and tight bounds."""
    model = make_weights()
    copies = [zeros_like(model) for _ in range(6)]
    with synced(7) as (agents, (server, *clients)):

        def models_sent_after(change):
            change(model)
            server.publish(model)
            before = sent(agents[0])
            for client, copy in zip(clients, copies, strict=True):
                client.pull(into=copy)
                assert_same(copy, model)
            return (sent(agents[0]) - before) / nbytes(model)

        eventually(lambda: models_sent_after(scramble) < 3)
        eventually(lambda: models_sent_after(step) < 0.18)
        for change in scramble, step:
            change(model)
            server.publish(model)
            together(
                *(lambda pair=pair: pair[0].pull(into=pair[1]) for pair in zip(clients, copies, strict=True))
            )
            for copy in copies:
                assert_same(copy, model)


def test_a_prefetch_leaves_the_model_alone_and_its_apply_needs_no_other_rank():
    model = nn.Linear(1024, 1024).bfloat16()
    copy = nn.Linear(1024, 1024).bfloat16()
    with synced() as (agents, (server, client)):
        for number in 1, 2:
            old = {name: each.clone() for name, each in copy.state_dict().items()}
            step(model.state_dict())
            server.publish(model)
            fetched = client.prefetch(copy, newer=True)
            assert (fetched.version, client.version) == (number, number - 1)
            assert (fetched.bytes < 0.05 * model.weight.nbytes) == (number == 2)
            assert_same(copy.state_dict(), old)
            if number == 2:
                agents[0].close()
                copy.weight.data = copy.weight.data.clone()
            assert fetched.apply() == client.version == number
            assert_same(copy.state_dict(), model.state_dict())
        with pytest.raises(tc.UsageError, match="applied already"):
            fetched.apply()


def test_a_prefetch_that_has_gone_stale_becomes_a_pull():
    model = make_weights()
    copy = zeros_like(model)
    with synced() as (_, (server, client)):
        server.publish(model)
        client.pull(into=copy)
        for spoil in lambda: copy["layer0"].mul_(2), lambda: client.pull(into=copy):
            step(model)
            server.publish(model)
            fetched = client.prefetch(copy)
            step(model)
            latest = server.publish(model)
            spoil()
            assert fetched.apply() == latest
            assert_same(copy, model)


def test_threads_that_pull_into_one_model_apply_each_delta_once():
    model = make_weights()
    copy = zeros_like(model)
    with synced() as (_, (server, client)):
        for _ in range(5):
            step(model)
            server.publish(model)
            together(*[lambda: client.pull(into=copy)] * 3)
            assert_same(copy, model)


@pytest.mark.parametrize("keep", [False, True])
def test_weights_come_and_go_as_generators(keep):
    model = make_weights()

    def through_one_buffer():
        buffer = torch.empty_like(model["layer0"])
        for name, weight in model.items():
            yield name, buffer.copy_(weight)

    with synced() as (agents, (server, client)):
        for version in 10, 20:
            step(model)
            assert server.publish(through_one_buffer(), version=version) == version
            before = received(agents[1])
            stream = client.stream(newer=True, keep=keep)
            assert stream.version == version
            first = next(stream)
            assert client.version == 0
            assert keep or received(agents[1]) - before < nbytes(model) / 4
            assert_same(dict([first, *stream]), model)
            assert client.version == version
        assert (received(agents[1]) - before < 0.05 * nbytes(model)) == keep


@pytest.mark.parametrize("change", [step, scramble])
def test_a_slow_receiver_finishes_the_version_that_it_began(change):
    model = make_weights()
    first = {name: each.clone() for name, each in model.items()}
    with synced(3) as (_, (server, slow, quick)):
        server.publish(model)
        stream = slow.stream()
        taken = dict([next(stream)])
        for _ in range(3):
            change(model)
            server.publish(model)
            assert_same(quick.pull(), model)
        assert_same(taken | dict(stream), first)


def test_a_publish_that_fails_leaves_the_last_version():
    model = make_weights()
    first = {name: each.clone() for name, each in model.items()}

    def failing():
        yield from list(model.items())[:5]
        raise KeyError("a fault in the user's code")

    with synced() as (_, (server, client)):
        server.publish(model)
        step(model)
        with pytest.raises(KeyError):
            server.publish(failing())
        assert_same(client.pull(), first)
        step(model)
        assert server.publish(model.items()) == 2
        assert_same(client.pull(), model)
        with pytest.raises(tc.UsageError, match="'layer0' twice"):
            server.publish([*model.items(), *model.items()])
        freed = torch.ones(9)
        freed.untyped_storage().resize_(0)
        with pytest.raises(tc.UsageError, match="'w' has a storage that was freed"):
            server.publish({"w": freed})
        with pytest.raises(tc.UsageError, match="has had version 2"):
            server.publish(model, version=2)


def test_a_worker_that_trains_and_pulls_again_gets_its_version_back_for_nothing():
    model = make_weights()
    copy = zeros_like(model)
    with synced() as (agents, (server, client)):
        server.publish(model)
        for _ in range(3):
            before = received(agents[1])
            client.pull(into=copy)
            cost = received(agents[1]) - before
            assert_same(copy, model)
            copy["layer7"] += 1
            assert client.push(copy)
        assert cost < 2000


def test_a_model_that_does_not_fit_is_named_and_left_alone():
    with synced() as (_, (server, client)):
        server.publish({"a": torch.ones(4), "b": torch.full((4,), 2.0)})
        own = torch.zeros(4)
        for into, text in [
            ({"a": own}, "lacks 'b'. To take only some"),
            ({"a": own, "c": torch.zeros(4)}, "it lacks 'c'"),
            (
                {"a": own, "b": torch.zeros(4).half()},
                r"'b', float32 of shape \(4\), where this one has 'b', float16",
            ),
            ({"a": own, "b": own}, "share their memory here, and differ there"),
        ]:
            with pytest.raises(tc.SerializationError, match=text):
                client.pull(into=into)
        with pytest.raises(tc.UsageError, match="read-only"):
            client.pull(into={"a": own, "b": np.frombuffer(bytes(16), np.float32)})
        with pytest.raises(tc.UsageError, match="may share memory"):
            client.pull(into={"a": own, "b": torch.zeros(1).expand(4)})
        assert not own.any()
        assert client.pull(into={"b": own}, strict=False)["b"].tolist() == [2] * 4
        # What cannot be written in place takes the way that any result does.
        assert client.pull(into={"a": own, "b": None})["b"].tolist() == [2] * 4
        assert own.tolist() == [1] * 4


@pytest.mark.parametrize("published", ["0.weight", "1.weight"])
def test_tied_weights_need_only_one_of_their_names(published):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    with synced() as (_, (server, client)):
        server.publish(iter([(published, torch.eye(4))]))
        client.pull(into=model)
        assert torch.equal(model[0].weight, torch.eye(4))
        model.register_buffer("count", torch.tensor(3))
        with pytest.raises(tc.SerializationError, match="it lacks 'count'"):
            client.pull(into=model)
        assert client.pull(into=model, strict=False)["count"] == 3
        with pytest.raises(tc.SerializationError, match="it lacks 'typo'"):
            client.pull(into={"typo": torch.eye(4)}, strict=False)


def test_a_tied_model_takes_part_in_rounds_with_an_untied_one():
    weight = torch.zeros(300, 300)
    with synced() as (_, (server, client)):
        for number in range(3):
            server.publish({name: torch.full((300, 300), float(number)) for name in ("embed", "head")})
            client.pull(into={"embed": weight, "head": weight})
            assert weight.min() == weight.max() == number
            assert client.push({"embed": weight, "head": weight})
        server.publish(dict.fromkeys(["embed", "head"], weight + 1))
        assert client.pull(into={"head": weight})["head"].min() == 3


def test_the_version_follows_the_model_whichever_thread_writes_it():
    model = nn.Linear(2, 2)
    with synced() as (_, (server, client)):
        server.publish(model)
        client.pull(into=model)
        server.publish(model)
        together(client.prefetch(model, newer=True).apply)
        assert client.version == 2
        with pytest.raises(tc.TimeoutError, match="later than 2"):
            client.prefetch(model, newer=True, timeout=0.01)
        server.publish(model)
        assert len(list(zip(model.parameters(), client.stream(), strict=False))) == 2
        assert client.version == 3


def test_workers_that_stream_together_all_finish():
    model = make_weights()
    with synced(5) as (_, (server, *clients)):
        for _ in range(10):
            server.publish(scramble(model))
            for each in together(*(lambda client=client: dict(client.stream()) for client in clients)):
                assert_same(each, model)


def test_an_update_is_rounded_however_its_version_was_got():
    model = {"w": torch.zeros(512, 512)}
    with synced(3, lossy="top_k") as (agents, (server, prefetching, streaming)):
        server.publish(model)
        prefetching.prefetch(zeros_like(model)).apply()
        list(streaming.stream())
        for client in prefetching, streaming:
            assert client.push({"w": torch.rand(512, 512)})
        assert received(agents[0]) < model["w"].nbytes / 4


def test_parcels_fit_a_small_limit_on_messages():
    model = make_weights(3)
    with group(limits=tc.Limits(max_message_bytes=1 << 20)) as agents:
        server, client = (training.ModelSync(agent) for agent in agents)
        server.publish(model)
        assert_same(client.pull(), model)


def test_a_backward_pass_that_needs_the_old_weights_is_refused():
    model = nn.Linear(2, 2)
    with synced() as (_, (server, client)):
        server.publish(nn.Linear(2, 2))
        loss = model(torch.ones(1, 2, requires_grad=True)).sum()
        client.pull(into=model)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_pull_works_in_a_handler_that_has_the_only_place():
    model = make_weights()
    copy = zeros_like(model)
    with group(max_running_handlers=1) as agents:
        server, client = (training.ModelSync(agent) for agent in agents)
        entered = threading.Semaphore(0)
        agents[1].serve(lambda: entered.release() or (client.pull(into=copy) and None), name="load")
        futures = [agents[0].call_async(1, "load") for _ in range(2)]
        assert all(entered.acquire(timeout=WAIT_LIMIT) for _ in futures)
        server.publish(model)
        assert [future.result() for future in futures] == [None, None]
        assert_same(copy, model)
