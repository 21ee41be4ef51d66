"""Repeats trials in interleaved rounds, until they are done or the time is up."""

import time
from collections.abc import Sequence

from driver.programs import ProgramError
from driver.rounds import FINALISTS, Progress, Results

from gpu_transfer.children import OutOfTimeError
from gpu_transfer.trial import SECTION, Trial


def is_outpaced(trial: Trial, results: Results) -> bool:
    """At the largest size, where the targets are."""
    size = trial.sizes[-1]
    return trial.case(size) in results.ranked(SECTION, trial.contender, size)[FINALISTS:]


def run_trial(trial: Trial, results: Results, deadline: float) -> None:
    """A trial that fails is not tried again, and has no figures."""
    if str(trial) in results.failures or is_outpaced(trial, results):
        return
    try:
        for case, counters in trial.run(deadline).items():
            results.rounds[case].append(counters)
    except ProgramError as error:
        results.failures[str(trial)] = str(error)
        for size in trial.sizes:
            results.rounds.pop(trial.case(size), None)


def run_rounds(trials: Sequence[Trial], rounds: int, limit_s: float) -> tuple[Results, int]:
    """Also returns how many rounds were completed."""
    deadline = time.monotonic() + limit_s
    results, progress = Results(), Progress(rounds * len(trials))
    try:
        for number in range(rounds):
            for trial in reversed(trials) if number % 2 else trials:
                progress.advance(str(trial))
                run_trial(trial, results, deadline)
    except OutOfTimeError:
        rounds = number
    progress.clear()
    return results, rounds
