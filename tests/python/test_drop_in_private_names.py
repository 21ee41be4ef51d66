"""What libraries use of PyTorch's RPC beyond its documented API."""

import contextlib
import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from unedited_programs import ENVIRONMENT
from workers import child, init, succeeds

import tensorcall as tc
import tensorcall.torch
from tensorcall.torch import autograd, rpc


@pytest.fixture
def on_each_rank(tmp_path):
    def run(function, size=3, **options):
        def work(rank):
            os.environ.update(ENVIRONMENT)
            tensorcall.torch.install()
            init(f"file://{tmp_path}/meeting", rank, size, **options)
            function(rank)
            rpc.shutdown()

        with contextlib.ExitStack() as stack:
            assert all(map(succeeds, [stack.enter_context(child(work, rank)) for rank in range(size)]))

    return run


def test_an_all_gather_carries_any_object_among_all_or_some(on_each_rank):
    def work(rank):
        for turn in range(20):
            gathered = dist.rpc.api._all_gather((torch.full((2, 2), rank).t(), rpc.RRef(turn + rank)))
            assert {name: (int(each.sum()), rref.to_here()) for name, (each, rref) in gathered.items()} == {
                f"worker{i}": (4 * i, turn + i) for i in range(3)
            }
        if rank:
            assert dist.rpc.api._all_gather(rank, {"worker1", "worker2"}) == {"worker1": 1, "worker2": 2}
        else:
            with pytest.raises(tc.UsageError, match="worker0 cannot take part"):
                dist.rpc.api._barrier(["worker1"])

    on_each_rank(work)


def gather_rank():
    return dist.rpc.api._all_gather(rpc.get_worker_info().id)


def test_an_all_gather_needs_none_of_the_worker_threads(on_each_rank):
    def work(rank):
        assert rpc.rpc_sync(rank, gather_rank) == {"worker0": 0, "worker1": 1}

    on_each_rank(work, size=2, num_worker_threads=1)


@pytest.mark.parametrize("dead", [0, 2])
def test_an_all_gather_fails_on_all_if_one_dies(dead, on_each_rank):
    def work(rank):
        gather_rank()
        if rank == dead:
            os._exit(0)
        with pytest.raises(tc.Error, match=f"worker{dead}|rank {dead}"):
            gather_rank()

    on_each_rank(work)


def test_an_all_gather_that_times_out_names_who_is_missing(on_each_rank):
    def work(rank):
        if rank == 0:
            with pytest.raises(tc.TimeoutError, match="without worker1"):
                dist.rpc.api._all_gather(None, timeout=0.01)

    on_each_rank(work, size=2)


def test_a_sharded_tensor_has_rrefs_to_the_other_shards(on_each_rank, tmp_path):
    def work(rank):
        from torch.distributed._shard import sharded_tensor, sharding_spec

        dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=rank, world_size=2)
        spec = sharding_spec.ChunkShardingSpec(0, ["worker0/cpu", "worker1/cpu"])
        whole = sharded_tensor.ones(spec, 5, 2, init_rrefs=True)
        # A shard gets its values after its RRef has gone out.
        dist.barrier()
        (other,) = whole.remote_shards()[1 - rank]
        assert torch.equal(other.to_here().tensor, torch.ones(2 + rank, 2))

    on_each_rank(work, size=2)


class ReturnsRRef(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = (torch.nn.Parameter(torch.ones(1)) for _ in range(2))

    def forward(self, factor):
        return rpc.RRef(self.used * factor)


def test_data_parallel_finds_the_used_parameters_behind_an_rref(on_each_rank, tmp_path):
    def work(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=rank, world_size=2)
        model = DistributedDataParallel(ReturnsRRef(), find_unused_parameters=True)
        with autograd.context() as context:
            autograd.backward(context, [model(2 + 4 * rank).local_value().sum()])
            assert autograd.get_gradients(context)[model.module.used] == 4

    on_each_rank(work, size=2)


def test_a_registered_reducer_applies_to_calls(on_each_rank):
    def work(rank):
        internal = dist.rpc.internal
        internal._internal_rpc_pickler._register_reducer(threading.Event, lambda _: (str, ("an event",)))
        assert rpc.rpc_sync(0, len, (threading.Event(),)) == len("an event")
        stream, tensors = internal.serialize({"tensor": (ones := torch.ones(2)), "event": threading.Event()})
        assert len(tensors) == 1 and tensors[0] is ones
        assert internal.deserialize(stream, [7]) == {"tensor": 7, "event": "an event"}

    on_each_rank(work, size=1)
