"""The targets for actors, streams and batches in Python. A target whose figures a run lacks is left out."""

from collections.abc import Iterator

from driver.rounds import Results
from driver.verdict import Verdict, at_least, rates, slowdown, speedup

# The rival's contender in the 8-byte echo, what it is called, and the ratio.
ACTORS = (
    ("tensorcall", "time against a plain call", slowdown, 1.3),
    ("ray", "speed against Ray", speedup, 50),
    ("monarch", "speed against Monarch", speedup, 50),
)
# Section, the rival's contender, what it is called, and how many times the rival's rate.
RATES = (
    ("python_stream", "ray", "stream of small items: items against Ray", 10),
    ("python_stream", "grpc", "stream of small items: items against gRPC", 10),
    ("python_tensor_stream", "plain_calls", "stream of 1 MiB tensors: bytes against plain calls", 1),
    ("python_batch", "unbatched", "64 callers, batched: calls against unbatched", 5),
    ("python_batch", "torchrl", "64 callers, batched: calls against TorchRL", 3),
)


def actors(results: Results) -> Iterator[Verdict]:
    def best(contender: str) -> float | None:
        ranked = results.ranked("python_echo", contender, 8)
        return results.median(ranked[0], "p50_us") if ranked else None

    for rival, name, judge, goal in ACTORS:
        if (ours := best("shm_actor")) and (theirs := best(rival)):
            yield judge(f"Python, an actor's method, 8 B: {name}", ours, theirs, goal)


def streams_and_batches(results: Results) -> Iterator[Verdict]:
    def best(section: str, contender: str) -> float:
        cases = (case for case in results.cases(section) if case.contender == contender)
        return max((results.median(case, "per_s") or 0 for case in cases), default=0)

    for section, rival, name, goal in RATES:
        if (ours := best(section, "tensorcall")) and (theirs := best(section, rival)):
            yield at_least(f"Python, {name}", ours / theirs, goal, rates(ours, theirs))


JUDGES = actors, streams_and_batches
