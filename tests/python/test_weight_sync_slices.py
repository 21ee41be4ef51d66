"""Publishers that hold shards, receivers that hold slices, and tensors on a device."""

import itertools

import numpy as np
import pytest
import torch
from support import eventually, meeting, output_of, program, together
from weights import OnDevice, assert_same, make_weights, received, scramble, step, synced, zeros_like

import tensorcall as tc
from tensorcall.training import Slice, _accelerator


def cut(model, axis, index, count):
    """Views, in as many parts as FSDP would make."""
    parts = {}
    for name, each in model.items():
        size = -(-each.shape[axis] // count)
        start = min(index * size, each.shape[axis])
        offset = [start if other == axis else 0 for other in range(each.dim())]
        parts[name] = Slice(each.narrow(axis, start, min(size, each.shape[axis] - start)), offset, each.shape)
    return parts


def empty_like(slices):
    tensors = zeros_like(tensors_of(slices))
    return {name: Slice(tensors[name], each.offset, each.full_shape) for name, each in slices.items()}


def tensors_of(slices):
    return {name: each.tensor for name, each in slices.items()}


@pytest.mark.parametrize("axis", [0, 1])
def test_each_receiver_gets_only_its_slice_from_the_ranks_that_hold_it(axis):
    model = make_weights(10) | scramble({"small": torch.empty(2, 5), "cube": torch.empty(7, 9, 11)})
    whole = sum(each.nbytes for each in model.values())
    with synced(6, server=range(3)) as (agents, syncs):
        # The last two hold the same slice.
        parts = [0, 1, 1]
        copies = [empty_like(cut(model, axis, part, 2)) for part in parts]
        for versions, most in ([1], 0.52), ([2], 0.025), ([3, 4], 0.05):
            for version in versions:
                step(model)
                for rank in range(3):
                    syncs[rank].publish(cut(model, 0, rank, 3), version=version)
            for agent, sync, part, copy in zip(agents[3:], syncs[3:], parts, copies, strict=True):
                before = received(agent)
                sync.pull(into=copy, newer=True)
                assert_same(tensors_of(copy), tensors_of(cut(model, axis, part, 2)))
                # The last has a peer, and asks twice for what that is slow to give.
                assert agent.rank == 5 or received(agent) - before < most * whole
        assert received(agents[0]) < whole / 50
        eventually(lambda: received(agents[5], [4]) > 100_000)
        assert_same(syncs[3].pull(), model)
        assert_same(dict(syncs[4].stream()), model)


@pytest.mark.parametrize("keep", [False, True])
def test_a_stream_brings_only_the_chosen_slices(keep):
    model = make_weights(5) | scramble({"scalar": torch.empty(())})
    model["tied"] = model["layer0"]
    chosen = {
        "layer0": np.s_[100:228],
        "layer1": np.s_[..., -256:],
        "layer2": np.s_[10:20, 30:9999],
        "layer3": False,
        "layer4": np.s_[5:5],
        "tied": np.s_[:, :64],
    }

    def part(name, shape):
        assert shape == model[name].shape
        return chosen.get(name)

    with synced(3, server=[0, 1]) as (agents, syncs):
        for version, most in (1, 1.1), (2, 0.15 if keep else 1.1):
            step(model)
            rows = {name: each for name, each in model.items() if each.dim()}
            for rank in 0, 1:
                syncs[rank].publish(cut(rows, 0, rank, 2) | {"scalar": model["scalar"]}, version=version)
            wanted = {name: each[chosen.get(name, ...)] for name, each in model.items() if name != "layer3"}
            before = received(agents[2])
            assert_same(dict(syncs[2].stream(newer=True, keep=keep, slices=part)), wanted)
            assert received(agents[2]) - before < most * sum(each.nbytes for each in wanted.values())
        assert_same(syncs[2].pull(), model)


@pytest.mark.parametrize("index", [0, np.s_[::2], np.s_[:, :, :], np.s_[..., ...], True])
def test_a_stream_refuses_what_is_not_a_block(index):
    with synced(1) as (_, (sync,)):
        sync.publish({"w": torch.zeros(4, 4)})
        with pytest.raises(tc.UsageError, match=r"for 'w' of shape \(4, 4\)"):
            sync.stream(slices=lambda name, shape: index)


@pytest.mark.parametrize("halves", [(slice(32), slice(32, 64)), (slice(0, 64, 2), slice(1, 64, 2))])
def test_slices_may_be_views_of_one_fused_weight(halves):
    model = scramble({name: torch.empty(64, 32) for name in ("q", "k")})
    fused = torch.zeros(32, 64)
    into = {name: Slice(fused[:, half], (32, 0), (64, 32)) for name, half in zip(model, halves, strict=True)}
    with synced() as (_, (server, client)):
        for _ in range(2):
            step(model)
            server.publish(model)
            client.prefetch(into).apply()
            assert_same(tensors_of(into), {name: each[32:] for name, each in model.items()})
        with pytest.raises(tc.UsageError, match="share no memory"):
            client.pull(into=into | {"k": Slice(fused[:, 31:63], (32, 0), (64, 32))})


def test_a_pull_waits_until_all_publishers_have_one_version():
    with synced(3, server=[1, 0]) as (_, (first, second, client)):
        for server, name in (first, "early"), (second, "late"):
            server.publish({name: torch.zeros(2), "replicated": torch.zeros(2)}, version=1)
        first.publish({"early": torch.ones(2), "replicated": torch.ones(2)}, version=2)
        with pytest.raises(tc.TimeoutError):
            client.pull(timeout=0.05)
        state, _ = together(
            client.pull,
            lambda: second.publish({"late": torch.ones(2), "replicated": torch.ones(2)}, version=2),
        )
        assert {name: each.sum() for name, each in state.items()} == {"early": 2, "replicated": 2, "late": 2}


def test_tied_shards_need_only_one_of_their_names():
    with synced(3, server=[0, 1]) as (_, (*servers, client)):
        for rank, server in enumerate(servers):
            shard = Slice(torch.full((2,), rank), [2 * rank], [4])
            server.publish({f"own{rank}": torch.ones(1), "embed": shard, "head": shard}, version=1)
        for name in "embed", "head":
            model = {name: torch.full((4,), 9), "own0": torch.zeros(1), "own1": torch.zeros(1)}
            assert client.pull(into=model)[name].tolist() == [0, 0, 1, 1]


def test_shards_that_make_no_whole_are_named():
    versions = itertools.count(1)

    def shard(start, size, full=4):
        return {"w": Slice(torch.zeros(size), [start], [full])}

    with synced(3, server=[0, 1]) as (_, (first, second, client)):
        for other, error, text in [
            (shard(3, 1), tc.SerializationError, "hold only 3 of the 4 elements of 'w'"),
            (shard(1, 3), tc.UsageError, "shards of 'w' overlap"),
            (shard(2, 3, 5), tc.UsageError, "one publisher has 'w'"),
        ]:
            second.publish(other, version=first.publish(shard(0, 2), version=next(versions)))
            with pytest.raises(error, match=text):
                client.pull()
        with pytest.raises(tc.UsageError, match=r"at \(3\), which does not lie within"):
            first.publish(shard(3, 2), version=9)
        with pytest.raises(tc.UsageError, match="several servers, so publish needs a version"):
            first.publish(shard(0, 2))
        with pytest.raises(tc.UsageError, match="rounds need one"):
            first.collect([2])


# Ranks 0 and 1 train with FSDP. Ranks 2 and 3 serve with tensor parallelism.
FSDP_TO_TENSOR_PARALLEL = """
    import os, warnings, torch, tensorcall as tc, torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from tensorcall import training
    warnings.simplefilter("ignore")
    agent = tc.ProcessGroupAgent()
    store = "file://{folder}/%d" % (agent.rank // 2)
    dist.init_process_group("gloo", store, rank=agent.rank % 2, world_size=2)
    mesh = DeviceMesh("cpu", [0, 1])
    torch.manual_seed(agent.rank // 2)
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
    sync = training.ModelSync(agent, server=[0, 1])
    x = torch.ones(2, 5)
    if agent.rank < 2:
        fully_shard(model, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
    else:
        parallelize_module(model, mesh, {{"0": ColwiseParallel(), "2": RowwiseParallel()}})
    with agent:
        for version in 1, 2:
            if agent.rank < 2:
                model(x).sum().backward()
                optimizer.step()
                sync.publish(model, version=version)
            else:
                sync.pull(into=model, newer=True)
            with torch.no_grad():
                outputs = agent.all_gather(model(x) + 0)
            if agent.rank < 2:
                model.reshard()
            torch.testing.assert_close(outputs[agent.rank], outputs[0])
        if agent.rank < 2:
            try:
                sync.publish({{"sum": DTensor.from_local(x, mesh, [Partial()])}}, version=3)
            except tc.UsageError as error:
                print(error)
    print("same", flush=True)
    os._exit(0)
"""


def test_fsdp_publishes_to_tensor_parallelism(tmp_path):
    options, source = meeting(), FSDP_TO_TENSOR_PARALLEL.format(folder=tmp_path)
    with (
        program(source, options, 0, 4) as first,
        program(source, options, 1, 4) as second,
        program(source, options, 2, 4) as third,
        program(source, options, 3, 4) as fourth,
    ):
        outputs = [output_of(each) for each in (first, second, third, fourth)]
    assert all(each.endswith("same\n") for each in outputs)
    assert "'sum' is placed as Partial(sum)" in outputs[0]


@pytest.mark.parametrize("computes", [True, False])
def test_a_devices_tensors_are_compared_hashed_and_written_in_batches(computes, monkeypatch):
    calls = []

    def count(name):
        method = getattr(_accelerator.Accelerator, name)
        monkeypatch.setattr(_accelerator.Accelerator, name, lambda *each: calls.append(name) or method(*each))

    for name in "read", "write", "sum", "compare", "flip":
        count(name)
    assert _accelerator._has_operations(torch.device("cpu"))
    monkeypatch.setattr(_accelerator, "_has_operations", lambda device: computes)

    def on_device(model):
        return {
            name: each if name == "layer1" else each.as_subclass(OnDevice) for name, each in model.items()
        }

    model = make_weights(20) | scramble({f"bias{number}": torch.empty(number) for number in range(1000)})
    model |= scramble({"odd": torch.empty(333, 777, dtype=torch.float64), "count": torch.tensor(0)})
    copy = zeros_like(model) | {"odd": torch.zeros(777, 333, dtype=torch.float64).T}
    columns = empty_like(cut({"odd": model["odd"]}, 1, 1, 2))
    with synced(3) as (agents, (server, client, sliced)):
        for steps in 1, 1, 2:
            for _ in range(steps):
                step(model)
                server.publish(on_device(model))
            before = received(agents[1])
            calls.clear()
            client.pull(into=on_device(copy))
            assert_same(copy, model)
            assert len(calls) < 300
            part = columns["odd"]
            sliced.pull(
                into={"odd": Slice(part.tensor.as_subclass(OnDevice), part.offset, part.full_shape)},
                strict=False,
            )
            assert_same(tensors_of(columns), tensors_of(cut({"odd": model["odd"]}, 1, 1, 2)))
        assert received(agents[1]) - before < 0.1 * sum(each.nbytes for each in model.values())
        assert ({"sum", "flip"} <= set(calls)) == computes
        calls.clear()
        scramble({"layer5": model["layer5"]})
        server.publish(on_device(model))
        assert ("compare" in calls) == computes
        assert_same(client.pull(), model)
