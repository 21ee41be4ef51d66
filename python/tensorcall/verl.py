"""verl's checkpoint engine "tensorcall". Importing this module registers it, and needs the package verl."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterable
from typing import Any

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_id, get_device_name, get_torch_device

from ._errors import UsageError
from ._plug_ins import ANY_RANK, BACKEND, DEFAULT_TIMEOUT, Invitation, Stage, stream_of, taken_in_full
from .training import ModelSync

__all__ = ["ModelSyncEngine"]

Arguments = dict[str, list[Any]]


class _Member:
    """A place in the group, which it leaves when it is dropped."""

    def __init__(self, invitation: Invitation, rank: int, timeout: float) -> None:
        self.invitation = invitation
        self.agent = invitation.agent(rank, timeout)
        weakref.finalize(self, self.agent.close).atexit = False
        self.published = Stage(self.agent, "published")
        self.sync = ModelSync(self.agent)
        self.agent.join()


@CheckpointEngineRegistry.register(BACKEND)
class ModelSyncEngine(CheckpointEngine):  # type: ignore[misc]
    """The actor's rank 0 publishes each version, and waits for nobody. The rollout workers fetch it from that
    rank and from each other. Their group lasts from one update to the next, and replicas may come and go.

    Args:
        bucket_size: verl gives it to every engine. This one sizes its buckets by the model.
        keep_copy: Each rollout worker keeps the whole model in host memory, so that only changes travel.
        timeout: Seconds for joining, for the actor to publish, and for each silence in a transfer.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        keep_copy: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.is_master = is_master
        self._keep_copy = keep_copy
        self._timeout = timeout
        self._member: _Member | None = None
        # verl's `global_steps` cannot number the versions, since it may be None or 0, or come twice.
        self._version = 0

    def prepare(self) -> dict[str, Any]:
        if not self.is_master:
            return {}
        self._member = self._member or _Member(Invitation(), 0, self._timeout)
        return {"invitation": self._member.invitation, "last_version": self._version}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[Arguments, Arguments]:
        masters = [each for each in metadata[:actor_wg_world_size] if each]
        if len(masters) != 1:
            raise UsageError(f"one of the actor's engines must have is_master set, and {len(masters)} have")
        return {}, {key: [value] * rollout_world_size for key, value in masters[0].items()}

    def init_process_group(self, invitation: Invitation | None = None, last_version: int = 0) -> None:
        if invitation is None:
            return
        if not (self._member and self._member.invitation == invitation):
            self._member = None
            self._member = _Member(invitation, ANY_RANK, self._timeout)
        self._version = last_version

    def finalize(self) -> None:
        """There are no buffers to free, and the next update needs the group."""

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> None:
        # This blocks the loop, because the generator's collectives need this thread's device.
        with torch.no_grad(), taken_in_full(weights) as pairs:
            if self.is_master:
                member, version = self._begin_update()
                with member.published.passing(version):
                    member.sync.publish(pairs, version=version)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        member, version = self._begin_update()
        await member.published.passed_by(0, version)
        stream = await asyncio.to_thread(stream_of, member.sync, version, self._keep_copy)
        # verl's adapters pass tensors on to the inference server by the device's IPC handles.
        device = (
            torch.device(get_device_name(), get_device_id()) if get_torch_device().is_available() else "cpu"
        )
        while pair := await asyncio.to_thread(lambda: next(stream, None)):
            yield pair[0], pair[1].to(device)

    def _begin_update(self) -> tuple[_Member, int]:
        if self._member is None:
            raise UsageError(
                "this checkpoint engine has no group yet: call prepare and init_process_group first"
            )
        self._version += 1
        return self._member, self._version
