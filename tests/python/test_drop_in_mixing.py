"""A program that mixes PyTorch's RPC with ours gets an error that says so."""

import os

import pytest
import torch
from support import eventually, meeting
from unedited_programs import ENVIRONMENT
from workers import child, forking, init, succeeds

import tensorcall as tc
import tensorcall.torch
from tensorcall.torch import autograd, optim, rpc

MIXES = r"mixes PyTorch's RPC with tensorcall's.*python -m tensorcall\.torch"
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def run(tmp_path):
    def run(function):
        def work():
            os.environ.update(ENVIRONMENT)
            function(f"file://{tmp_path}/meeting")

        with child(work) as process:
            assert succeeds(process)

    return run


def init_pytorchs(url, rank=0, world_size=1, module=None):
    module = module or torch.distributed.rpc
    options = module.TensorPipeRpcBackendOptions(init_method=url)
    module.init_rpc(f"worker{rank}", rank=rank, world_size=world_size, rpc_backend_options=options)


@pytest.mark.parametrize("installs", [False, True])
def test_anything_of_pytorchs_is_refused_after_our_init_rpc(installs, run):
    def work(url):
        # As local variables, these are out of the reach of `install`.
        from torch.distributed import autograd as their_autograd
        from torch.distributed import rpc as theirs
        from torch.distributed.nn import RemoteModule
        from torch.distributed.optim import DistributedOptimizer
        from torch.distributed.rpc import RRef, get_worker_info, init_rpc, remote, rpc_sync, shutdown

        class Derived(RemoteModule):
            pass

        options = theirs.TensorPipeRpcBackendOptions(init_method=f"{url}2")
        if installs:
            tensorcall.torch.install()
        for mixed in {"rpc_backend_options": options}, {"backend": theirs.BackendType.TENSORPIPE}:
            with pytest.raises(TypeError, match=MIXES):
                rpc.init_rpc("worker0", rank=0, world_size=1, **mixed)
        init(url, 0, 1)
        leaf = torch.ones(1, requires_grad=True)
        with autograd.context() as context:
            for use in (
                lambda: init_rpc("other", rank=0, world_size=1, rpc_backend_options=options),
                lambda: theirs.init_rpc("other", rank=0, world_size=2),
                lambda: rpc_sync("worker0", len, ((),)),
                lambda: remote(rpc.get_worker_info(), len, ((),)),
                lambda: RRef(1),
                get_worker_info,
                shutdown,
                their_autograd.context().__enter__,
                lambda: their_autograd.backward(context, [leaf.sum()]),
                lambda: their_autograd.get_gradients(context),
                lambda: DistributedOptimizer(torch.optim.SGD, [rpc.RRef(leaf)], lr=1),
                lambda: Derived("worker0", torch.nn.Identity),
            ):
                with pytest.raises(tc.UsageError, match=MIXES):
                    use()
        assert rpc.rpc_sync(0, len, ("ab",)) == 2
        rpc.shutdown()

    run(work)


def test_anything_of_ours_is_refused_after_pytorchs_init_rpc_and_each_works_after_the_other(run):
    def work(url):
        init(url, 0, 1)
        rpc.shutdown()
        init_pytorchs(url)
        theirs = torch.distributed.rpc
        for use in (
            tensorcall.torch.install,
            lambda: init(url, 0, 1),
            lambda: rpc.rpc_sync(0, len, ((),)),
            lambda: rpc.RRef(1),
            autograd.context().__enter__,
            lambda: optim.DistributedOptimizer(torch.optim.SGD, [theirs.RRef(torch.ones(1))], lr=1),
            lambda: tensorcall.torch.RemoteModule("worker0", torch.nn.Identity),
        ):
            with pytest.raises(tc.UsageError, match=MIXES):
                use()
        with torch.distributed.autograd.context():
            assert torch.distributed.rpc.rpc_sync(0, len, ("ab",)) == theirs.RRef(2).local_value()
        theirs.shutdown()
        tensorcall.torch.install()
        init_pytorchs(url)
        assert rpc.rpc_sync(0, len, ("ab",)) == 2
        rpc.shutdown()

    run(work)


@pytest.mark.parametrize("ours", [0, 1])
def test_a_worker_that_waits_for_one_on_pytorchs_rpc_names_that_cause(ours, caplog):
    url = f"tcp://127.0.0.1:{meeting()['master_port']}"
    cause = "Workers on PyTorch's RPC and on tensorcall's cannot join each other"
    has_begun = forking.Event()

    def wait_on_pytorchs():
        os.environ.update(ENVIRONMENT)
        has_begun.set()
        init_pytorchs(url, 1 - ours, 2)

    def wait_on_ours():
        os.environ.update(ENVIRONMENT, TENSORCALL_JOIN_TIMEOUT="1")
        rpc._init_method._SLOW_JOIN = 0
        with pytest.raises(tc.TimeoutError, match=f"join timed out.*{cause}"):
            init(url, ours, 2)
        eventually(lambda: f"worker{ours} still waits in init_rpc. {cause}" in caplog.text)

    with child(wait_on_pytorchs):
        has_begun.wait()
        with child(wait_on_ours) as process:
            assert succeeds(process)
