"""The command line of bench/run."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from driver.programs import PYTHON_SECTIONS
from driver.units import parse_size

ROOT = Path(__file__).parents[2]
SECTIONS = (
    "echo",
    "state_dict",
    "capture",
    "first",
    "pipelined",
    "crowd",
    "sleeping",
    "computing",
    "silence",
    "silence_1ms",
    "instructions",
    "scaling",
    "warm",
    "pinned",
    "overtaking",
    "unattended",
    "idle",
    "memory",
    "codec",
    *PYTHON_SECTIONS,
    "sparse",
    "gpu",
)
SWEEP = [1 << power for power in range(3, 27)]
# For the contenders that the plot leaves out.
FEW_SIZES = "8,512,4K,32K,256K,1M,8M,64M"
DEFAULT_PYTHON_SIZES = "8,1M,64M"

EXAMPLES = """examples:
  --only shm/tensorcall --bytes 8,1M --rounds 1   two figures, in a second
  --only 'tcp/tensorcall,thrift' --bytes 8        one target
  --only 'shm/*' --bytes 64M                      all that use shared memory
  --sections pinned,idle,memory                   the targets that are not about speed
  --sections pipelined,crowd                      calls a second
  --sections sleeping,computing                   handlers that run side by side
  --sections overtaking                           small calls beside large transfers
  --sections python                               the comparison between Python processes
  --sections python_echo --only tensorcall        three figures of it
  --sections python_replay                        TorchRL's remote replay buffer
  --sections python_stream,python_batch           small items, and 64 callers of a batched model
  --sections sparse                               an embedding table, against torch RPC and Gloo
  --sections gpu                                  CUDA tensors between Python processes
"""

T = TypeVar("T")


@dataclass(frozen=True)
class Arguments:
    sections: list[str]
    only: list[str]
    sizes: list[int]
    few_sizes: list[int]
    python_sizes: list[int]
    rows: int
    rounds: int
    seconds: float
    bin: Path
    python: Path
    output: Path
    # For gpu_transfer, which has defaults of its own.
    gpu_options: list[str]


def explained(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Makes argparse show the ValueError's own message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return explained(lambda text: list(dict.fromkeys(map(parse, re.split(r"\s*,\s*", text)))))


def positive(number: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not 0 < number(text) < math.inf:
            raise ValueError(f"{text} is not a positive number")
        return number(text)

    return explained(parse)


def section(name: str) -> tuple[str, ...]:
    if name == "python":
        return PYTHON_SECTIONS
    if name not in SECTIONS:
        raise ValueError(f"{name!r} is not one of {', '.join(SECTIONS)}, python")
    return (name,)


def parse_arguments() -> Arguments:
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description="Compares tensorcall with its peers and with the hardware's floors.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--sections",
        type=list_of(section),
        help=f"any of {', '.join(SECTIONS)}, or python for all that begin so "
        "(default: all, or echo alone with --only or --bytes)",
    )
    add(
        "--only",
        type=list_of(str),
        help="patterns for CONTENDER or TRANSPORT/CONTENDER, with * as a wildcard",
    )
    add(
        "--bytes",
        type=list_of(parse_size),
        help=f"the echo's sizes (default: 8, 16, 32 and so on to 64M, and in Python {DEFAULT_PYTHON_SIZES})",
    )
    add("--rows", type=positive(int), default=30_000_000, help="of the sparse table (default: %(default)s)")
    add("--rounds", type=positive(int), help="rounds to take medians over (default: 5, and on a GPU 3)")
    add("--seconds", type=positive(float), default=0.1, help="sampling time a case (default: %(default)s)")
    add("--bin", type=Path, help="the folder with the programs (default: build/bin)")
    add("--python", type=Path, help="the interpreter of the Python sections (default: .venv/bin/python)")
    add("--output", type=Path, help="the JSON lines to write (default: bench.jsonl, beside that folder)")
    given = parser.parse_args()

    programs = (given.bin or ROOT / "build/bin").resolve()
    sections = [name for group in given.sections or [] for name in group]
    output = given.output or programs.parent / "bench.jsonl"
    for_gpu = {
        "only": ",".join(given.only or []),
        "bytes": ",".join(map(str, given.bytes or [])),
        "rounds": given.rounds,
        "seconds": given.seconds,
        "output": output.absolute().with_stem(f"{output.stem}-gpu"),
    }
    return Arguments(
        sections=sections or (["echo"] if given.only or given.bytes else list(SECTIONS)),
        only=given.only or ["*"],
        sizes=given.bytes or SWEEP,
        few_sizes=given.bytes or list_of(parse_size)(FEW_SIZES),
        python_sizes=given.bytes or list_of(parse_size)(DEFAULT_PYTHON_SIZES),
        rows=given.rows,
        rounds=given.rounds or 5,
        seconds=given.seconds,
        bin=programs,
        # Not resolved, since a virtual environment's interpreter is a link to one outside it.
        python=(given.python or ROOT / ".venv/bin/python").absolute(),
        output=output,
        gpu_options=[f"--{name}={value}" for name, value in for_gpu.items() if value],
    )
