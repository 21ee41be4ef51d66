"""TorchRL's collectors with ModelSyncScheme, beside TorchRL's own schemes."""

import copy
import gc
import pickle
from types import SimpleNamespace

import pytest
import torch
from manual import snippet
from support import WAIT_LIMIT, eventually
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme, WeightSyncScheme
from unedited.collector import Sum
from workers import child, succeeds

import tensorcall as tc
from tensorcall.torchrl import ModelSyncScheme


def forking(test):
    """Runs it in a process whose collectors fork their workers, which then need not import PyTorch."""

    def work():
        torch.multiprocessing.set_start_method("fork", force=True)
        test()

    def run():
        with child(work) as process:
            assert succeeds(process)

    return run


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
        self.register_buffer("offset", torch.rand(1))

    def forward(self, observation):
        return self.layers(observation) + self.offset


def make_policy():
    return TensorDictModule(Network(), in_keys=["sum"], out_keys=["action"])


def train(policy):
    for tensor in policy.state_dict().values():
        tensor += torch.randn_like(tensor) / 10


def collect(scheme, updates, **keywords):
    """Each worker's actions and policy versions, for each batch."""
    torch.manual_seed(0)
    policy = make_policy()
    collector = MultiSyncCollector(
        [Sum] * 2,
        policy,
        frames_per_batch=4,
        weight_sync_schemes={"policy": scheme},
        track_policy_version=True,
        **keywords,
    )
    batches = []
    try:
        for update, batch in zip([*updates, None], collector, strict=False):
            batches.append((batch["action"].tolist(), batch["next", "policy_version"].tolist()))
            if update:
                update(collector, policy)
    finally:
        collector.shutdown()
    return batches


def with_the_collectors_policy(collector, policy):
    train(policy)
    collector.update_policy_weights_()


def with_another_module(collector, policy):
    collector.update_policy_weights_(make_policy())


def with_one_tensor(collector, policy):
    collector.update_policy_weights_(TensorDict(module={"offset": torch.rand(1)}))


def for_one_worker(collector, policy):
    collector.update_policy_weights_(make_policy(), worker_ids=1)


def with_a_state_dict(collector, policy):
    collector.update_policy_weights_(make_policy().state_dict())


@forking
def test_a_collector_gathers_the_same_steps_as_with_torchrls_schemes():
    # The scheme of shared memory also writes other weights to the collector's own policy, so they come last.
    updates = [with_the_collectors_policy, with_the_collectors_policy, with_another_module, with_one_tensor]
    ours = collect(ModelSyncScheme(), updates)
    assert ours == collect(SharedMemWeightSyncScheme(), updates)
    assert ours != collect(ModelSyncScheme(), [lambda *_: None] * 4)

    updates = [*updates, with_the_collectors_policy, for_one_worker, with_a_state_dict]
    ours = collect(WeightSyncScheme.from_backend("tensorcall"), updates, policy_factory=make_policy)
    assert ours == collect(MultiProcessWeightSyncScheme(), updates, policy_factory=make_policy)


class Halves(torch.nn.Module):
    """Its action is its version, or NaN if it sees parts of two."""

    def __init__(self):
        super().__init__()
        self.halves = torch.nn.ParameterList(torch.zeros(1 << 19) for _ in range(2))

    def forward(self, observation):
        least, most = torch.cat(list(self.halves)).aminmax()
        return torch.where(least == most, least, torch.nan).reshape(1)


@forking
def test_running_workers_never_see_half_a_version():
    policy = TensorDictModule(Halves(), in_keys=["sum"], out_keys=["action"]).requires_grad_(False)
    schemes = {"policy": ModelSyncScheme()}
    collector = MultiAsyncCollector([Sum] * 2, policy, frames_per_batch=10, weight_sync_schemes=schemes)
    try:
        seen = set()
        for version, batch in zip(range(1, 1000), collector, strict=False):
            assert not batch["action"].isnan().any()
            seen.update(batch["action"].flatten().tolist())
            if version > 10 and len(seen) > 2:
                break
            for half in policy.parameters():
                half.fill_(version)
            collector.update_policy_weights_()
        assert len(seen) > 2
    finally:
        collector.shutdown()


