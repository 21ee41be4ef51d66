"""What tensorcall has to reach. A target whose figures a run lacks is left out."""

from collections.abc import Iterator
from itertools import product

from driver import bounds, services
from driver.programs import Case
from driver.rivals import RIVALS
from driver.rounds import Results
from driver.units import MIB, format_size, format_time, payload_name
from driver.verdict import Verdict, at_least, at_most, rates, slowdown, speedup

# Transport, size, rival, and the ratio: of speed for `speedup`, and of time for `slowdown`.
ECHOES = (
    ("shm", 8, "UCX", slowdown, 1.6),
    ("shm", MIB, "two memcpy", slowdown, 1.5),
    ("shm", MIB, "UCX", speedup, 1),
    ("shm", 64 * MIB, "two memcpy", slowdown, 1.15),
    ("shm", 64 * MIB, "UCX", speedup, 1),
    ("shm", 64 * MIB, "TensorPipe", speedup, 1.1),
    ("tcp", 8, "a spinning socket", slowdown, 1.15),
    ("tcp", 8, "UCX", speedup, 1),
    ("tcp", 8, "Thrift", speedup, 1.5),
    ("tcp", MIB, "a spinning socket", slowdown, 1.1),
    ("tcp", MIB, "the best peer", speedup, 1),
    ("tcp", MIB, "UCX", speedup, 1),
    ("tcp", 64 * MIB, "the best peer", speedup, 1),
    ("tcp", 64 * MIB, "UCX", speedup, 1),
    *(("tensorpipe", size * MIB, "a bare pipe", slowdown, 1.15) for size in (1, 8, 64)),
    ("ucx", 8, "UCX", slowdown, 1.3),
    *(("ucx", size * MIB, "UCX", slowdown, 1.1) for size in (1, 8, 64)),
)
# Section, what it is called, rival, and how many times the rival's calls a second.
LOADS = (
    ("pipelined", "64 in flight", "TensorPipe", 10),
    ("crowd", "16 clients", "the best peer", 1),
    ("sleeping", "8 callers, sleeping handler", "Thrift", 0.9),
)
# Section, what is judged, its counter, and the least.
OCCUPANCIES = (
    ("sleeping", "8 callers, sleeping handler: handlers at once", "handlers_at_once", 5),
    ("computing", "2 callers, computing handler: cores in handlers", "handler_cores", 1.6),
)
SILENCES = {"silence": "after silence", "silence_1ms": "after silence, 1 ms handler"}
# Contender, section, size if it matters, and how many times faster than torch RPC.
PYTHON_SPEEDUPS = (
    ("tensorcall", "python_echo", 8, 30),
    ("tensorcall", "python_echo", MIB, 5),
    ("tensorcall", "python_echo", 64 * MIB, 4),
    ("tensorcall", "python_state_dict", None, 4),
    ("drop_in", "python_echo", 8, 12),
    ("drop_in", "python_step", None, 2.5),
    ("drop_in", "python_replay", None, 5),
)
# Our setting, and how many times the steps of the best peer.
SPARSE_SPEEDUPS = {"c++": 3, "module": 2}
# Twice the bytes hardly show in a small call. In a large one they may take twice the time, and somewhat more
# where they outgrow a cache.
DOUBLINGS = (("up to 2 KiB", range(2049), 1.5), ("above 2 KiB", range(2049, 1 << 63), 3))
# For ten times the tensors or the ranks.
STEEPEST_TENFOLD = 12


def verdicts(results: Results) -> list[Verdict]:
    judges = echoes, cliffs, sweep, gifts, first, loads, occupancies, silence, modes, scaling
    in_python = python_speedups, bare_bytes, *services.JUDGES, sparse
    return [verdict for judge in (*judges, *in_python, *bounds.JUDGES) for verdict in judge(results)]


def figures(results: Results, like: Case, rival: str, counter: str = "p50_us") -> list[float]:
    # Some peers have only TCP, and use it on one machine too.
    transports = {like.transport, "tcp"} if rival in ("Thrift", "the best peer") else {like.transport}
    # On loopback the transport "ucx" runs over UCX's tcp.
    if like.transport == "ucx":
        transports = {"tcp"}
    cases = (Case(like.section, each, way, like.bytes) for each in transports for way in RIVALS[rival])
    return [value for case in cases if (value := results.median(case, counter))]


def own(results: Results, section: str, counter: str = "p50_us") -> Iterator[tuple[Case, float]]:
    for case in results.cases(section):
        if case.contender == "tensorcall" and (value := results.median(case, counter)):
            yield case, value


def echoes(results: Results) -> Iterator[Verdict]:
    for transport, size, rival, judge, goal in ECHOES:
        case = Case("echo", transport, "tensorcall", size)
        if (ours := results.median(case, "p50_us")) and (theirs := figures(results, case, rival)):
            what = "speed" if judge is speedup else "time"
            yield judge(f"{transport}, {format_size(size)}: {what} against {rival}", ours, min(theirs), goal)


