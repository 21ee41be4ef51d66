"""What tensorcall has to reach, judged from the figures of one run."""

from collections.abc import Iterator
from dataclasses import dataclass

from driver.programs import Case
from driver.rounds import Results
from driver.units import MIB, format_size, format_time

# A peer with several ways to send counts with its best at that size.
PEERS = {"TensorPipe": ("tensorpipe_tensor", "tensorpipe_payload"), "Thrift": ("thrift",)}

# Transport, size, peer, and how many times faster than the peer.
SPEEDUPS = (
    ("shm", 8, "TensorPipe", 10.0),
    ("shm", MIB, "TensorPipe", 6.0),
    ("shm", 64 * MIB, "TensorPipe", 1.1),
    ("tcp", 8, "Thrift", 1.5),
    ("tcp", MIB, "TensorPipe", 1.0),
)
# Contender, section, size if it matters, and how many times faster than torch RPC.
PYTHON_SPEEDUPS = (
    ("tensorcall", "python_echo", 8, 20.0),
    ("tensorcall", "python_echo", MIB, 5.0),
    ("tensorcall", "python_echo", 64 * MIB, 4.0),
    ("tensorcall", "python_state_dict", None, 3.0),
    ("drop_in", "python_echo", 8, 12.0),
    ("drop_in", "python_step", None, 3.0),
)
# Our setting, and how many times the steps of the best peer.
SPARSE_SPEEDUPS = {"c++": 3.0, "module": 2.0}
MOST_SERVER_MEMORY = 1.15
MOST_PINNED_SLOWDOWN = 2.0
# The transport "tensorpipe" against the faster bare pipe, from 1 MiB.
MOST_PIPE_SLOWDOWN = 1.15
# A small call's p99, as a share of the time of the large transfers that it runs beside.
OVERTAKING_PERCENT_BOUND = 20.0
IDLE_PERCENT_BOUND = 1.0
MOST_MEMORY_PERCENT = 10.0


@dataclass(frozen=True)
class Verdict:
    target: str
    goal: str
    value: float
    unit: str
    basis: str
    met: bool


def verdicts(results: Results) -> list[Verdict]:
    """Leaves out a target whose figures this run does not have."""
    judges = speedups, over_pipes, pinned, overtaking, idle, memory, python_speedups, sparse
    return [verdict for judge in judges for verdict in judge(results)]


def payload_name(section: str, size: int) -> str:
    return {"python_state_dict": "state dict", "python_step": "training step"}.get(section, format_size(size))


def speedup(target: str, ours: float, theirs: float, goal: float) -> Verdict:
    basis = f"{format_time(ours)} against {format_time(theirs)}"
    return Verdict(target, f"at least {goal:g}x", theirs / ours, "x", basis, theirs / ours >= goal)


def speedups(results: Results) -> Iterator[Verdict]:
    for transport, size, peer, goal in SPEEDUPS:
        ours = results.median(Case("echo", transport, "tensorcall", size), "p50_us")
        ways = [results.median(Case("echo", transport, way, size), "p50_us") for way in PEERS[peer]]
        theirs = min(filter(None, ways), default=None)
        if ours and theirs:
            yield speedup(f"{transport}, {format_size(size)}: speed against {peer}", ours, theirs, goal)


def over_pipes(results: Results) -> Iterator[Verdict]:
    for case in results.cases("echo"):
        if (case.transport, case.contender) != ("tensorpipe", "tensorcall") or case.bytes < MIB:
            continue
        ours = results.median(case, "p50_us")
        pipes = [Case("echo", "tensorpipe", way, case.bytes) for way in ("bare_basic", "bare_mpt")]
        bare = min(filter(None, (results.median(each, "p50_us") for each in pipes)), default=None)
        if ours and bare:
            target, goal = (
                f"tensorpipe, {format_size(case.bytes)}: time against a bare pipe",
                MOST_PIPE_SLOWDOWN,
            )
            basis = f"{format_time(ours)} against {format_time(bare)}"
            yield Verdict(target, f"at most {goal:g}x", ours / bare, "x", basis, ours / bare <= goal)


def python_speedups(results: Results) -> Iterator[Verdict]:
    for contender, section, size, goal in PYTHON_SPEEDUPS:
        for case in results.cases(section):
            ours = results.median(case, "p50_us")
            ranked = results.ranked(section, "torch_rpc", case.bytes)
            theirs = results.median(ranked[0], "p50_us") if ranked else None
            if case.contender == contender and size in (None, case.bytes) and ours and theirs:
                who = "Python" if contender == "tensorcall" else "drop-in"
                yield speedup(
                    f"{who}, {payload_name(section, case.bytes)}: speed against torch RPC", ours, theirs, goal
                )


def sparse(results: Results) -> Iterator[Verdict]:
    rates = {case: results.median(case, "steps_per_s") or 0 for case in results.cases("sparse")}
    theirs = max((rate for case, rate in rates.items() if case.contender != "tensorcall"), default=0)
    for case, ours in rates.items():
        if theirs and (goal := SPARSE_SPEEDUPS.get(case.transport)):
            target = f"sparse, {case.transport}: speed against the best peer"
            yield speedup(target, 1e6 / ours, 1e6 / theirs, goal)
        if memory := results.median(case, "server_memory"):
            most = MOST_SERVER_MEMORY
            yield Verdict(
                "sparse: server's memory", f"at most {most:g}x", memory, "x", "the table", memory <= most
            )


def pinned(results: Results) -> Iterator[Verdict]:
    for case in results.cases("pinned"):
        ours = results.median(case, "p50_us")
        floor = results.median(Case("pinned", "tcp", "floor_blocking", case.bytes), "p50_us")
        if case.contender == "tensorcall" and ours and floor:
            target = f"{case.transport}, one core: time against a blocking socket"
            basis = f"{format_time(ours)} against {format_time(floor)}"
            goal = MOST_PINNED_SLOWDOWN
            yield Verdict(target, f"at most {goal:g}x", ours / floor, "x", basis, ours / floor <= goal)


def overtaking(results: Results) -> Iterator[Verdict]:
    for case in results.cases("overtaking"):
        small, large = results.median(case, "p99_us"), results.median(case, "transfer_us")
        if small and large:
            target = f"{case.transport}, beside each {format_size(case.bytes)} {direction(case)}: small p99"
            basis = f"{format_time(small)} against {format_time(large)}"
            share, goal = 100 * small / large, OVERTAKING_PERCENT_BOUND
            yield Verdict(target, f"under {goal:g}%", share, "%", basis, share < goal)


def idle(results: Results) -> Iterator[Verdict]:
    for case in results.cases("idle"):
        busiest = max(
            each[side] for each in results.rounds[case] for side in ("client_percent", "server_percent")
        )
        target, goal = f"{case.transport}, idle: share of a core", IDLE_PERCENT_BOUND
        yield Verdict(target, f"under {goal:g}%", busiest, "%", "the busier agent", busiest < goal)


def memory(results: Results) -> Iterator[Verdict]:
    cases = results.cases("memory")
    for transport in sorted({case.transport for case in cases}):
        worst, basis = max(
            (each[f"{which}_percent"], f"{which} {direction(case)}, {format_size(case.bytes)}")
            for case in cases
            if case.transport == transport
            for each in results.rounds[case]
            for which in ("first", "later")
        )
        target, goal = f"{transport}: memory beyond the tensors", MOST_MEMORY_PERCENT
        yield Verdict(target, f"at most {goal:g}%", worst, "%", f"worst: {basis}", worst <= goal)


def direction(case: Case) -> str:
    return case.contender.removeprefix("tensorcall_")
