"""What keeps the benchmark of weight sync honest, on the CPU. test_gpu_bundle.py rehearses a whole run."""

import sys
import time
from pathlib import Path

import pytest
import torch
from support import WAIT_LIMIT

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

from driver.programs import ProgramError
from gpu_weight_sync.contenders import CONTENDERS, LIVE, Handles
from gpu_weight_sync.model import Versions
from gpu_weight_sync.report import verdicts
from gpu_weight_sync.trial import FLOOR, Trial

SIZE = 100_000


def run(contender):
    scale = 3 if contender in (FLOOR, LIVE, "careless") else 1
    return Trial(contender, 7, Versions(SIZE), 2, "cpu", scale).run(time.monotonic() + WAIT_LIMIT)


@pytest.mark.parametrize(("kind", "share"), [("first", 0), ("step", 0.02), ("full", 1)])
def test_a_version_changes_the_share_of_the_elements_that_it_says(kind, share):
    versions = Versions(SIZE)
    before = versions.bits.copy()
    versions.advance(kind)
    assert (versions.bits != before).mean() == share


@pytest.mark.parametrize("contender", [FLOOR, *CONTENDERS])
def test_a_contender_brings_every_version(contender):
    figures = run(contender)
    assert list(figures) == ["first", "step", "full"]
    if contender in ("model_sync", "model_sync_prefetch"):
        assert figures["step"]["sent_bytes"] < SIZE / 10 < SIZE <= figures["full"]["sent_bytes"]


def test_one_wrong_bit_fails_a_trial(monkeypatch):
    class Careless(Handles):
        def receive(self, message):
            counters = super().receive(message)
            self.model.weights["layers.6.weight"].view(torch.int16)[-1] ^= 1
            return counters

    monkeypatch.setitem(CONTENDERS, "careless", Careless)
    # The children's errors are to go to their log, and not to pytest.
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    with pytest.raises(ProgramError, match=r"layers\.6\.weight is not the publisher's"):
        run("careless")


def test_the_targets_are_judged_against_the_copy_the_fewest_tensors_and_the_models_size():
    def row(full, step, peak=0):
        times = {"first": 9999, "full": full, "step": step}
        return {kind: {"total_us": took, "receiver_peak_bytes": peak} for kind, took in times.items()}

    figures = {
        (FLOOR, 1): row(100, 100),
        (f"{FLOOR} x16", 1): row(1600, 1600),
        (LIVE, 300): row(400, 1),
        (LIVE, 9216): row(1, 1),
        (f"{LIVE} x16", 300): row(3200, 1),
        ("model_sync", 300): row(400, 200, peak=100),
        ("model_sync", 9216): row(500, 400, peak=350),
        ("torch_handles", 300): row(1, 1, peak=999),
    }
    judged = [(each.value, each.met) for each in verdicts(figures, 1000)]
    assert judged == [(25, False), (50, True), (1.25, True), (2, False), (0.35, False)]
    assert list(verdicts({(FLOOR, 1): row(100, 100)}, 1000)) == []