@forking
def test_the_manuals_collector_outlives_a_worker():
    names = {"MultiSyncCollector": MultiSyncCollector, "make_env": Sum, "policy": make_policy()}
    exec(snippet("plug-ins", "ModelSyncScheme", "py").text, names)
    collector, policy = names["collector"], names["policy"]
    try:
        collector.procs[0].kill()
        collector.procs[0].join()
        train(policy)
        with pytest.raises(tc.Error, match="not every worker has the new weights: worker 0: ") as caught:
            collector.update_policy_weights_()
        assert isinstance(caught.value.__cause__, tc.PeerLostError)
        assert "worker 1:" not in str(caught.value)
        collector.pipes[1].send((None, "state_dict"))
        assert collector.pipes[1].poll(WAIT_LIMIT)
        held = collector.pipes[1].recv()[0]["policy_state_dict"]
        assert all(torch.equal(held[name], each) for name, each in policy.state_dict().items())
    finally:
        collector.shutdown()


class Counted(torch.nn.Linear):
    def __init__(self):
        super().__init__(1024, 1024, dtype=torch.bfloat16)
        self.count = 0

    def get_extra_state(self):
        return {"count": torch.tensor(self.count)}

    def set_extra_state(self, state):
        self.count = int(state["count"])


def without_a_collector(model, workers, joining, **options):
    sender = ModelSyncScheme(**options)
    sender.init_on_sender(model=model, num_workers=workers)
    sender.connect()
    return sender, [join(sender, model, worker) for worker in range(joining)]


def join(sender, model, worker):
    scheme, own = pickle.loads(pickle.dumps(sender)), copy.deepcopy(model).to("meta")
    scheme.init_on_receiver(model_id="policy", model=own, worker_idx=worker)
    scheme.connect()
    return SimpleNamespace(scheme=scheme, model=own)


def test_only_changes_travel_and_each_worker_can_have_its_own_weights():
    model = Counted().requires_grad_(False)
    sender, (first, second) = without_a_collector(model, 2, 2)
    before = first.scheme._transport.agent.stats(0).received.wire_bytes
    model.weight.view(-1)[::100] += 1
    model.count = 7
    sender.send()
    assert first.scheme._transport.agent.stats(0).received.wire_bytes - before < model.weight.nbytes / 20
    for each in first, second:
        assert torch.equal(each.model.weight, model.weight)
        assert each.model.count == 7

    sender.send({worker: {"bias": torch.full_like(model.bias, worker)} for worker in range(2)})
    assert [each.model.bias.unique().tolist() for each in (first, second)] == [[0], [1]]
    with pytest.raises(tc.Error, match="the weights have 'biased', which this worker's model lacks"):
        sender.send({"biased": model.bias})
    with pytest.raises(tc.UsageError, match="there is no worker 2"):
        sender.send(worker_ids=2)


def test_a_restarted_worker_starts_from_the_last_model_that_was_for_all():
    model = Counted().requires_grad_(False)
    sender, (first, second) = without_a_collector(model, 2, 2)
    model.bias += 1
    model.count = 3
    sender.send()
    second.scheme.shutdown()
    eventually(lambda: len(sender._transport.agent.members()) == 2)
    sender.send(Counted(), worker_ids=0)
    sender.send({"bias": torch.zeros_like(model.bias)}, worker_ids=0)
    assert not first.model.bias.any()
    again = join(sender, model, 1).model
    assert torch.equal(again.weight, model.weight) and torch.equal(again.bias, model.bias)
    assert again.count == 3


def test_a_worker_that_never_comes_delays_no_other_and_a_dropped_scheme_leaves():
    model = torch.nn.Linear(2, 2).requires_grad_(False)
    sender, (present,) = without_a_collector(model, 2, 1)
    eventually(lambda: 1 in sender._transport._arrivals)
    sender._transport._timeout = 0.05
    model.bias += 1
    with pytest.raises(
        tc.Error, match=r"weights: worker 1: worker 1 has not joined the weight sync in time$"
    ):
        sender.send(worker_ids=[1, 0])
    assert torch.equal(present.model.bias, model.bias)

    del present
    gc.collect()
    eventually(lambda: len(sender._transport.agent.members()) == 1)
    sender.shutdown()
    with pytest.raises(tc.UsageError, match="cannot send"):
        sender.send()
