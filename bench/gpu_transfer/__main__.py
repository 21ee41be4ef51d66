"""Chooses, measures and reports. A failure sets the exit status, unless it is a peer's."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from driver.arguments import list_of, positive
from driver.main import records
from driver.tables import print_verdicts
from driver.units import KIB, MIB, parse_size

from gpu_transfer.children import with_gpu
from gpu_transfer.contenders import CONTENDERS
from gpu_transfer.gpu import Gpu
from gpu_transfer.report import HAND_OVER_SIZE, TARGET_SIZE, print_figures, verdicts
from gpu_transfer.rounds import run_rounds
from gpu_transfer.trial import Trial

SIZES = (4 * KIB, MIB, 16 * MIB, TARGET_SIZE)
REHEARSAL_SIZES = (4 * KIB, 5 * MIB)
# A step takes a few seconds at most, beyond the time that it is told to sample for.
STEP_TIMEOUT_S = 25


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m gpu_transfer", description="Times CUDA tensors between two processes on one GPU."
    )
    add = parser.add_argument
    add("--only", type=list_of(str), default=["*"], help="patterns for CONTENDER or SETTING/CONTENDER")
    add("--bytes", type=list_of(parse_size), help="the sizes (default: 4K,1M,16M,256M, and 1G to hand over)")
    add("--rounds", type=positive(int), default=3, help="rounds to take medians over (default: %(default)s)")
    add("--seconds", type=positive(float), default=0.1, help="sampling time a case (default: %(default)s)")
    add("--limit", type=positive(float), default=160, help="seconds to stop after (default: %(default)s)")
    add("--output", type=Path, default="bench-gpu.jsonl", help="the JSON lines (default: %(default)s)")
    return parser.parse_args()


def chosen_trials(arguments: argparse.Namespace, gpu: Gpu) -> Iterator[Trial]:
    for name, contender in CONTENDERS.items():
        usual = (*SIZES, HAND_OVER_SIZE) if contender.hands_over else SIZES
        sizes = tuple(sorted(arguments.bytes or (REHEARSAL_SIZES if gpu.is_stand_in else usual)))
        for setting in contender.settings:
            trial = Trial(name, setting, sizes, arguments.seconds, STEP_TIMEOUT_S + 2 * arguments.seconds)
            if any(fnmatchcase(label, pattern) for label in (name, str(trial)) for pattern in arguments.only):
                yield trial


def run(arguments: argparse.Namespace, gpu: Gpu) -> int:
    trials = list(chosen_trials(arguments, gpu))
    if not trials:
        print(f"Nothing to measure on the GPU. The contenders are: {', '.join(CONTENDERS)}", file=sys.stderr)
        return 2
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    results, rounds = run_rounds(trials, arguments.rounds, arguments.limit)
    ours = [trial for trial in trials if not CONTENDERS[trial.contender].is_peer]
    for trial in trials:
        if trial.case(trial.sizes[0]) not in results.rounds:
            results.failures.setdefault(str(trial), f"the {arguments.limit:g} s of --limit were used up")

    for trial in trials:
        if reason := results.failures.get(str(trial)):
            outcome = "failed" if trial in ours else "is skipped"
            print(f"\n{trial} {outcome}: {reason}\n", file=sys.stderr)
    print(f"{gpu}. PyTorch {torch.__version__}. {rounds} of {arguments.rounds} rounds were completed.")
    judged = [] if gpu.is_stand_in else verdicts(results)
    print_figures(results)
    print_verdicts(judged)
    if gpu.is_stand_in:
        print("\nThis was a rehearsal with no GPU. The figures mean nothing, and no target is judged.")
    if results.failures:
        print(f"\nNo figures or targets rest on these, which failed as above: {', '.join(results.failures)}.")

    setup = {"section": "setup", "gpu": asdict(gpu), "torch": torch.__version__, "rounds": rounds}
    lines = (json.dumps(each) + "\n" for each in (setup, *records(results, {}, judged)))
    arguments.output.write_text("".join(lines))
    print(f"\nEvery round's figures are in {arguments.output}.")
    return 1 if any(str(trial) in results.failures for trial in ours) else 0


if __name__ == "__main__":
    sys.exit(with_gpu(partial(run, parse_arguments())))
