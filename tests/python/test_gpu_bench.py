"""What keeps the GPU benchmark honest. It needs no driver: test_gpu_bundle.py rehearses a whole run."""

import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import WAIT_LIMIT

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

from driver.programs import Case
from driver.rounds import Results
from driver.units import GIB, KIB, MIB
from gpu_transfer import transfer, trial, with_tensorcall
from gpu_transfer.contenders import CONTENDERS, Contender
from gpu_transfer.report import verdicts
from gpu_transfer.rounds import run_rounds


def judged(*figures):
    results = Results()
    for contender, setting, size, p50 in figures:
        results.rounds[Case("gpu", setting, contender, size)].append({"p50_us": p50})
    return [(each.value, each.met) for each in verdicts(results)]


@pytest.mark.parametrize(
    ("ours", "expected"),
    [(400, [(50, True), (20, True), (1.5, True)]), (800, [(25, False), (10, False), (0.75, False)])],
)
def test_the_rate_is_judged_against_the_copy_staging_and_the_peers_best_setting(ours, expected):
    others = [("floor_copy", "none", 200), ("host_staging", "staged", 8000)]
    others += [("torch_rpc", "slow", 9000), ("torch_rpc", "best", 600), ("tensorcall", "ipc", ours)]
    assert judged(*((name, setting, 256 * MIB, p50) for name, setting, p50 in others)) == expected


def test_a_hand_over_is_judged_by_its_slowest_size():
    times = {
        ("tensorcall_give", "given"): {4 * KIB: 40, MIB: 120, GIB: 40},
        ("tensorcall_share", "shared"): {4 * KIB: 40, MIB: 40, GIB: 50},
    }
    figures = [(*who, size, p50) for who, by_size in times.items() for size, p50 in by_size.items()]
    assert judged(*figures) == [(3, False), (1.25, True)]


def test_a_target_without_its_figures_is_not_judged():
    assert judged(("tensorcall", "ipc", 256 * MIB, 400), ("tensorcall_give", "given", GIB, 40)) == []


@pytest.fixture
def scripted(monkeypatch):
    """Makes trials of a contender whose setting says how it behaves."""

    @contextmanager
    def pair(setting, folder):
        yield setting
        assert setting != "wrong_path", "it took another path"

    def measure(setting, size, seconds):
        if setting == "hangs":
            signal.pause()
        if setting == "dies":
            os.write(2, b"last words")
            os.kill(os.getpid(), signal.SIGKILL)
        return {"p50_us": len(setting)}

    monkeypatch.setitem(CONTENDERS, "scripted", Contender("scripted", ()))
    monkeypatch.setitem(sys.modules, "gpu_transfer.scripted", SimpleNamespace(pair=pair))
    monkeypatch.setattr(trial, "measure", measure)
    return lambda setting, wait_limit_s=WAIT_LIMIT: trial.Trial("scripted", setting, (8,), 0, wait_limit_s)


def rounds_by_setting(results):
    return {case.transport: len(rounds) for case, rounds in results.rounds.items()}


def test_a_trial_that_hangs_or_fails_is_reported_and_the_others_go_on(scripted):
    trials = [scripted("hangs", wait_limit_s=0.2), scripted("dies"), scripted("wrong_path"), scripted("fine")]
    results, rounds = run_rounds(trials, rounds=2, limit_s=10 * WAIT_LIMIT)
    assert (rounds, rounds_by_setting(results)) == (2, {"fine": 2})
    assert "it hung" in results.failures["hangs/scripted"]
    assert results.failures["dies/scripted"] == "it failed while sending 8 bytes\nlast words"
    assert "checking the path" in results.failures["wrong_path/scripted"]


def test_the_limit_ends_a_run_without_blaming_the_trial(scripted):
    results, rounds = run_rounds([scripted("hangs")], rounds=3, limit_s=0.1)
    assert (rounds, results.failures) == (0, {})


def test_only_the_two_fastest_settings_get_more_rounds(scripted):
    results, _ = run_rounds([scripted("slowest"), scripted("a"), scripted("bb")], 3, 10 * WAIT_LIMIT)
    assert rounds_by_setting(results) == {"slowest": 1, "a": 3, "bb": 3}


class Disguised(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize(
    "arrive",
    [
        lambda tensor: tensor,
        lambda tensor: tensor[:-1].as_subclass(Disguised),
        lambda tensor: tensor.roll(MIB).as_subclass(Disguised),
        lambda tensor: torch.cat([tensor[:-1], ~tensor[-1:]]).as_subclass(Disguised),
    ],
    ids=["on the CPU", "short", "a chunk out of place", "the last byte"],
)
def test_a_tensor_that_arrives_changed_is_refused(arrive):
    def check(arrive):
        sender = transfer.Sender(lambda handler, tensor, *rest: handler(arrive(tensor), *rest))
        transfer.check(sender, torch.empty(5 * MIB, dtype=torch.uint8))

    check(lambda tensor: tensor.as_subclass(Disguised))
    with pytest.raises(RuntimeError, match="did not arrive intact"):
        check(arrive)


def test_one_tensor_on_another_path_is_refused():
    def stats(**counts):
        return SimpleNamespace(transport="shm", refusals={}, sent=SimpleNamespace(cuda_tensors=counts))

    with_tensorcall.check_path(stats(ipc=0, given=9), "given")
    with pytest.raises(RuntimeError, match="'ipc': 1"):
        with_tensorcall.check_path(stats(ipc=1, given=9), "given")
