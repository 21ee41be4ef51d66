"""The side of a vLLM worker."""

from dataclasses import dataclass

import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from .._agent import ProcessGroupAgent
from .._errors import UsageError
from .._plug_ins import ANY_RANK, make_agent, stream_of
from ..training import ModelSync


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    """It may come over plain HTTP, so it has neither the token nor other options of the agent."""

    master_address: str
    master_port: int
    servers: list[int]
    keep_copy: bool
    timeout: float

    def agent(self, rank: int) -> ProcessGroupAgent:
        port = self.master_port
        return make_agent(
            rank, self.timeout, master_addr=self.master_address, master_port=port, rendezvous_port=port
        )


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int


class ModelSyncEngine(WeightTransferEngine):  # type: ignore[misc]
    """The worker's side of the backend. It passes each version to the model's `load_weights` as if it were a
    checkpoint: whole tensors in host memory, from which the loaders copy this worker's part to its device."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    _joined: tuple[ProcessGroupAgent, ModelSync, InitInfo] | None = None
    _has_loaded = False

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self.shutdown()
        agent = init_info.agent(ANY_RANK)
        sync = ModelSync(agent, server=init_info.servers)
        agent.join()
        self._joined = agent, sync, init_info

    def start_weight_update(self) -> None:
        from vllm.model_executor.model_loader.reload import start_reload

        # Once the reload has begun, the model cannot run until an update has succeeded.
        self._require_trainer()
        self._has_loaded = False
        start_reload(self.model)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        _, sync, init_info = self._require_trainer()
        with torch.no_grad():
            self.model.load_weights(stream_of(sync, update_info.version, init_info.keep_copy))
        self._has_loaded = True

    def finish_weight_update(self) -> None:
        from vllm.model_executor.model_loader.reload import finish_reload

        if not self._has_loaded:
            raise UsageError("this worker has received no weights since start_weight_update")
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if self._joined:
            self._joined[0].close()
        self._joined = None

    def _require_trainer(self) -> tuple[ProcessGroupAgent, ModelSync, InitInfo]:
        if self._joined is None:
            raise UsageError("this worker has no trainer: call init_weight_transfer_engine first")
        return self._joined
