"""Measures one contender with one number of tensors, in fresh processes."""

import multiprocessing
import secrets
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from driver.programs import Counters
from gpu_transfer.children import watched
from python_echo.processes import Tell, forked, reserved_port

from gpu_weight_sync.contenders import CONTENDERS, PUBLISHER, RECEIVER, Meeting
from gpu_weight_sync.model import KINDS, Model, Versions

# A plain copy of one tensor with all the bytes, within one process.
FLOOR = "floor_copy"
# Starting, or one version with its check, takes a few seconds at most.
STEP_TIMEOUT_S = 30


@dataclass(frozen=True)
class Trial:
    contender: str
    tensors: int
    versions: Versions
    repeats: int
    device: str = "cuda"
    # The model is this many times as large, so that fixed costs count for as little as in a real one.
    scale: int = 1

    def __str__(self) -> str:
        return self.name if self.contender == FLOOR else f"{self.name} with {self.tensors} tensors"

    @property
    def name(self) -> str:
        return self.contender if self.scale == 1 else f"{self.contender} x{self.scale}"

    @property
    def kinds(self) -> list[str]:
        return ["first", *["step", "full"] * self.repeats]

    def run(self, deadline: float) -> dict[str, Counters]:
        """Returns each kind's median times, and its most bytes."""
        with watched(self.measure, STEP_TIMEOUT_S, deadline) as answer:
            samples = [(kind, answer(f"syncing a {kind} version")) for kind in self.kinds]
        return {kind: summary([counters for each, counters in samples if each == kind]) for kind in KINDS}

    def measure(self, folder: Path, tell: Tell) -> None:
        for counters in self.copy() if self.contender == FLOOR else self.publish():
            tell(counters)

    def copy(self) -> Iterator[Counters]:
        source, target = (Model(self.versions, 1, self.device, self.scale) for _ in range(2))
        (old,), (new,) = target.weights.values(), source.weights.values()
        for kind in self.kinds:
            self.versions.advance(kind)
            source.load()
            source.synchronize()
            start = time.perf_counter()
            old.copy_(new)
            target.synchronize()
            took = 1e6 * (time.perf_counter() - start)
            target.check()
            yield {"total_us": took}

    def publish(self) -> Iterator[Counters]:
        here, there = multiprocessing.Pipe()
        token = secrets.token_hex()
        with reserved_port() as port, forked(lambda _: self.receive(there, Meeting(RECEIVER, port, token))):
            there.close()
            model = Model(self.versions, self.tensors, self.device, self.scale)
            contender = CONTENDERS[self.contender](model, Meeting(PUBLISHER, port, token))
            for kind in self.kinds:
                self.versions.advance(kind)
                model.load()
                model.synchronize()
                model.reset_peak()
                here.recv()  # The receiver is ready.
                start = time.perf_counter()
                message = contender.publish()
                published = time.perf_counter()
                here.send_bytes(message)
                here.recv()  # It has the weights.
                contender.finish()
                end = time.perf_counter()
                theirs = here.recv()
                times = {"total_us": 1e6 * (end - start), "publish_us": 1e6 * (published - start)}
                yield times | {"publisher_peak_bytes": model.peak() + contender.pool_bytes()} | theirs

    def receive(self, publisher: "Connection[Any, Any]", meeting: Meeting) -> None:
        model = Model(self.versions, self.tensors, self.device, self.scale)
        contender = CONTENDERS[self.contender](model, meeting)
        for kind in self.kinds:
            self.versions.advance(kind)
            model.reset_peak()
            publisher.send("ready")
            message = publisher.recv_bytes()
            start = time.perf_counter()
            counters = contender.receive(message)
            model.synchronize()
            took = 1e6 * (time.perf_counter() - start)
            publisher.send("done")
            counters = {
                "pause_us": took,
                "receiver_peak_bytes": model.peak() + contender.pool_bytes(),
            } | counters
            model.check()
            publisher.send(counters | contender.counters())


def summary(samples: list[Counters]) -> Counters:
    return {
        name: (statistics.median if name.endswith("_us") else max)([each[name] for each in samples])
        for name in samples[0]
    }
