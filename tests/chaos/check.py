"""Holds the journals of a run against the promises."""

import signal
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from journal import Event, Life

# As in rank.cpp.
NO_MEMBER = 3
STATUS_AFTER = {"shutdown": 0, "refused": NO_MEMBER, "expelled": NO_MEMBER}
# A UsageError is for a name that the caller has not heard of.
ERRORS_OF_ANY_CALL = {"TimeoutError", "PeerLostError", "OverloadedError", "UsageError"}


@dataclass
class Call:
    caller: Life
    start: Event
    ends: list[Event] = field(default_factory=list)
    runs: list[tuple[Life, Event]] = field(default_factory=list)
    was_cancelled: bool | None = None

    @property
    def outcome(self) -> str:
        return self.ends[0]["outcome"] if self.ends else "caller killed"

    def lateness(self) -> float:
        """Seconds from its deadline to its end, or to its caller's, not counting the caller's freezes."""
        until = self.ends[0].time if self.ends else self.caller.killed_at or self.start.time
        return self.caller.time_awake(self.start.time, until) - float(self.start["timeout"])

    def __str__(self) -> str:
        steps = [(self.caller, event) for event in [self.start, *self.ends]] + self.runs
        return "".join(f"\n    {life}: {event}" for life, event in sorted(steps, key=lambda s: s[1].time))


class History:
    def __init__(self, lives: list[Life]) -> None:
        self.lives = lives
        self.calls = {event["call"]: Call(life, event) for life, event in self.events("start")}
        self.ranks = {life.number: event["rank"] for life, event in self.events("member")}
        self.strays: list[tuple[Life, Event]] = []
        for life, event in self.events("end", "ran", "cancel"):
            if not (call := self.calls.get(event["call"])):
                self.strays.append((life, event))
            elif event.kind == "end":
                call.ends.append(event)
            elif event.kind == "ran":
                call.runs.append((life, event))
            else:
                call.was_cancelled = event["in_time"] == "1"

    def events(self, *kinds: str) -> Iterator[tuple[Life, Event]]:
        return ((life, event) for life in self.lives for event in life.events if event.kind in kinds)

    def violations(self, slack: float) -> Iterator[str]:
        for life in self.lives:
            for check in (check_exit, check_changes, self.check_serial):
                yield from (f"{life} {problem}" for problem in check(life))
        for life, event in self.events("garbled"):
            yield f"{life} got a request with a wrong byte: {event}"
        for life, event in self.events("refused"):
            yield f"{life} could not join: {event}"
        for life, event in self.events("expelled"):
            if not self.has_taken_rank(life):
                yield f"{life} was put out for no reason: {event}"
        for life, event in self.strays:
            yield f"{life} knows of a call that nobody made: {event}"
        for call in self.calls.values():
            problems = [*check_end(call, slack), *self.check_runs(call), *check_outcome(call)]
            yield from (f"a call {problem}:{call}" for problem in problems)

    def has_taken_rank(self, life: Life) -> bool:
        """A rank 0 that is restarted out of reach of its members may give one's rank to a newcomer."""
        joins = {each.number: event.time for each, event in self.events("member")}
        joined = joins.get(life.number, life.events[-1].time)
        return any(
            other.name != life.name
            and self.ranks.get(other.number, "none") == self.ranks.get(life.number)
            and joins[other.number] < joined < (other.killed_at or other.events[-1].time)
            for other in self.lives
        )

    def check_runs(self, call: Call) -> Iterator[str]:
        if len(call.runs) > 1:
            yield "ran twice"
        if call.runs and any(end.fields.get("may_have_run") == "0" for end in call.ends):
            yield "ran, though its error says that it did not"
        for life, run in call.runs:
            if life.name != call.start["peer"]:
                yield "ran on the wrong member"
            if run["caller"] != self.ranks.get(call.caller.number, run["caller"]):
                yield "was taken for another rank's"

    def check_serial(self, life: Life) -> Iterator[str]:
        """A call that has failed may still run, after later ones that took a new connection."""
        running = None
        latest: defaultdict[int, float] = defaultdict(float)
        for event in life.events:
            if event.kind == "returned":
                running = None
            elif event.kind == "ran" and (call := self.calls.get(event["call"])):
                if call.start["function"] != "serial":
                    continue
                if running:
                    yield f"ran two serial calls at once:{running}{call}"
                running = call
                if (call.start["style"], call.start["retried"], call.outcome) == ("async", "0", "result"):
                    if call.start.time < latest[call.caller.number]:
                        yield f"ran a serial call after a later one:{call}"
                    latest[call.caller.number] = call.start.time


def check_exit(life: Life) -> Iterator[str]:
    expected = {-signal.SIGKILL} if life.killed_at else set()
    expected |= {STATUS_AFTER[event.kind] for event in life.events if event.kind in STATUS_AFTER}
    if life.noise or life.status not in expected:
        yield "\n    ".join([f"crashed, with status {life.status}", *life.noise[:40]])


def check_changes(life: Life) -> Iterator[str]:
    present = set()
    for event in life.events:
        if event.kind in ("joined", "left"):
            if (event["member"] in present) == (event.kind == "joined"):
                yield f"was told of a change that is none: {event}"
            present ^= {event["member"]}


def check_end(call: Call, slack: float) -> Iterator[str]:
    if len(call.ends) > 1:
        yield "ended twice"
    if not call.ends and call.caller.status == 0:
        yield "never ended"
    if call.lateness() > slack:
        yield f"went on for {call.lateness():.3f} s past its deadline"


def check_outcome(call: Call) -> Iterator[str]:
    if not call.ends:
        return
    start, end = call.start, call.ends[0]
    if call.was_cancelled is not None and call.was_cancelled != (call.outcome == "CancelledError"):
        yield f"ended otherwise than cancel() said ({call.was_cancelled})"
    if call.outcome == "garbled":
        yield "got a reply with a wrong byte"
    elif call.outcome == "result":
        if (end["answers"], end["bytes"]) != (start["call"], start["reply_bytes"]):
            yield "got another call's reply"
        if int(end["from"]) not in (life.number for life, _ in call.runs):
            yield "got its reply from an incarnation that did not run it"
    elif call.outcome not in ERRORS_OF_ANY_CALL and not (
        (call.outcome, start["function"]) == ("RemoteError", "throw")
        or (call.outcome, start["style"]) in (("CancelledError", "cancelled"), ("sent", "one-way"))
    ):
        yield "ended in a way that no fault explains"
