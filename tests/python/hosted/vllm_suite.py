"""vLLM's own plug-in loader, factories, worker, reloading and Llama, in several processes. Its servers and
executors do not run: a client sends each request to the workers, as JSON."""

import json
import os
import shlex
import signal
import sys
from functools import cached_property
from types import SimpleNamespace

import pytest
import tomllib
import torch
import transformers
import vllm_on_cpu
from manual import ROOT, snippet
from processes import Remote, bits, forking, received_bytes, results
from support import meeting
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from vllm.distributed.weight_transfer import (
    ModuleSource,
    ParamMeta,
    WeightSource,
    WeightTransferTrainerFactory,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

LLAMA = transformers.LlamaConfig(
    architectures=["LlamaForCausalLM"],
    dtype="bfloat16",
    vocab_size=1024,
    hidden_size=256,
    intermediate_size=1024,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
)
POLICY = transformers.LlamaForCausalLM(LLAMA).bfloat16()
MODEL_BYTES = sum(each.nbytes for each in POLICY.parameters())


def weights_at(step):
    """Each step changes 1% of the elements."""
    weights = {name: each.detach().clone() for name, each in POLICY.named_parameters()}
    for each in weights.values():
        each.view(torch.int16).view(-1)[::100] += step
    return weights


def as_loaded(weights, rank, size):
    """What a tensor-parallel rank should hold, worked out without vLLM."""
    fused = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
    fused |= {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}
    parts = {}
    for name, whole in weights.items():
        kind = name.split(".")[-2]
        part = whole if "norm" in kind else whole.chunk(size, int(kind in ("o_proj", "down_proj")))[rank]
        parts.setdefault(name.replace(kind, fused.get(kind, kind)), []).append(part)
    return bits(sorted((name, torch.cat(each)) for name, each in parts.items()))


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """By the number of workers. Making them loads the plug-ins, here by pyproject.toml's entry point."""
    folder = tmp_path_factory.mktemp("vllm")
    LLAMA.save_pretrained(folder)
    group = "vllm.general_plugins"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    entry = project["entry-points"][group]["tensorcall"]
    (installed := folder / "entry-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: entry\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\ntensorcall = {entry}\n")
    sys.path.append(str(folder))
    os.environ["VLLM_PLUGINS"] = "tensorcall"

    flags = shlex.split(snippet("plug-ins", "vllm serve", "sh").text)[3:]
    parser = FlexibleArgumentParser()
    parser.add_argument("--weight-transfer-config", type=json.loads)
    options = vars(parser.parse_args(flags))
    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "enforce_eager": True}
    configs = {
        size: EngineArgs(
            str(folder), tensor_parallel_size=size, distributed_executor_backend="mp", **options
        ).create_engine_config()
        for size in (1, 2)
    }
    assert "tensorcall.vllm" in sys.modules
    assert "tensorcall.vllm._worker" not in sys.modules
    return configs


class Client:
    """The trainer's side of the control plane. The test's own process passes the requests on."""

    def __init__(self, pipe):
        self._pipe = pipe

    def __getattr__(self, method):
        def request(*args):
            self._pipe.send(json.dumps([method, args]))
            if error := self._pipe.recv():
                raise RuntimeError(error)

        return request


class Stages(WeightSource):
    """Pipeline parallelism, with only `iter_full`. Rank 1 holds no first copy of anything."""

    def __init__(self, rank):
        self.rank, self.weights = rank, weights_at(0)

    @cached_property
    def metadata(self):
        return [
            ParamMeta(name, each.dtype, each.shape, owners=(2,) if "layers.1" in name else (0, 1))
            for name, each in self.weights.items()
        ]

    def iter_full(self):
        return ((name, self.weights[name]) for name in self.owned_names(self.rank) if name in self.weights)


class Trainer:
    def __init__(self, rank, pipe):
        self.rank, self.client = rank, Client(pipe)

    def shard(self, store, mesh_shape, placements):
        size = torch.Size(mesh_shape).numel()
        torch.distributed.init_process_group("gloo", store, rank=self.rank, world_size=size)
        mesh = init_device_mesh("cpu", mesh_shape)
        self.place = lambda whole: distribute_tensor(whole, mesh, placements(whole), src_data_rank=None)

    def train(self, step):
        weights = weights_at(step)
        if isinstance(getattr(self, "source", None), Stages):
            self.source.weights = weights
            return
        place = getattr(self, "place", lambda whole: whole)
        self.model = getattr(self, "model", None) or SimpleNamespace()
        self.model.named_parameters = {name: place(each) for name, each in weights.items()}.items

    def start(self, port, staged=False, **options):
        from tensorcall.vllm import ModelSyncTrainerInitInfo

        self.train(0)
        self.source = Stages(self.rank) if staged else ModuleSource(self.model)
        info = ModelSyncTrainerInitInfo("127.0.0.1", port, rank=self.rank, **options)
        self.engine = WeightTransferTrainerFactory.trainer_init(info, client=self.client, source=self.source)

    def send(self):
        self.engine.send_weights()


