"""What PyTorch's own tests of RemoteModule do not show."""

import copy

import pytest
import torch
from torch import nn
from workers import on_rank_zero

import tensorcall as tc
from tensorcall.torch import RemoteModule, autograd, rpc


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(factor))

    def forward(self, value, device=0, module=0, function=0):
        return value * self.factor + device + module + function


class Shifted(RemoteModule):
    def __init__(self, shift):
        super().__init__("worker1", Scale, (2.0,))
        self.shift = shift

    def forward(self, value):
        return super().forward(value) + self.shift


def use(remote, value):
    return remote(value), remote.forward_async(value).wait(), repr(remote)


def gradient_of(parameter, context):
    return autograd.get_gradients(context)[parameter.local_value()]


@on_rank_zero(size=3)
def test_it_works_on_every_worker_that_it_is_sent_to():
    remote = RemoteModule("rank:1/cpu", Scale, kwargs={"factor": 2.0})
    for rank in range(3):
        assert rpc.rpc_sync(rank, use, (remote, torch.tensor(3.0))) == (
            6,
            6,
            "RemoteModule(on=1, device='cpu')",
        )
    assert remote(1, device=10, module=100, function=1000) == 1112
    assert rpc.rpc_sync(2, use, (Shifted(10), torch.tensor(3.0)))[:2] == (16, 6)
    with pytest.raises(tc.UsageError, match="only as part of a call"):
        copy.deepcopy(remote)


@on_rank_zero()
def test_gradients_flow_through_both_kinds_of_forward():
    for remote in (
        RemoteModule("worker1", Scale, (2.0,)),
        RemoteModule.init_from_module_rref("worker0", rpc.RRef(Scale(2.0))),
    ):
        (factor,) = remote.remote_parameters()
        value = torch.tensor(3.0, requires_grad=True)
        with autograd.context() as context:
            autograd.backward(context, [remote.forward_async(remote(value)).wait()])
            assert autograd.get_gradients(context)[value] == 4
            assert rpc.rpc_sync(factor.owner(), gradient_of, (factor, context)) == 12


@on_rank_zero()
def test_it_follows_the_mode_of_the_model_that_holds_it():
    remote = RemoteModule("worker1", nn.Dropout, (1.0,))
    model = nn.Sequential(remote)
    assert model(torch.ones(1)) == 0
    assert model.eval()(torch.ones(1)) == 1
    assert remote.train() is remote and model(torch.ones(1)) == 0


@on_rank_zero()
def test_a_wrong_place_is_refused_at_once():
    for place, error, reason in (
        ("cpu", ValueError, "must name a worker"),
        ("worker1/cpu/0", ValueError, "Could not parse"),
        ("nobody/cpu", tc.UsageError, "nobody"),
        ("rank:5/cpu", tc.UsageError, "5"),
    ):
        with pytest.raises(error, match=reason):
            RemoteModule(place, nn.Identity)
