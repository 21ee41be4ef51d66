"""verl's own manager, worker groups, rollout worker and registry drive the engine. Pipes stand in for Ray, a
recorder for the inference server, and a generator for the training engine."""

import os
import signal
from unittest.mock import AsyncMock

import pytest
import ray
import torch
from manual import snippet
from omegaconf import OmegaConf
from processes import Remote, bits, received_bytes, results
from support import eventually
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

MODEL_BYTES = 8 << 20


def weights_at(step):
    """Each step changes 1% of the elements. The patterns are random, so some are NaNs."""
    random = torch.Generator().manual_seed(0)
    for layer in range(8):
        weight = torch.randint(-(2**15), 2**15, (512, 1024), dtype=torch.int16, generator=random)
        weight.view(-1)[::100] += step
        yield f"layers.{layer}.weight", weight.view(torch.bfloat16)
    yield "transposed", torch.rand(3, 5, generator=random).t()
    yield "quantized", torch.rand(7, generator=random).to(torch.float8_e4m3fn)
    yield "empty", torch.zeros(0, 4)
    yield "step", torch.tensor(step)


class Actor(Worker):
    """It makes and calls its engine as verl's ActorRolloutRefWorker does."""

    def __init__(self, config):
        super().__init__()
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend, is_master=self.rank == 0, bucket_size=1, **config.engine_kwargs[config.backend]
        )
        self.weights = []

    def train(self, step, change=lambda pairs: pairs):
        self.weights = change(weights_at(step))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="auto"):
        return await self.checkpoint_engine.send_weights(self.weights, global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.checkpoint_engine, method)(*args, **kwargs)


class Recorder:
    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        self.loaded = bits([pair async for pair in weights])


class Job:
    def __init__(self, folder, **options):
        settings = OmegaConf.from_dotlist(snippet("plug-ins", "custom_backend_module", "sh").text.split())
        settings = OmegaConf.to_container(settings.actor_rollout_ref.rollout.checkpoint_engine)
        self.config = CheckpointEngineConfig(**settings, engine_kwargs={"tensorcall": options})
        self.manager = CheckpointEngineManager(self.config, None, [])
        self.folder, self.started = folder, []
        self.start_actors()

    def start_actors(self):
        self.actors = [self._start(Actor, self.config, RANK=rank, WORLD_SIZE=2) for rank in range(2)]
        self.manager.actor_wg = RayWorkerGroup(
            worker_handles=self.actors, ray_cls_with_init=RayClassWithInitArgs(ray.remote(Actor))
        )

    def add_replica(self):
        config = RolloutConfig(name="vllm", checkpoint_engine=self.config)
        store = f"file://{self.folder}/{len(self.started)}"
        worker = self._start(
            CheckpointEngineWorker, config, None, Recorder(), RANK=0, WORLD_SIZE=1, DIST_INIT_METHOD=store
        )
        self.manager.add_replicas([replica := AsyncMock(workers=[worker])])
        return replica

    def update(self, step, global_steps=None):
        results(actor.train(step) for actor in self.actors)
        self.manager.update_weights(global_steps)
        for replica in self.manager.replicas:
            assert loaded_by(replica) == bits(weights_at(step))
        assert not any(results(actor.run(lambda actor: list(actor.weights)) for actor in self.actors))

    def connect(self):
        workers = [replica.workers[0] for replica in self.manager.replicas]
        rollout = RayClassWithInitArgs(ray.remote(CheckpointEngineWorker))
        self.manager.build_process_group(RayWorkerGroup(worker_handles=workers, ray_cls_with_init=rollout))
        return workers

    def _start(self, make, *args, **variables):
        self.started.append(Remote(make, *args, MASTER_ADDR="127.0.0.1", MASTER_PORT=1, **variables))
        return self.started[-1]


def loaded_by(replica):
    return replica.workers[0].run(lambda worker: worker.server_adapter.loaded).result()


def traffic_of(replica):
    return replica.workers[0].run(lambda each: received_bytes(each.checkpoint_engine._member.agent)).result()


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "get", results)
    jobs = []
    yield lambda **options: jobs.append(Job(tmp_path, **options)) or jobs[-1]
    for process in jobs[0].started:
        process.kill()


@pytest.mark.parametrize("keep_copy", [False, True])
def test_each_update_arrives_bit_for_bit_and_a_copy_saves_most_of_its_bytes(start, keep_copy):
    job = start(keep_copy=keep_copy)
    replica, _ = job.add_replica(), job.add_replica()
    job.update(0, global_steps=0)
    job.update(1, global_steps=0)
    before = traffic_of(replica)
    job.update(2)
    share = (traffic_of(replica) - before) / MODEL_BYTES
    assert 0 < share < 0.05 if keep_copy else share >= 1


def test_replicas_and_the_actor_come_and_go(start):
    job = start(keep_copy=True)
    killed, frozen, _ = (job.add_replica() for _ in range(3))
    job.update(1)
    killed.workers[0].kill()
    os.kill(frozen.workers[0].process.pid, signal.SIGSTOP)
    job.manager.remove_replicas([killed, frozen])
    job.update(2)
    job.add_replica()
    job.update(3)
    for actor in job.actors:
        actor.kill()
    job.start_actors()
    job.update(4)


def test_a_worker_waits_for_the_new_version_until_the_actor_dies(start):
    job = start()
    replica, master = job.add_replica(), job.actors[0]
    job.update(1)

    def waiters(actor):
        return len(actor.checkpoint_engine._member.published._waiting)

    def waiting_update():
        (worker,) = job.connect()
        update = worker.update_weights()
        eventually(lambda: master.run(waiters).result() == 1)
        return update

    update = waiting_update()
    results([master.train(2), master.update_weights(), update])
    assert loaded_by(replica) == bits(weights_at(2))

    update = waiting_update()
    metadata = master.execute_checkpoint_engine("prepare").result()
    master.kill()
    with pytest.raises(RuntimeError, match="PeerLostError"):
        update.result()

    def join_late(_):
        CheckpointEngineRegistry.new("tensorcall", bucket_size=1, timeout=0.1).init_process_group(**metadata)

    with pytest.raises(RuntimeError, match="TimeoutError"):
        replica.workers[0].run(join_late).result()


def test_workers_learn_why_the_actor_could_not_publish(start):
    job = start()
    job.add_replica()
    (worker,), master = job.connect(), job.actors[0]
    master.train(1, lambda pairs: iter([("bad", "no tensor"), *pairs])).result()
    for update in worker.update_weights(), master.update_weights():
        with pytest.raises(RuntimeError, match="'bad' must be a dense tensor"):
            update.result()
    # The other ranks may be in a collective for each of the rest.
    assert master.run(lambda actor: list(actor.weights)).result() == []
    job.update(2)
