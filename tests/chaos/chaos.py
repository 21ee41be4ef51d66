"""Has 8 ranks call each other through a seeded series of faults, and checks every call. See docs/chaos.md.

`./dev chaos` runs it, with CHAOS_RANK naming the program.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from random import SystemRandom

import sandbox
from check import NO_MEMBER, Call, History
from group import Group, StuckError, eventually
from network import Heal, Network
from schedule import EVICTION_TIMEOUT, HEARTBEAT_TIMEOUT, RANKS, Fault, Schedule

MOST_SHOWN = 10


class Run:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.network = Network(options.hosts)
        self.group = Group(
            [self.network.hosts[seat % options.hosts] for seat in range(RANKS)],
            folder,
            elastic=not options.fixed,
            seed=options.seed,
            rate=options.rate,
            tls={"between hosts": "", "on": 1, "off": 0}[options.tls],
            transports=options.transports,
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            eviction_timeout=EVICTION_TIMEOUT,
        )
        self.diary = (folder / "faults.log").open("w", buffering=1)
        self.faults: Counter[str] = Counter()
        self.longest_recovery = 0.0
        self.transports: list[str] = []

    def note(self, text: str) -> None:
        print(f"{time.monotonic():.6f} {text}", file=self.diary)

    def play(self) -> None:
        schedule = Schedule(self.options.seed, self.options.faults, self.options.hosts, self.group.elastic)
        self.group.settle()
        while (missing := self.options.faults - self.faults.total()) > 0:
            self.faults.update(self.play_round(schedule.next_round(missing)))
            healed = time.monotonic()
            self.group.settle()
            self.longest_recovery = max(self.longest_recovery, time.monotonic() - healed)
            self.note("all is well")
            if sys.stdout.isatty():
                print(f"{self.faults.total()} faults", end="\r")
        present = self.group.present()
        self.transports = [one.ask("transport", other.name) for one in present for other in present]
        self.note("shutdown")
        self.group.shut_down()
        # These do not count, since most ranks may have gone before they begin.
        self.play_round([fault for fault in schedule.next_round(4) if fault.kind not in ("kill", "leave")])
        eventually(self.group.straggler)

    def play_round(self, faults: list[Fault]) -> list[str]:
        """Returns the kinds of those that hit something."""
        origin, kinds = time.monotonic(), []
        heals: dict[Fault, Heal] = {}
        steps = [(fault.start, False, fault) for fault in faults] + [
            (fault.end, True, fault) for fault in faults
        ]
        for at, is_end, fault in sorted(steps, key=lambda step: step[:2]):
            while (wait := origin + at - time.monotonic()) > 0 and self.group.straggler():
                self.group.tend()
                time.sleep(min(wait, 0.05))
            if not is_end and (heal := self.inject(fault)):
                self.note(f"begun {fault}")
                kinds.append(fault.kind)
                heals[fault] = heal
            elif fault in heals:
                heals.pop(fault)()
                self.note(f"ended {fault}")
        return kinds

    def inject(self, fault: Fault) -> Heal | None:
        """Returns None if it found nothing to harm."""
        if fault.seat >= 0:
            return self.harm_process(fault)
        these, those = ([self.network.hosts[index] for index in side] for side in (fault.these, fault.those))
        if fault.kind == "reset":
            return (lambda: None) if these[0].reset_connections() else None
        return self.network.drop(these, those, fault.percent, one_way=fault.kind == "one-way partition")

    def harm_process(self, fault: Fault) -> Heal | None:
        self.group.tend()
        rank = self.group.ranks[fault.seat]
        if fault.kind == "freeze":
            rank.freeze()
            return rank.thaw
        if fault.kind == "kill":
            rank.kill()
        elif rank.has_joined() and not rank.process.stdin.closed:
            rank.shut_down()
        else:
            return None
        self.group.vacant.add(fault.seat)
        return lambda: self.group.elastic and self.group.vacant.remove(fault.seat)


def tally(items: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {item}" for item, count in Counter(items).most_common())


def fate_of(call: Call) -> str:
    if call.ends[0]["may_have_run"] == "0":
        return "said that they did not run"
    return f"may have run and {'did' if call.runs else 'did not'}"


def summarise(run: Run, history: History) -> None:
    calls = history.calls.values()
    answered = [call.start for call in calls if call.outcome == "result"]
    checked = sum(int(start["bytes"]) + int(start["reply_bytes"]) for start in answered)
    outside = sum(life.status == NO_MEMBER for life in history.lives)
    print(f"{run.faults.total()} faults: {tally(run.faults.elements())}")
    print(f"{len(history.lives)} processes, of which {outside} lost their place")
    print(f"{len(calls):,} calls: {tally(call.outcome for call in calls)}")
    print(f"errors: {tally(fate_of(call) for call in calls if call.outcome.endswith('Error'))}")
    print(f"results: {checked / 2**30:.2f} GiB checked; {tally(start['style'] for start in answered)}")
    print(f"pairs: {tally(run.transports)}")
    print(f"latest end: {max((call.lateness() for call in calls), default=0):.3f} s past its deadline")
    print(f"longest recovery: {run.longest_recovery:.1f} s")


def gaps(history: History) -> list[str]:
    """A run in which nothing got through would keep every promise."""
    ran = [call.start for call in history.calls.values() if call.runs]
    wanted = {
        "style": {"blocking", "async", "cancelled", "one-way", "nested"},
        "mode": {"payload_only", "tensor_zip", "pickle"},
        "function": {"echo", "serial", "nest"},
    }
    missing = {name: values - {start[name] for start in ran} for name, values in wanted.items()}
    return [f"no call ran with the {name} {value}" for name, values in missing.items() for value in values]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./dev chaos", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--seed", type=int, help="decides the faults and the calls (default: a random one)")
    add("--faults", type=int, default=200, help="how many (default: %(default)s)")
    add("--fixed", action="store_true", help="a group of fixed size, to which killed ranks do not return")
    add("--transports", default="shm,tcp", help="as in TENSORCALL_TRANSPORTS")
    add(
        "--tls",
        nargs="?",
        const="on",
        default="between hosts",
        choices=["on", "off"],
        help="as TENSORCALL_TLS",
    )
    add(
        "--hosts",
        type=int,
        default=6,
        choices=range(2, RANKS + 1),
        help="ranks on one host share memory (default: %(default)s)",
    )
    add(
        "--rate",
        type=float,
        default=100,
        help="the most calls a second from each rank (default: %(default)s)",
    )
    add(
        "--slack",
        type=float,
        default=1,
        help="seconds by which a call may miss its deadline (default: %(default)s)",
    )
    add("--keep", action="store_true", help="keep the journals even if all went well")
    options = parser.parse_args()
    if options.seed is None:
        options.seed = SystemRandom().randrange(1 << 16)
    if not (0 <= options.seed < 1 << 16 and 0 <= options.faults <= 10_000 and 1 <= options.rate <= 10_000):
        parser.error("--seed must be from 0 to 65535, --faults from 0 to 10000 and --rate from 1 to 10000")
    return options


def main() -> int:
    options = parse_options()
    sandbox.enter()
    folder = Path(tempfile.mkdtemp(prefix="tensorcall-chaos-"))
    kind = ("fixed" if options.fixed else "elastic") + f", TLS {options.tls}"
    print(
        f"seed {options.seed}: {RANKS} ranks ({kind}) on {options.hosts} hosts; journals in {folder}",
        flush=True,
    )
    began = time.monotonic()
    run = Run(options, folder)
    problems = []
    try:
        run.play()
    except StuckError as error:
        problems.append(str(error))
    history = History(run.group.bury())
    problems += [*history.violations(options.slack), *gaps(history)]
    summarise(run, history)
    for problem in problems[:MOST_SHOWN]:
        print(f"FAILED: {problem}")
    print(f"seed {options.seed}: {len(problems)} violations in {time.monotonic() - began:.0f} s")
    if not problems and not options.keep:
        shutil.rmtree(folder)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
