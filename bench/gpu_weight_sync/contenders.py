"""Who takes part. Each has an object in the publisher's process, and one in the receiver's."""

import contextlib
import pickle
import time
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing  # It teaches ForkingPickler to send a tensor as a handle.
from driver.programs import Counters

import tensorcall as tc
from gpu_weight_sync.model import Model, Weights
from tensorcall.training import ModelSync

PUBLISHER, RECEIVER = 0, 1
LIVE = "model_sync_live"
CALL = "plain_call"


@dataclass(frozen=True)
class Meeting:
    rank: int
    port: int
    token: str


def copy(weights: Weights, model: Model) -> None:
    torch._foreach_copy_(list(model.weights.values()), list(weights.values()))
    # Handles must stay open until then.
    model.synchronize()


class Contender:
    # Another project's, so its failure is not the run's.
    is_peer = False

    def __init__(self, model: Model, meeting: Meeting) -> None:
        self.model = model

    def publish(self) -> bytes:
        """Returns what the receiver has to be told."""
        return b""

    def finish(self) -> None:
        """On the publisher, once the receiver has the weights."""

    def receive(self, message: bytes) -> Counters:
        """It may leave work queued on the GPU. Without `pause_us`, the model counts as paused throughout."""
        raise NotImplementedError

    def pool_bytes(self) -> int:
        """GPU memory that PyTorch does not count."""
        return 0

    def counters(self) -> Counters:
        """The receiver's, since the last call."""
        return {}


class Pull(Contender):
    def __init__(self, model: Model, meeting: Meeting) -> None:
        super().__init__(model, meeting)
        self.agent = tc.ProcessGroupAgent(
            rank=meeting.rank,
            world_size=2,
            master_addr="127.0.0.1",
            rendezvous_port=meeting.port,
            token=meeting.token,
        )
        self.sync = ModelSync(self.agent)
        self.agent.join()
        self.received = 0

    def publish(self) -> bytes:
        self.sync.publish(self.model.weights)
        return b""

    def receive(self, message: bytes) -> Counters:
        self.sync.pull(into=self.model.weights)
        return {}

    def pool_bytes(self) -> int:
        return self.agent.stats().cuda_pool_bytes

    def counters(self) -> Counters:
        before, self.received = self.received, self.agent.stats(PUBLISHER).received.wire_bytes
        return {"sent_bytes": self.received - before}


class Prefetch(Pull):
    def receive(self, message: bytes) -> Counters:
        fetched = self.sync.prefetch(self.model.weights)
        start = time.perf_counter()
        fetched.apply()
        self.model.synchronize()
        return {"pause_us": 1e6 * (time.perf_counter() - start)}


class Live(Pull):
    """The weights go from GPU memory to GPU memory, and the publisher makes no copy on the host."""

    def publish(self) -> bytes:
        self.block = contextlib.ExitStack()
        self.block.enter_context(self.sync.publish_live(self.model.weights, keep=False))
        return b""

    def finish(self) -> None:
        self.block.close()


class Call(Pull):
    """A plain call returns the publisher's tensors, and the receiver copies what it gets into its own."""

    def __init__(self, model: Model, meeting: Meeting) -> None:
        super().__init__(model, meeting)
        self.agent.serve(lambda: model.weights, name="weights", serial=True)
        self.agent.barrier()

    def publish(self) -> bytes:
        return b""

    def receive(self, message: bytes) -> Counters:
        copy(self.agent.call(PUBLISHER, "weights"), self.model)
        return {}


class Handles(Contender):
    """The receiver opens the publisher's tensors for each version, and copies from them."""

    is_peer = True

    def publish(self) -> bytes:
        return bytes(ForkingPickler.dumps(self.model.weights))

    def receive(self, message: bytes) -> Counters:
        copy(pickle.loads(message), self.model)
        return {}


class KeptHandles(Handles):
    """The handles are sent and opened once."""

    def __init__(self, model: Model, meeting: Meeting) -> None:
        super().__init__(model, meeting)
        self.shared: Weights = {}

    def publish(self) -> bytes:
        message = b"" if self.shared else super().publish()
        self.shared = self.model.weights
        return message

    def receive(self, message: bytes) -> Counters:
        self.shared = self.shared or pickle.loads(message)
        copy(self.shared, self.model)
        return {}


# The peers come last, so that their hangs cannot use up the time before the others have figures.
CONTENDERS: dict[str, type[Contender]] = {
    LIVE: Live,
    "model_sync": Pull,
    "model_sync_prefetch": Prefetch,
    CALL: Call,
    "torch_handles": Handles,
    "torch_handles_kept": KeptHandles,
}
