"""The Python sections of ./dev bench, and the checks that keep them honest."""

import importlib.util
import json
import subprocess
import sys
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCH = Path(__file__).parents[2] / "bench"
sys.path.insert(0, str(BENCH))

from driver.plot import draw  # noqa: E402
from driver.programs import Case  # noqa: E402
from driver.rounds import Progress, Results, measure, schedule  # noqa: E402
from driver.tables import print_verdicts  # noqa: E402
from driver.targets import verdicts  # noqa: E402
from python_echo import bare_bytes, echo, inference, loopback_only, step, streams  # noqa: E402

LAYOUT = [("weight", "float32", [3, 2]), ("steps", "int64", [])]


def test_a_run_compares_tensorcall_with_its_peers(tmp_path):
    ours = "tensorcall*,shm_actor,drop_in,plain_calls,unbatched"
    flags = f"--sections python --only {ours},uv+basic/torch_rpc,process_slot+32/torchrl --bytes 8 --rounds 1"
    command = [sys.executable, BENCH / "run", *flags.split(), "--seconds=0.01", "--python", sys.executable]
    done = subprocess.run([*command, "--bin", tmp_path / "bin"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    records = list(map(json.loads, (tmp_path / "bench.jsonl").read_text().splitlines()))
    echoes, steps, samples = (
        {each["contender"]: each["p50_us"] for each in records if each["section"] == section}
        for section in ("python_echo", "python_step", "python_replay")
    )
    tensors, batches = (
        {each["contender"]: each["per_s"] for each in records if each["section"] == section}
        for section in ("python_tensor_stream", "python_batch")
    )
    assert list(echoes) == ["tensorcall", "tensorcall_tcp", "shm_actor", "drop_in", "torch_rpc"]
    assert [each["value"] for each in records if each["section"] == "target"] == [
        echoes["torch_rpc"] / echoes["tensorcall"],
        echoes["torch_rpc"] / echoes["drop_in"],
        steps["torch_rpc"] / steps["drop_in"],
        samples["torch_rpc"] / samples["drop_in"],
        echoes["shm_actor"] / echoes["tensorcall"],
        tensors["tensorcall"] / tensors["plain_calls"],
        batches["tensorcall"] / batches["unbatched"],
        batches["tensorcall"] / batches["torchrl"],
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


def judged_by_counters(section, **counters):
    """The keywords are contenders. Ours is over shm, and the peers are over TCP."""
    results = Results()
    for contender, figures in counters.items():
        transport = "shm" if contender == "tensorcall" else "tcp"
        results.rounds[Case(section, transport, contender, 8)] = [figures]
    return verdicts(results)


def outcomes(section, **counters):
    return [(each.value, each.met) for each in judged_by_counters(section, **counters)]


def test_handlers_that_run_side_by_side_are_judged_alone_and_against_thrift():
    ours, thrift = {"calls_per_s": 40, "handlers_at_once": 5.5}, {"calls_per_s": 50, "handlers_at_once": 7}
    assert outcomes("sleeping", tensorcall=ours, thrift=thrift) == [(0.8, False), (5.5, True)]
    # Two handlers that take turns on one core have not used two.
    assert outcomes("computing", tensorcall={"handlers_at_once": 2, "handler_cores": 1}) == [(1, False)]


@pytest.mark.parametrize("section", ["silence", "silence_1ms"])
@pytest.mark.parametrize(("switches", "outcome"), [(2.03, (2, True)), (2.2, (2.2, False))])
def test_a_call_after_silence_is_judged_by_its_time_and_its_context_switches(section, switches, outcome):
    ours = {"p50_us": 90, "switches_per_call": switches}
    assert outcomes(section, tensorcall=ours, thrift={"p50_us": 100}) == [(0.9, True), outcome]


def test_instructions_are_judged_for_each_side_or_said_to_be_missing(capsys):
    counts = {"client_instructions": 1400, "server_instructions": 1600}
    assert outcomes("instructions", tensorcall=counts) == [(1400, True), (1600, False)]
    print_verdicts(judged_by_counters("instructions", tensorcall={}))
    assert capsys.readouterr().out.count("not measured") == 2


def test_a_small_tensor_is_judged_against_the_best_setting_of_pyzmq():
    theirs = [("python_echo", setting, "pyzmq", 8, time) for setting, time in [("tcp", 60), ("ipc", 34)]]
    assert judged(("python_echo", "shm", "tensorcall", 8, 2), *theirs) == {
        "Python, 8 B: speed against pyzmq's bare bytes": (17, False)
    }


def test_an_actor_is_judged_against_a_plain_call_and_the_best_settings_of_its_peers():
    times = [("shm+actor", "shm_actor", 4), ("shm", "tensorcall", 2), ("zero_copy", "ray", 400)]
    times += [("tensors", "monarch", 900), ("arrays", "monarch", 100)]
    figures = [("python_echo", setting, name, 8, time) for setting, name, time in times]
    assert list(judged(*figures).values()) == [(2, False), (100, True), (25, False)]


def test_the_highest_rate_is_a_peers_best_setting():
    results = Results()
    rates = {("shm", "tensorcall"): 900, ("a", "grpc"): 10, ("b", "grpc"): 100, ("c", "grpc"): 50}
    for (setting, contender), rate in rates.items():
        results.rounds[Case("python_stream", setting, contender, 8)] = [{"per_s": rate}]
    assert [case.transport for case in results.rounds if results.outpaced(case)] == ["a"]
    assert [(each.value, each.met) for each in verdicts(results)] == [(9, False)]


def test_a_stream_in_the_wrong_order_is_refused():
    with pytest.raises(RuntimeError, match="not those that were sent"):
        streams.measure_numbers(lambda count: reversed(range(count)), seconds=0)
    with pytest.raises(RuntimeError, match="not what was expected"):
        streams.measure_tensors(lambda count: reversed([*streams.tensors(16, count)]), 16, seconds=0)


def test_a_caller_that_gets_the_action_of_another_is_refused():
    asked = []

    def submit(observation):
        asked.append(observation)
        return SimpleNamespace(result=partial(inference.policy(), asked[0]))

    with pytest.raises(AssertionError, match="not close"):
        inference.measure_callers(inference.Callers([submit] * inference.CALLERS), seconds=0)


def test_bare_bytes_are_as_many_as_the_tensors_have_and_must_reach_the_server():
    assert bare_bytes.size_of(LAYOUT) == 32
    with pytest.raises(RuntimeError, match="reply"):
        bare_bytes.measure_bytes(lambda request: request, 32, seconds=0)


def needs_namespaces():
    if subprocess.run([sys.executable, loopback_only.__file__], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")


def test_a_confined_peer_has_a_loopback_of_its_own_and_no_route():
    needs_namespaces()
    program = """
import os, socket
from python_echo.loopback_only import leave_the_network
before = os.readlink("/proc/self/ns/net")
leave_the_network()
assert os.readlink("/proc/self/ns/net") != before
assert not open("/proc/self/net/route").readlines()[1:]
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
"""
    subprocess.run([sys.executable, "-c", program], cwd=BENCH, check=True)


@pytest.mark.parametrize(("case", "module"), [("ipc/pyzmq", "zmq"), ("arrays/monarch", "monarch")])
def test_a_run_measures_an_optional_peer(case, module, tmp_path):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed; ./dev bench installs it")
    if module == "monarch":
        needs_namespaces()
    flags = f"--sections python_echo --only {case} --bytes 128K --rounds 1 --seconds 0.001"
    command = [sys.executable, BENCH / "run", *flags.split(), "--python", sys.executable]
    done = subprocess.run([*command, "--bin", tmp_path / "bin"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "bench.jsonl").read_text())["calls"] >= echo.MIN_CALLS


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
