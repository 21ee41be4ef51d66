"""DistributedDataParallel under distributed autograd, against the same module under a local backward pass."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from workers import allow_time_to_compile, child, init, succeeds

from tensorcall.torch import autograd, rpc
from tensorcall.torch.optim import DistributedOptimizer

# The first optimizer imports much of PyTorch, which the forked ranks then need not.
torch.optim.SGD([torch.ones(1)])

served = []


class Model(nn.Module):
    def __init__(self, has_branches=False):
        super().__init__()
        self.table = nn.Embedding(4, 3, sparse=not has_branches)
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3 if has_branches else 1))

    def forward(self, batch, rank):
        # With branches, each rank uses a layer of its own, and none uses the last.
        return self.layers[rank % len(self.layers)](batch + self.table(torch.tensor([rank])))


def on_two_ranks(folder, function, *args):
    def work(rank):
        allow_time_to_compile()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=2)
        init(f"file://{folder}/meeting", rank, 2)
        torch.manual_seed(rank)
        function(rank, *args)
        rpc.shutdown()

    with child(work, 0) as first, child(work, 1) as second:
        assert succeeds(first)
        assert succeeds(second)


def dense(gradients):
    return [None if each is None else each.to_dense() for each in gradients]


def train_both_ways(rank, options, comm_hook=None, wrap=lambda module: module):
    model = Model("find_unused_parameters" in options or "static_graph" in options)
    local, replica = (DistributedDataParallel(each, **options) for each in (copy.deepcopy(model), model))
    if comm_hook:
        replica.register_comm_hook(None, comm_hook)
    forward = wrap(replica)
    optimizer = DistributedOptimizer(torch.optim.SGD, map(rpc.RRef, model.parameters()), lr=0.1)
    expected, found = [], []
    for _ in range(3):
        batch = torch.randn(1, 3)
        local.zero_grad()
        local(batch, rank).tanh().sum().backward()
        expected.append(copy.deepcopy([each.grad for each in local.parameters()]))
        torch.optim.SGD(local.parameters(), lr=0.1).step()
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync(1 - rank, torch.tanh, (forward(batch, rank),)).sum()])
            found.append(list(map(autograd.get_gradients(context).get, model.parameters())))
            optimizer.step(context)
        assert all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(list(map(dense, found)), list(map(dense, expected)))
    torch.testing.assert_close(replica.state_dict(), local.state_dict())


@pytest.mark.parametrize(
    "option", [None, "find_unused_parameters", "static_graph", "gradient_as_bucket_view"]
)
def test_gradients_are_averaged(tmp_path, option):
    on_two_ranks(tmp_path, train_both_ways, {option: True} if option else {})


def test_a_communication_hook_runs(tmp_path):
    on_two_ranks(tmp_path, train_both_ways, {"find_unused_parameters": True}, allreduce_hook)


def test_a_compiled_replica_averages(tmp_path):
    options = {"find_unused_parameters": True}
    on_two_ranks(
        tmp_path, train_both_ways, options, None, lambda each: torch.compile(each, backend="aot_eager")
    )


def test_passes_under_no_sync_are_averaged_with_the_next(tmp_path):
    def accumulate(rank):
        replica = DistributedDataParallel(nn.Linear(1, 1, bias=False))
        with autograd.context() as context:
            with replica.no_sync():
                autograd.backward(context, [replica(torch.tensor([1.0 + 2 * rank]))])
            assert autograd.get_gradients(context)[replica.module.weight] == 1 + 2 * rank
            autograd.backward(context, [replica(torch.tensor([10.0 + 20 * rank]))])
            assert autograd.get_gradients(context)[replica.module.weight] == 22

    on_two_ranks(tmp_path, accumulate)


def forward_served(batch):
    return served[0](batch)


def served_gradient(context):
    return autograd.get_gradients(context)[served[0].module.weight].item()


def test_replicas_that_one_worker_calls_average(tmp_path):
    def drive(rank):
        served.append(DistributedDataParallel(nn.Linear(1, 1, bias=False)))
        torch.distributed.barrier()
        for _ in range(3 if rank == 0 else 0):
            with autograd.context() as context:
                calls = [rpc.rpc_async(i, forward_served, (torch.tensor([1.0 + 2 * i]),)) for i in range(2)]
                autograd.backward(context, torch.futures.wait_all(calls))
                assert [rpc.rpc_sync(i, served_gradient, (context,)) for i in range(2)] == [2, 2]

    on_two_ranks(tmp_path, drive)


def test_a_delayed_all_reduce_is_refused(tmp_path):
    def refuse(rank):
        layer = nn.Linear(1, 1)
        replica = DistributedDataParallel(
            layer, delay_all_reduce_named_params=[("bias", layer.bias)], param_to_hook_all_reduce=layer.weight
        )
        with (
            autograd.context() as context,
            pytest.raises(RuntimeError, match="delay_all_reduce_named_params"),
        ):
            autograd.backward(context, [replica(torch.ones(1))])

    on_two_ranks(tmp_path, refuse)


def replica(batch):
    return served[0](batch)


def on(rank, function, batch):
    return rpc.rpc_sync(rank, function, (batch,))


def routed(batch):
    return on(1, replica, on(2, replica, batch))


def chained(batch):
    return on(1, replica, replica(batch))


def relayed(batch):
    return replica(batch) + on(2, replica, batch)


def tree(batch):
    return replica(batch) + on(1, relayed, batch)


def nested(batch):
    return on(2, chained, batch)


def replicas_gradient(context):
    return autograd.get_gradients(context)[served[0].module.weight]


@pytest.mark.parametrize(
    ("forward", "members", "options"),
    [
        (routed, [1, 2], {}),
        (chained, [0, 1], {}),
        (tree, [0, 1, 2], {}),
        (nested, [1, 2], {"num_worker_threads": 1}),
    ],
)
def test_one_pass_may_go_through_several_replicas(tmp_path, forward, members, options):
    def work(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/gloo", rank=rank, world_size=3)
        replicas = torch.distributed.new_group(members)
        if rank in members:
            served.append(
                DistributedDataParallel(nn.Linear(2, 2), process_group=replicas, broadcast_buffers=False)
            )
        init(f"file://{tmp_path}/meeting", rank, 3, **options)
        if rank == 0:
            with autograd.context() as context:
                autograd.backward(context, [forward(torch.ones(1, 2)).sum()])
                first, *others = (on(member, replicas_gradient, context) for member in members)
            torch.testing.assert_close(others, [first] * len(others))
        rpc.shutdown()

    with child(work, 0) as first, child(work, 1) as second, child(work, 2) as third:
        assert all(map(succeeds, [first, second, third]))
