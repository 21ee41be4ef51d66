"""Four ways to train with torch.distributed.rpc, each checked against one process. It knows nothing of
tensorcall, and passes on PyTorch's RPC too.

usage: training.py FOLDER, or under torchrun with three processes
"""

import copy
import os
import sys
import threading

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.multiprocessing as mp
from torch import nn
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer
from torch.distributed.rpc import RRef
from torch.nn.parallel import DistributedDataParallel

TRAINERS, SERVER = ("worker0", "worker1"), "worker2"
STEPS, RATE = 3, 0.1


def linear(seed):
    layer = nn.Linear(4, 4)
    numbers = torch.Generator().manual_seed(seed)
    for parameter in layer.parameters():
        parameter.data = torch.randn(parameter.shape, generator=numbers) / 2
    return layer


def batch(seed):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(seed))


def trained_locally(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return list(model.parameters())


def train(parameters, loss):
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=RATE)
    for _ in range(STEPS):
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [loss()])
            optimizer.step(context)


class Stage(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.layer = linear(seed)

    def forward(self, source: RRef[torch.Tensor]):
        return self.layer(source.to_here())

    def parameter_rrefs(self):
        return [RRef(parameter) for parameter in self.parameters()]


def parameter_server():
    server = rpc.remote(SERVER, Stage, (1,))
    parameters = server.rpc_sync().parameter_rrefs()
    train(parameters, lambda: server.rpc_sync().forward(RRef(batch(0))).square().mean())
    expected = trained_locally(linear(1), lambda model: model(batch(0)).square().mean())
    torch.testing.assert_close([each.to_here() for each in parameters], expected)


def pipeline():
    first, second = rpc.remote("worker1", Stage, (1,)), rpc.remote(SERVER, Stage, (2,))
    parameters = [each for stage in (first, second) for each in stage.remote().parameter_rrefs().to_here()]

    def loss():
        parts = [second.rpc_async().forward(first.remote().forward(RRef(part))) for part in batch(0).split(2)]
        return torch.cat(torch.futures.wait_all(parts)).square().mean()

    train(parameters, loss)
    whole = nn.Sequential(linear(1), linear(2))
    expected = trained_locally(whole, lambda model: model(batch(0)).square().mean())
    torch.testing.assert_close([each.to_here() for each in parameters], expected)


class BatchingServer:
    def __init__(self):
        self.model = linear(1)
        self.lock = threading.Lock()
        self.gradients = []
        self.updated = torch.futures.Future()

    @staticmethod
    @rpc.functions.async_execution
    def update(rref, gradients):
        self = rref.local_value()
        with self.lock:
            self.gradients.append(gradients)
            updated = self.updated
            if len(self.gradients) == len(TRAINERS):
                for parameter, *each in zip(self.model.parameters(), *self.gradients, strict=True):
                    parameter.data -= RATE * sum(each)
                self.gradients, self.updated = [], torch.futures.Future()
                updated.set_result(copy.deepcopy(self.model))
        return updated


def send_batch_updates(server, seed):
    model = linear(1)
    for _ in range(STEPS):
        gradients = torch.autograd.grad(model(batch(seed)).square().mean(), list(model.parameters()))
        model = rpc.rpc_sync(server.owner(), BatchingServer.update, (server, gradients))
    return list(model.parameters())


def batch_updates():
    server = rpc.remote(SERVER, BatchingServer)
    runs = [rpc.rpc_async(name, send_batch_updates, (server, seed)) for seed, name in enumerate(TRAINERS)]
    expected = trained_locally(linear(1), lambda model: sum(model(batch(i)).square().mean() for i in (0, 1)))
    torch.testing.assert_close(torch.futures.wait_all(runs), [expected, expected])


def train_replica(remote, seed):
    local = DistributedDataParallel(linear(2))
    parameters = [*remote.remote_parameters(), *map(RRef, local.parameters())]
    train(parameters, lambda: local(remote.forward(batch(seed))).square().mean())
    return [parameter.detach() for parameter in local.parameters()]


def hybrid():
    """Each trainer has a module on the server, and they share the next layer by data parallelism."""
    remotes = [RemoteModule(f"{SERVER}/cpu", linear, (seed,)) for seed in (0, 1)]
    runs = [rpc.rpc_async(name, train_replica, (remotes[i], i)) for i, name in enumerate(TRAINERS)]
    shared = torch.futures.wait_all(runs)
    own = [each.to_here() for remote in remotes for each in remote.remote_parameters()]

    whole = nn.ModuleList(map(linear, range(3)))
    for parameter in whole[2].parameters():
        parameter.register_hook(lambda gradient: gradient / len(TRAINERS))
    expected = trained_locally(whole, lambda m: sum(m[2](m[i](batch(i))).square().mean() for i in (0, 1)))
    torch.testing.assert_close((own, shared), (expected[:4], [expected[4:]] * 2))


def work(rank, folder, init_method):
    if rank < len(TRAINERS):
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=len(TRAINERS))
    options = rpc.TensorPipeRpcBackendOptions(init_method=init_method)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=3, rpc_backend_options=options)
    if rank == 0:
        for way in parameter_server, pipeline, batch_updates, hybrid:
            way()
        print("trained on", rpc.rpc_sync.__module__.partition(".")[0])
    rpc.shutdown()
    if rank < len(TRAINERS):
        dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]), sys.argv[1], "env://")
    else:
        mp.spawn(work, (sys.argv[1], f"file://{sys.argv[1]}/rpc"), nprocs=3)
