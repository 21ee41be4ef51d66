"""Runs clang-tidy on source files and the project's headers that they include.

Usage: tidy.py BUILD_DIR SOURCE...

clang-tidy spends half a minute in system headers, and walks them again for every translation unit. So all
files are checked in a few units, within each of which their private names must differ. BUILD_DIR must be
configured with Ninja, and without precompiled headers or a unity build.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The folders of each unit, with the slowest first. A file is in the last that has it, or the first.
UNITS = (
    (),
    ("tests/agents", "tests/cli", "tests/security"),
    ("tests/core", "tests/rpc", "tests/serde", "tests/transport"),
    ("bench", "cli", "examples"),
    ("tests/chaos", "tests/fuzz", "tests/main.cpp", "tests/python", "tests/resources"),
    ("tests/cuda", "tests/training"),
    ("tests/simulation",),
    # libtorch has a fmt of its own.
    ("examples/websocket", "tests/gateway", "tests/python/libtorch_peer.cpp"),
)
# Every program, and every fuzz target, defines these.
ENTRY_POINTS = ("main", "seeds", "test_one")


def generate_headers(build: Path) -> None:
    ninja = ["ninja", "-C", str(build)]
    outputs = subprocess.check_output([*ninja, "-t", "targets", "rule", "CUSTOM_COMMAND"], text=True)
    if headers := [output for output in outputs.splitlines() if output.endswith(".h")]:
        subprocess.run([*ninja, *headers], check=True)


def preprocessor_flags(build: Path) -> dict[Path, list[str]]:
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"].replace(" -isystem ", " -isystem"))
        # NDEBUG would hide the assertions.
        kept = [word for word in words if word.startswith(("-I", "-D", "-isystem")) and word != "-DNDEBUG"]
        flags[Path(entry["file"]).resolve()] = kept
    return flags


def unit_of(source: Path) -> int:
    inside = source.relative_to(ROOT).is_relative_to
    return max((number for number, folders in enumerate(UNITS) if any(map(inside, folders))), default=0)


def inclusion(source: Path, number: int) -> str:
    text = source.read_text()
    names = [name for name in ENTRY_POINTS if re.search(rf"^\w\S* {name}\(.*{{", text, re.MULTILINE)]
    lines = [f"#define {name} {name}_{number}  // NOLINT" for name in names]
    return "\n".join([*lines, f'#include "{source}"', *(f"#undef {name}" for name in names), ""])


class Tidy:
    def __init__(self, flags: dict[Path, list[str]]) -> None:
        self.flags = flags
        folders = (path for path in ROOT.iterdir() if not path.name.startswith((".", "build")))
        self.header_filter = "|".join(f"^{re.escape(str(folder))}/" for folder in folders)

    def run(self, batch: list[Path]) -> subprocess.CompletedProcess[str]:
        flags = dict.fromkeys(flag for source in batch for flag in self.flags[source])
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
            unit.writelines(inclusion(source, number) for number, source in enumerate(batch))
            unit.flush()
            command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
            command += [f"--header-filter={self.header_filter}", unit.name]
            command += ["--", "-std=c++20", "-ferror-limit=0", *flags]
            return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main() -> int:
    build, *sources = (Path(argument).resolve() for argument in sys.argv[1:])
    generate_headers(build)
    tidy = Tidy(preprocessor_flags(build))

    units: list[list[Path]] = [[] for _ in UNITS]
    # A header that declares an entry point must be read before that is renamed.
    for source in sorted(sources, key=lambda source: (source.name != "support.cpp", source)):
        if source in tidy.flags:
            units[unit_of(source)].append(source)
        else:
            print(f"skipping {source.relative_to(ROOT)}, which is not built on this machine")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(tidy.run, filter(None, units))
        findings = [result.stdout for result in results if result.returncode != 0]
    print(*findings, sep="", end="")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