class Job:
    def __init__(self, configs, folder):
        self.configs, self.folder = configs, folder
        self.started, self.instances = [], []
        self.requests, self.theirs = forking.Pipe()

    def add_instance(self, size):
        store = f"file://{self.folder}/{len(self.started)}"
        config = self.configs[size]
        workers = [Remote(vllm_on_cpu.start_worker, config, rank, store, RANK=rank) for rank in range(size)]
        self.started += workers
        self.instances.append(workers)
        return workers

    def add_trainers(self, size):
        self.trainers = [
            Remote(Trainer, rank, self.theirs, RANK=rank, WORLD_SIZE=size) for rank in range(size)
        ]
        self.started += self.trainers

    def on_trainers(self, function):
        """Serves the client until every rank has returned, and gives their futures."""
        futures = [trainer.run(function) for trainer in self.trainers]
        while not all(future.done() for future in futures):
            if self.requests.poll(0.005):
                method, args = json.loads(self.requests.recv())
                calls = [getattr(each, method)(*args) for workers in self.instances for each in workers]
                self.requests.send("".join(str(call.exception() or "") for call in calls))
        return futures

    def connect(self, **options):
        port = meeting()["master_port"]
        results(self.on_trainers(lambda trainer: trainer.start(port, **options)))

    def update(self, step):
        results(self.on_trainers(lambda trainer: (trainer.train(step), trainer.send())))
        self.check(step)

    def check(self, step):
        for workers in self.instances:
            for rank, worker in enumerate(workers):
                held = worker.run(lambda worker: bits(sorted(worker.get_model().named_parameters())))
                assert held.result() == as_loaded(weights_at(step), rank, len(workers))


def traffic_of(worker):
    return worker.run(lambda worker: received_bytes(worker.weight_transfer_engine._joined[0])).result()


@pytest.fixture
def job(configs, tmp_path):
    job = Job(configs, tmp_path)
    yield job
    for process in job.started:
        process.kill()


@pytest.mark.parametrize(
    ("mesh_shape", "placements", "keep_copy"),
    [
        ((3,), lambda whole: [Shard(0)], True),
        ((2, 2), lambda whole: [Replicate() if whole.ndim == 1 else Shard(0), Shard(whole.ndim - 1)], False),
    ],
    ids=["uneven shards and a copy", "two axes"],
)
def test_a_trainers_shards_reach_tensor_parallel_workers_bit_for_bit(job, mesh_shape, placements, keep_copy):
    worker, _ = job.add_instance(2)
    job.add_trainers(torch.Size(mesh_shape).numel())
    store = f"file://{job.folder}/trainers"
    results(trainer.shard(store, mesh_shape, placements) for trainer in job.trainers)
    job.connect(keep_copy=keep_copy)
    job.update(0)
    before = traffic_of(worker)
    job.update(1)
    share = (traffic_of(worker) - before) / MODEL_BYTES
    assert 0 < share < 0.05 if keep_copy else share >= 1
    results(job.on_trainers(lambda trainer: trainer.engine.shutdown()))


@pytest.mark.parametrize("rows", [1, 2, 5, 7, 12])
def test_two_axes_may_split_one_dimension_and_leave_ranks_with_nothing(rows):
    from vllm.distributed.weight_transfer import Shard

    from tensorcall.vllm._shards import _parts_of

    owners = (5, 4, 3, 2, 1, 0)
    meta = ParamMeta("w", torch.int64, (rows,), owners=owners, mesh_shape=(2, 3), placements=[Shard(0)] * 2)
    assert _parts_of(meta) == {
        owners[3 * outer + inner]: ((int(part[0]),), (len(part),))
        for outer, half in enumerate(torch.arange(rows).chunk(2))
        for inner, part in enumerate(half.chunk(3))
    }


def test_stages_that_are_out_of_step_and_instances_that_come_and_go(job):
    (killed,), (frozen,), _ = (job.add_instance(1) for _ in range(3))
    job.add_trainers(3)
    job.connect(staged=True, keep_copy=True)
    results(job.on_trainers(lambda trainer: [(trainer.train(step), trainer.send()) for step in range(4)]))
    job.check(3)

    killed.kill()
    first, *_ = job.on_trainers(lambda trainer: (trainer.train(7), trainer.send()))
    assert first.exception()
    del job.instances[0]
    job.check(7)

    os.kill(frozen.process.pid, signal.SIGSTOP)
    del job.instances[0]
    (late,) = job.add_instance(1)
    with pytest.raises(RuntimeError, match="has no trainer"):
        late.start_weight_update().result()
    info = job.trainers[0].run(lambda trainer: trainer.engine.worker_init_info).result()
    late.init_weight_transfer_engine(info).result()
    job.update(4)

    # The last stage leaves a parameter out. Both publishers say so, and no worker is disturbed.
    job.trainers[2].run(
        lambda trainer: trainer.source.weights.pop("model.layers.1.mlp.up_proj.weight")
    ).result()
    first, _, last = job.on_trainers(Trainer.send)
    for rank in first, last:
        with pytest.raises(RuntimeError, match=r"up_proj\.weight', which it does not yield"):
            rank.result()
    job.check(4)
    job.update(5)

    late.start_weight_update().result()
    with pytest.raises(RuntimeError, match="is for version 1, but the trainer has version 8"):
        late.update_weights({"version": 1}).result()
    late.start_weight_update().result()
    with pytest.raises(RuntimeError, match="has received no weights"):
        late.finish_weight_update().result()


def test_the_manuals_trainer_works_and_can_be_replaced(job):
    job.add_instance(1)
    text = snippet("plug-ins", "ModelSyncTrainerInitInfo", "py").text.replace("trainer0", "127.0.0.1")

    def run(trainer, step):
        trainer.train(step)
        names = {"rank": 0, "client": trainer.client, "model": trainer.model}
        exec(text.replace("29700", str(meeting()["master_port"])), names)
        names["trainer"].shutdown()

    job.add_trainers(1)
    for step in 1, 2:
        results(job.on_trainers(lambda trainer, step=step: run(trainer, step)))
        job.check(step)
