"""Chooses, measures and reports. A failure sets the exit status, unless it is a peer's."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from driver.arguments import explained, list_of, positive
from driver.programs import ProgramError
from driver.tables import print_verdicts
from driver.units import MIB, format_size, parse_size
from gpu_transfer.children import OutOfTimeError, with_gpu
from gpu_transfer.gpu import Gpu

from gpu_weight_sync.contenders import CALL, CONTENDERS, LIVE
from gpu_weight_sync.model import Versions
from gpu_weight_sync.report import Figures, print_figures, verdicts
from gpu_weight_sync.trial import FLOOR, Trial

DEFAULTS = {"bytes": 512 * MIB, "tensors": [300, 9216], "repeats": 3, "scale": 16}
REHEARSAL = {"bytes": 5 * MIB, "tensors": [3, 48], "repeats": 1, "scale": 1}
NO_KERNELS = "the stand-in has neither CUDA's IPC handles nor PyTorch's kernel for many copies"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m gpu_weight_sync", description="Times weight sync between two processes on one GPU."
    )
    add = parser.add_argument
    add(
        "--only",
        type=list_of(str),
        default=["*"],
        help="patterns for the rows' names, such as 'model_sync_live*'",
    )
    add("--bytes", type=explained(parse_size), help="the model's size (default: 512M)")
    add("--tensors", type=list_of(positive(int)), help="how many it has (default: 300,9216)")
    add("--repeats", type=positive(int), help="versions of each kind to take medians over (default: 3)")
    add("--scale", type=positive(int), help="a second, so much larger model for some (default: 16)")
    add("--limit", type=positive(float), default=300, help="seconds to stop after (default: %(default)s)")
    add(
        "--output", type=Path, default="bench-gpu-weight-sync.jsonl", help="JSON lines (default: %(default)s)"
    )
    return parser.parse_args()


def is_peer(contender: str) -> bool:
    return contender != FLOOR and CONTENDERS[contender].is_peer


def trials(arguments: argparse.Namespace, gpu: Gpu) -> Iterator[Trial]:
    versions = Versions(arguments.bytes)
    yield Trial(FLOOR, 1, versions, arguments.repeats)
    # Two models and their windows must fit.
    scale = min(arguments.scale, gpu.memory_bytes // (3 * arguments.bytes))
    if scale > 1:
        yield Trial(FLOOR, 1, versions, arguments.repeats, scale=scale)
    for name in CONTENDERS:
        if gpu.is_stand_in and (is_peer(name) or name == CALL):
            print(f"{name} is skipped: {NO_KERNELS}.", file=sys.stderr)
            continue
        yield from (Trial(name, tensors, versions, arguments.repeats) for tensors in arguments.tensors)
        if scale > 1 and name in (LIVE, CALL, "torch_handles_kept"):
            yield Trial(name, min(arguments.tensors), versions, arguments.repeats, scale=scale)


def run(arguments: argparse.Namespace, gpu: Gpu) -> int:
    deadline = time.monotonic() + arguments.limit
    for name, value in (REHEARSAL if gpu.is_stand_in else DEFAULTS).items():
        setattr(arguments, name, getattr(arguments, name) or value)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    figures: Figures = {}
    failures: dict[Trial, str] = {}
    for trial in trials(arguments, gpu):
        if not any(fnmatchcase(trial.name, pattern) for pattern in arguments.only):
            continue
        try:
            figures[trial.name, trial.tensors] = trial.run(deadline)
        except (ProgramError, OutOfTimeError) as error:
            failures[trial] = str(error) or f"the {arguments.limit:g} s of --limit were used up"
            outcome = "is skipped" if is_peer(trial.contender) else "failed"
            print(f"\n{trial} {outcome}: {failures[trial]}\n", file=sys.stderr)

    print(f"{gpu}. PyTorch {torch.__version__}. The model has {format_size(arguments.bytes)} of bfloat16.")
    judged = [] if gpu.is_stand_in else list(verdicts(figures, arguments.bytes))
    print_figures(figures)
    print_verdicts(judged)
    if gpu.is_stand_in:
        print("\nThis was a rehearsal with no GPU. The figures mean nothing, and no target is judged.")
        print("The stand-in runs no kernels, so ModelSync compared and hashed on the host.")

    records: list[dict[str, object]] = [{"section": "setup", "gpu": asdict(gpu), "torch": torch.__version__}]
    for (contender, tensors), by_kind in figures.items():
        case = {"section": "gpu_weight_sync", "contender": contender, "bytes": arguments.bytes}
        records += ({**case, "tensors": tensors, "kind": kind, **each} for kind, each in by_kind.items())
    records += ({"section": "target", **asdict(verdict)} for verdict in judged)
    records += ({"section": "failure", "name": str(trial), "error": why} for trial, why in failures.items())
    arguments.output.write_text("".join(json.dumps(each) + "\n" for each in records))
    print(f"\nThe figures are in {arguments.output}.")
    return 0 if all(is_peer(trial.contender) for trial in failures) else 1


if __name__ == "__main__":
    sys.exit(with_gpu(partial(run, parse_arguments())))