def cliffs(results: Results) -> Iterator[Verdict]:
    """By each size's best round, since a cliff is there in all of them and noise is not."""
    best = {
        (case.transport, case.bytes): min(each["p50_us"] for each in results.rounds[case])
        for case, _ in own(results, "echo")
    }
    for transport, (name, sizes, goal) in product(("shm", "tcp"), DOUBLINGS):
        steps = [
            (best[transport, size] / time, f"to {format_size(size)}")
            for (over, half), time in best.items()
            if over == transport and (size := 2 * half) in sizes and (transport, size) in best
        ]
        if steps:
            step, where = max(steps)
            yield at_most(f"{transport}, a doubling {name}: growth in time", step, goal, where)


def sweep(results: Results) -> Iterator[Verdict]:
    for transport in "shm", "tcp":
        ours = {case: time for case, time in own(results, "echo") if case.transport == transport}
        leads = [
            (min(theirs) / time, f"at {format_size(case.bytes)}")
            for case, time in ours.items()
            if (theirs := figures(results, case, "the best peer"))
        ]
        if len(leads) > 1:
            lead, where = min(leads)
            yield at_least(f"{transport}, any size: speed against the best peer", lead, 1, where)


def gifts(results: Results) -> Iterator[Verdict]:
    given = results.median(Case("echo", "shm", "tensorcall_give", 64 * MIB), "p50_us")
    small = results.median(Case("echo", "shm", "tensorcall", 8), "p50_us")
    if given and small:
        yield slowdown("shm, give of 64 MiB: time against 8 B", given, small, 5)


def first(results: Results) -> Iterator[Verdict]:
    for case, warm in own(results, "first"):
        if case.transport == "shm" and (cold := results.median(case, "first_us")):
            yield slowdown(f"shm, first {format_size(case.bytes)}: time against a warm one", cold, warm, 3)


def loads(results: Results) -> Iterator[Verdict]:
    for section, name, rival, goal in LOADS:
        for case, ours in own(results, section, "calls_per_s"):
            if theirs := max(figures(results, case, rival, "calls_per_s"), default=0):
                target = f"{case.transport}, {name}: calls against {rival}"
                yield at_least(target, ours / theirs, goal, rates(ours, theirs))
    for case in results.cases("crowd"):
        if case.contender == "tensorcall":
            least = min(each["least_percent"] for each in results.rounds[case])
            target = f"{case.transport}, 16 clients: the least served"
            yield at_least(target, least, 50, "the mean, in the worst round", "%")


def occupancies(results: Results) -> Iterator[Verdict]:
    for section, name, counter, goal in OCCUPANCIES:
        for case, ours in own(results, section, counter):
            yield at_least(f"{case.transport}, {name}", ours, goal, beside_thrift(results, case, counter), "")


def beside_thrift(results: Results, case: Case, counter: str) -> str:
    return "".join(f"Thrift has {theirs:.2f}" for theirs in figures(results, case, "Thrift", counter))


def silence(results: Results) -> Iterator[Verdict]:
    for section, name in SILENCES.items():
        for case, ours in own(results, section):
            for thrift in figures(results, case, "Thrift"):
                yield slowdown(f"{case.transport}, {name}: time against Thrift", ours, thrift, 1)
            if (switches := results.median(case, "switches_per_call")) is not None:
                basis = beside_thrift(results, case, "switches_per_call")
                # To a tenth, since the kernel's own threads take a core from any process now and then.
                yield at_most(f"{case.transport}, {name}: context switches", round(switches, 1), 2, basis, "")


def modes(results: Results) -> Iterator[Verdict]:
    for case in results.cases("state_dict"):
        zipped = results.median(case, "p50_us")
        pickled = results.median(
            Case("state_dict", case.transport, "tensorcall_pickle", case.bytes), "p50_us"
        )
        if case.contender == "tensorcall_tensor_zip" and zipped and pickled:
            yield slowdown(f"{case.transport}, state dict: zip's time against pickle", zipped, pickled, 1.1)


def scaling(results: Results) -> Iterator[Verdict]:
    for transport, things in ("shm", "tensors"), ("tcp", "tensors"), ("tcp", "ranks"):
        steps = [
            (more / fewer, f"{format_time(fewer)} to {format_time(more)} for {10 * case.bytes}")
            for case in results.cases("scaling")
            if case.transport == transport
            and (case.contender == "join") == (things == "ranks")
            and (fewer := results.median(case, "p50_us"))
            and (
                more := results.median(Case("scaling", transport, case.contender, 10 * case.bytes), "p50_us")
            )
        ]
        if steps:
            step, basis = max(steps)
            yield at_most(f"{transport}, 10x the {things}: growth in time", step, STEEPEST_TENFOLD, basis)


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


def bare_bytes(results: Results) -> Iterator[Verdict]:
    ours = results.median(Case("python_echo", "shm", "tensorcall", 8), "p50_us")
    for best in results.ranked("python_echo", "pyzmq", 8)[:1]:
        if ours and (theirs := results.median(best, "p50_us")):
            yield speedup("Python, 8 B: speed against pyzmq's bare bytes", ours, theirs, 18)


def sparse(results: Results) -> Iterator[Verdict]:
    steps = {case: results.median(case, "steps_per_s") or 0 for case in results.cases("sparse")}
    theirs = max((rate for case, rate in steps.items() if case.contender != "tensorcall"), default=0)
    for case, ours in steps.items():
        if theirs and (goal := SPARSE_SPEEDUPS.get(case.transport)):
            target = f"sparse, {case.transport}: speed against the best peer"
            yield speedup(target, 1e6 / ours, 1e6 / theirs, goal)
