"""The trainer's side."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from vllm.distributed.weight_transfer.base import (
    TrainerInitInfo,
    TrainerWeightTransferEngine,
    VLLMWeightSyncClient,
    WeightSource,
)

from .._errors import UsageError
from .._plug_ins import BACKEND, DEFAULT_TIMEOUT, Arrivals, Stage, taken_in_full
from ..training import ModelSync
from ._shards import Shards
from ._worker import InitInfo, UpdateInfo


@dataclass
class ModelSyncTrainerInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """The settings of the trainer's side. They are the same on every trainer rank, except for `rank`."""

    backend: ClassVar[str] = BACKEND

    master_address: str
    """The host of the trainer's rank 0."""
    master_port: int
    """A free port there."""
    keep_copy: bool = False
    """Each worker keeps the whole model in host memory, so that only changes travel."""
    timeout: float = DEFAULT_TIMEOUT
    """Seconds for joining, for another rank to publish, for the workers to load, and for each silence."""


class _Member:
    """A trainer rank's place in the group."""

    def __init__(self, info: InitInfo, rank: int) -> None:
        self.agent = info.agent(rank)
        self.arrivals = Arrivals(self.agent)
        self.published = Stage(self.agent, "published")
        self.loaded = Stage(self.agent, "loaded")
        self.sync = ModelSync(self.agent, server=info.servers)
        self.agent.join()


class ModelSyncTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """The trainer's side of the backend. Each rank publishes its own shards, and only then does rank 0 have
    the workers stop and fetch them."""

    init_info_cls = ModelSyncTrainerInitInfo

    def __init__(
        self, init_info: ModelSyncTrainerInitInfo, *, client: VLLMWeightSyncClient, source: WeightSource
    ) -> None:
        super().__init__(client=client, source=source, is_sender=init_info.is_sender, rank=init_info.rank)
        self._shards = Shards(source, self.rank)
        self._info = InitInfo(
            init_info.master_address,
            init_info.master_port,
            self._shards.servers,
            init_info.keep_copy,
            init_info.timeout,
        )
        self._is_server = self.rank in self._shards.servers
        self._others = [rank for rank in self._shards.servers if rank != 0]
        self._version = 0
        self._is_shut_down = False
        self._member = _Member(self._info, self.rank) if self.is_sender or self._is_server else None

    @classmethod
    def trainer_init(
        cls,
        init_info: ModelSyncTrainerInitInfo,
        *,
        client: VLLMWeightSyncClient,
        source: WeightSource | None = None,
    ) -> ModelSyncTrainerEngine:
        """Makes the engine on a trainer rank. `source` is required."""
        if source is None:
            raise UsageError(f"the backend {BACKEND!r} needs a WeightSource")
        engine = cls(init_info, client=client, source=source)
        if engine._member and engine.is_sender:
            try:
                # The workers get the ranks that are left.
                deadline = time.monotonic() + init_info.timeout
                for rank in engine._others:
                    engine._member.arrivals.wait_for(rank, f"trainer rank {rank}", deadline)
                client.init_weight_transfer_engine(engine.worker_init_info)
            except BaseException:
                engine._member.agent.close()
                raise
        return engine

    @property
    def worker_init_info(self) -> dict[str, Any]:
        """The argument for `init_weight_transfer_engine` on a vLLM instance that starts later."""
        return asdict(self._info)

    def send_weights(self) -> None:
        """Publishes the current weights, and has the workers load them. Call it on every trainer rank."""
        if self._is_shut_down:
            raise UsageError("this weight transfer engine has been shut down")
        self._version += 1
        member, version = self._member, self._version
        if member is None:
            self._publish()
        elif self.is_sender:
            with member.loaded.passing(version):
                self._publish()
                for published in [member.published.passed_by(rank, version) for rank in self._others]:
                    published.result()
                self._update_workers(version)
        else:
            # Without this wait, the next version could replace one that the workers have yet to ask for.
            loaded = member.loaded.passed_by(0, version)
            self._publish()
            loaded.result()

    def shutdown(self) -> None:
        """Leaves the group. The engine cannot be used afterwards."""
        member, self._member, self._is_shut_down = self._member, None, True
        if member:
            member.published.close()
            member.loaded.close()
            member.agent.shutdown(self._info.timeout)

    def _update_workers(self, version: int) -> None:
        """A step that fails on one instance has begun on the others, which cannot serve until they have
        taken all three. A worker refuses the steps that follow one that it has missed."""
        failures = []
        for step in (
            self.client.start_weight_update,
            lambda: self.client.update_weights(asdict(UpdateInfo(version))),
            self.client.finish_weight_update,
        ):
            try:
                step()
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _publish(self) -> None:
        with torch.no_grad(), taken_in_full(self._shards.start_pass()) as pairs:
            if self._member and self._is_server:
                with self._member.published.passing(self._version):
                    self._member.sync.publish(self._shards.to_publish(pairs), version=self._version)
