"""Libraries that import torch.distributed.rpc themselves, as they are installed."""

import contextlib
import faulthandler
import importlib.util
import os

import pytest
import torch
from support import meeting
from unedited_programs import ENVIRONMENT, LAUNCHER, PROGRAMS, printed_by
from workers import child, succeeds

import tensorcall.torch


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


@needs("torchrl")
def test_torchrls_collector_gathers_steps_with_the_latest_weights():
    output = printed_by(*LAUNCHER, PROGRAMS / "collector.py", meeting()["master_port"])
    assert [line for line in output.splitlines() if "torchrl" not in line] == [
        "[1.0, 2.0, 3.0]",
        "[13.0, 23.0, 33.0]",
        "[133.0, 233.0, 333.0]",
        "[0] tensorcall.torch.rpc._rref",
    ]


def on_two_ranks(prepare, work):
    """Both are forked from one process, which has done the slow imports."""

    def run():
        # The ranks have their own watchdogs, and a fork would inherit this one's lock without its thread.
        faulthandler.cancel_dump_traceback_later()
        os.environ.update(ENVIRONMENT)
        prepare()
        port = meeting()["master_port"]
        with contextlib.ExitStack() as stack:
            ranks = [stack.enter_context(child(work, rank, port)) for rank in range(2)]
            assert all(map(succeeds, ranks))

    with child(run) as process:
        assert succeeds(process)


def make_buffer():
    from torchrl.data import LazyTensorStorage, RemoteTensorDictReplayBuffer

    return RemoteTensorDictReplayBuffer(storage=LazyTensorStorage(100))


@needs("torchrl")
def test_torchrls_replay_buffer_takes_an_rref_as_self():
    def prepare():
        tensorcall.torch.install()
        importlib.import_module("torchrl.data")

    def work(rank, port):
        from tensordict import TensorDict
        from torch.distributed import rpc
        from torchrl.data import RemoteTensorDictReplayBuffer as Buffer

        options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}")
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        if rank == 0:
            buffer = rpc.remote("worker1", make_buffer)
            assert type(buffer) is torch._C._distributed_rpc.PyRRef is tensorcall.torch.rpc.RRef
            steps = TensorDict({"state": torch.randn(8, 3), ("next", "reward"): torch.randn(8)}, [8])
            assert rpc.rpc_sync(buffer.owner(), Buffer.add, (buffer, steps[0])) == 0
            assert rpc.rpc_sync(buffer.owner(), Buffer.extend, (buffer, steps[1:])).tolist() == [*range(1, 8)]
            sample = rpc.rpc_sync(buffer.owner(), Buffer.sample, (buffer, 32))
            assert type(sample) is TensorDict and sample.shape == (32,)
            assert (sample.exclude("index") == steps[sample["index"]].exclude("index")).all()
        rpc.shutdown()

    on_two_ranks(prepare, work)


# It copies one of PyTorch's functions when it is imported, and decorates its own with another.
@needs("torch_geometric")
@pytest.mark.parametrize("imported", ["after install", "before install"])
def test_pyg_looks_up_features_in_both_partitions(imported):
    def prepare():
        # Its pooling layers call this when they are imported, and PyTorch 2.16 has removed it.
        vars(torch.jit).setdefault("script", lambda unscripted: unscripted)
        if imported == "after install":
            tensorcall.torch.install()
        importlib.import_module("torch_geometric.distributed")
        tensorcall.torch.install()

    def work(rank, port):
        from torch_geometric.distributed import DistContext, LocalFeatureStore, rpc

        context = DistContext(rank, rank, 2, 2, "part")
        assert not rpc.rpc_is_initialized()
        rpc.init_rpc(context, "127.0.0.1", port)
        assert rpc.rpc_is_initialized() and tensorcall.torch.rpc.get_worker_info().name == f"part-{rank}"
        assert rpc.global_all_gather(rank * 10) == {"part-0": 0, "part-1": 10}
        workers = rpc.rpc_partition_to_workers(context, 2, rank)
        assert workers == [["part-0"], ["part-1"]]

        features, owners = torch.arange(60.0).view(20, 3), torch.arange(20) % 2
        own = (owners == rank).nonzero().flatten()
        store = LocalFeatureStore.from_data(own, features[own])
        store.num_partitions, store.partition_idx, store.node_feat_pb = 2, rank, owners
        store.meta = {"is_hetero": False}
        store.set_rpc_router(rpc.RPCRouter(workers))
        rpc.global_barrier()
        wanted = torch.tensor([19, 0, 7, 7, 4])
        assert torch.equal(store.lookup_features(wanted).wait(), features[wanted])
        rpc.shutdown_rpc()
        assert not rpc.rpc_is_initialized()

    on_two_ranks(prepare, work)
