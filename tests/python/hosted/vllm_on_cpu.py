"""vLLM's worker and its Llama, without a GPU. The wheel has no kernels for the CPU, so the model loads and
reloads but cannot run."""

import os
from types import SimpleNamespace

os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class NoKernels(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, *args, **keywords):
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def import_kernels(cls):
        pass


vllm.platforms.current_platform = NoKernels()
# vLLM's own build for the CPU does the same.
torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *args: None

from vllm import ModelRegistry  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed.weight_transfer import WeightTransferEngineFactory  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.model_executor.models.llama import LlamaForCausalLM  # noqa: E402
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment  # noqa: E402

# Otherwise vLLM starts a process to inspect the class.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


class WorkerWithoutRunner(Worker):
    def _validate_triton(self):
        pass


def start_worker(config, rank, store):
    """What `init_device` and `load_model` do, apart from the device and the model runner."""
    with set_current_vllm_config(config):
        worker = WorkerWithoutRunner(config, rank, rank, store)
        config.parallel_config.rank = rank
        init_worker_distributed_environment(config, rank, store, rank, "gloo")
        model = get_model(vllm_config=config)
        worker.model_runner = SimpleNamespace(
            get_model=lambda: model, on_target_weights_replaced=lambda: None
        )
        worker.weight_transfer_engine = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, torch.device("cpu"), model
        )
    return worker
