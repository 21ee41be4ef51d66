"""The Python sections of ./dev bench, and the checks that keep them honest."""

import json
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"
sys.path.insert(0, str(BENCH))

from driver.plot import draw  # noqa: E402
from driver.programs import Case  # noqa: E402
from driver.rounds import Progress, Results, measure, schedule  # noqa: E402
from driver.targets import verdicts  # noqa: E402
from python_echo import echo, step  # noqa: E402

LAYOUT = [("weight", "float32", [3, 2]), ("steps", "int64", [])]


def test_a_run_compares_tensorcall_with_torch_rpc(tmp_path):
    flags = "--sections python --only tensorcall*,drop_in,uv+basic/torch_rpc --bytes 8 --rounds 1"
    command = [sys.executable, BENCH / "run", *flags.split(), "--seconds=0.01", "--python", sys.executable]
    done = subprocess.run([*command, "--bin", tmp_path / "bin"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    records = list(map(json.loads, (tmp_path / "bench.jsonl").read_text().splitlines()))
    echoes, steps, samples = (
        {each["contender"]: each["p50_us"] for each in records if each["section"] == section}
        for section in ("python_echo", "python_step", "python_replay")
    )
    assert list(echoes) == ["tensorcall", "tensorcall_tcp", "drop_in", "torch_rpc"]
    assert [each["value"] for each in records if each["section"] == "target"] == [
        echoes["torch_rpc"] / echoes["tensorcall"],
        echoes["torch_rpc"] / echoes["drop_in"],
        steps["torch_rpc"] / steps["drop_in"],
        samples["torch_rpc"] / samples["drop_in"],
    ]


def test_the_sparse_step_learns_alike_with_every_contender(tmp_path):
    flags = "--sections sparse --only module/*,uv+cma/*,distinct/* --rows 1000 --rounds 1 --seconds 0.001"
    command = [sys.executable, BENCH / "run", *flags.split(), "--python", sys.executable]
    done = subprocess.run([*command, "--bin", tmp_path / "bin"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    *cases, target = map(json.loads, (tmp_path / "bench.jsonl").read_text().splitlines())
    rates = {each["contender"]: each["steps_per_s"] for each in cases}
    assert target["value"] == pytest.approx(rates["tensorcall"] / max(rates["gloo"], rates["torch_rpc"]))


class Scripted:
    def __init__(self, contender, setting, times):
        self.result = Case("python_echo", setting, contender, 8)
        self.times = times

    def run(self, seconds):
        return {"p50_us": self.times.pop(0)}


def test_a_target_counts_the_peers_best_setting_and_slow_ones_drop_out():
    benchmarks = [
        Scripted("tensorcall", "shm", [10, 10, 10]),
        Scripted("torch_rpc", "slow", [900]),
        Scripted("torch_rpc", "lucky_once", [100, 400, 400]),
        Scripted("torch_rpc", "best", [300, 190, 190]),
    ]
    steps, results = schedule(benchmarks, rounds=3), Results()
    measure(steps, 0, results, Progress(len(steps)))
    assert not any(each.times for each in benchmarks)
    assert [(each.value, each.met) for each in verdicts(results)] == [(19, False)]


def judged(*figures):
    """Each is a case's section, transport, contender and size, and its p50."""
    results = Results()
    for *case, time in figures:
        results.rounds[Case(*case)] = [{"p50_us": time}]
    return {each.target: (each.value, each.met) for each in verdicts(results)}


def test_the_sweep_finds_a_cliff_and_a_size_at_which_a_peer_wins():
    ours = [("echo", "tcp", "tensorcall", size, time) for size, time in [(16, 10), (32, 40), (64, 50)]]
    assert judged(*ours, ("echo", "tcp", "grpc", 16, 90), ("echo", "tcp", "thrift", 64, 25)) == {
        "tcp, a doubling up to 2 KiB: growth in time": (4, False),
        "tcp, any size: speed against the best peer": (0.5, False),
    }


def test_ten_times_the_work_is_judged_at_its_steepest_step():
    joins = [("scaling", "tcp", "join", ranks, time) for ranks, time in [(1, 1), (10, 5), (100, 100)]]
    assert judged(*joins) == {"tcp, 10x the ranks: growth in time": (20, False)}


def test_the_plot_shows_each_peer_at_its_best_for_each_size():
    times = {"ucx_cma": {8: 2, 4000: 4}, "ucx_copy": {8: 1, 4000: 8}, "tensorcall": {4000: 2}}
    records = [
        {"section": "echo", "transport": "shm", "contender": contender, "bytes": size, "p50_us": time}
        for contender, by_size in times.items()
        for size, time in by_size.items()
    ]
    latency, bandwidth, over_tcp, _ = draw([*records, {"section": "target"}]).axes
    drawn = {line.get_label(): dict(line.get_xydata()) for line in latency.lines}
    assert drawn == {"tensorcall": {4000: 2}, "UCX": {8: 1, 4000: 4}}
    assert list(bandwidth.lines[0].get_ydata()) == [4]
    assert not over_tcp.lines


def test_an_echo_samples_several_calls_however_little_time_it_has():
    assert echo.measure(lambda handler: handler, LAYOUT, seconds=0)["calls"] == echo.MIN_CALLS


def test_an_echo_that_never_runs_the_handler_is_refused():
    with pytest.raises(RuntimeError, match="weight in the reply"):
        echo.measure(lambda handler: lambda payload: payload, LAYOUT, seconds=0)


@pytest.mark.parametrize(
    "spoil",
    [
        dict,
        lambda reply: OrderedDict(reversed(reply.items())),
        lambda reply: OrderedDict(reply, weight=reply["weight"].numpy()),
        lambda reply: OrderedDict(reply, weight=reply["weight"].view(2, 3)),
        lambda reply: OrderedDict(reply, steps=reply["steps"] ^ 1),
    ],
    ids=["dict", "order", "array", "shape", "bit"],
)
def test_a_wrong_timed_reply_is_refused(spoil):
    with pytest.raises(RuntimeError, match="reply"):
        echo.measure(lambda handler: spoil if handler is echo.echo else handler, LAYOUT, seconds=0)


def test_a_step_with_wrong_gradients_is_refused():
    with pytest.raises(AssertionError, match="not close"):
        step.measure_steps(lambda batch, checked: step.local_step(2 * batch, checked), [16, 32], seconds=0)
