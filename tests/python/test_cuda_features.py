"""CUDA tensors crossed with the other features. Most of these compute, and so need a real GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch
from cuda_support import ON_STAND_IN
from cuda_tensors import filled, idle_gpus, is_filled, late, needs_kernels  # noqa: F401
from support import WAIT_LIMIT, group, meeting, together

import tensorcall as tc
from tensorcall import training


def test_a_stream_brings_each_item_as_it_was_yielded(pair):
    @pair[1].serve
    def count(stop):
        tensor = filled(-1)
        for value in range(stop):
            yield tensor.copy_(filled(value))

    with pair[0].stream(1, "count", 20) as items:
        assert [is_filled(item, value) and item.is_cuda for value, item in enumerate(items)] == [True] * 20


def test_collectives_keep_tensors_on_the_gpu():
    with group(3) as agents:
        gathered = together(*(lambda agent=agent: agent.all_gather(late(agent.rank)) for agent in agents))
        heard = together(*(lambda agent=agent: agent.broadcast(late(agent.rank), root=2) for agent in agents))
    for tensors in gathered:
        assert all(tensor.is_cuda and is_filled(tensor, rank) for rank, tensor in enumerate(tensors))
    assert all(tensor.is_cuda and is_filled(tensor, 2) for tensor in heard)


@needs_kernels
def test_an_actor_keeps_its_state_on_the_gpu(pair):
    @pair[1].serve_class
    class Sum:
        def __init__(self, first):
            self.total = first

        def add(self, tensor):
            self.total += tensor

        def get(self):
            return self.total

    actor = pair[0].create(1, "Sum", filled(0))
    for value in range(10):
        actor.add.send(late(value))
    assert is_filled(actor.get(), 45)


@needs_kernels
def test_a_batch_is_stacked_on_the_gpu_and_each_caller_gets_its_row(pair):
    sizes = []

    @pair[1].serve(batch=tc.Batch(max_size=32, max_wait=WAIT_LIMIT))
    def double(rows):
        sizes.append((rows.is_cuda, len(rows)))
        return rows * 2

    futures = [pair[0].call_async(1, "double", filled(value)) for value in range(64)]
    assert all(is_filled(future.result(), 2 * value) for value, future in enumerate(futures))
    assert sizes == [(True, 32)] * 2


@needs_kernels
def test_an_embedding_table_trains_a_model_on_the_gpu(pair):
    tables = [
        training.EmbeddingTable(agent, "items", 50, 4, servers=[0], optimizer="sgd", lr=0.5) for agent in pair
    ]
    embedding = training.Embedding(tables[1]).cuda()
    ids = torch.tensor([[3, 7], [7, 9]], device="cuda")
    before = embedding(ids).detach().clone()
    optimizer = torch.optim.SGD(embedding.parameters(), lr=0.5)
    embedding(ids).sum().backward()
    optimizer.step()
    uses = torch.tensor([[1.0, 2.0], [2.0, 1.0]], device="cuda")
    torch.testing.assert_close(embedding(ids).detach(), before - 0.5 * uses[..., None])


SPLIT_MODEL = """
import sys, torch
import tensorcall.torch
tensorcall.torch.install()
from torch.distributed import autograd, rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

rank = int(sys.argv[1])
options = rpc.TensorPipeRpcBackendOptions(device_maps={f"w{1 - rank}": {0: 0}})
rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
if rank == 0:
    first, remote = torch.nn.Linear(8, 8).cuda(), RemoteModule("w1/cuda:0", torch.nn.Linear, args=(8, 2))
    parameters = [*map(rpc.RRef, first.parameters()), *remote.remote_parameters()]
    copies = [each.to_here().detach().clone().requires_grad_() for each in parameters]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.1)
    local = torch.optim.SGD(copies, lr=0.1)
    linear = torch.nn.functional.linear
    for x in torch.randn(3, 16, 8, device="cuda"):
        with autograd.context() as context:
            autograd.backward(context, [remote.forward(first(x).relu()).cuda().square().mean()])
            optimizer.step(context)
        local.zero_grad()
        linear(linear(x, *copies[:2]).relu(), *copies[2:]).square().mean().backward()
        local.step()
    torch.testing.assert_close([each.to_here() for each in parameters], copies)
rpc.shutdown()
"""


@needs_kernels
def test_the_drop_in_trains_a_split_model_as_one_process_would():
    place = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(meeting()["master_port"]),
        "TENSORCALL_JOB_ID": "split",
    }

    def run(rank):
        command = [sys.executable, "-c", SPLIT_MODEL, str(rank)]
        return subprocess.run(command, env=os.environ | place, timeout=WAIT_LIMIT).returncode

    assert together(lambda: run(0), lambda: run(1)) == [0, 0]


@pytest.mark.skipif(ON_STAND_IN, reason="the stand-in driver has no NVML")
def test_top_shows_the_gpu():
    tensor = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    place, token = meeting(), "a token for this test alone"
    command = [
        sys.executable,
        "-m",
        "tensorcall",
        "top",
        f"127.0.0.1:{place['master_port']}",
        "--once",
        "--json",
    ]
    with group(**place | {"token": token}):
        output = subprocess.check_output(
            command, env=os.environ | {"TENSORCALL_TOKEN": token}, timeout=WAIT_LIMIT
        )
    report = json.loads(output)
    gpus = report["members"][0]["gpus"]
    assert torch.cuda.get_device_name() in [gpu["name"] for gpu in gpus]
    assert any(tensor.nbytes <= gpu["used_bytes"] <= gpu["total_bytes"] for gpu in gpus)
