"""Runs clang-tidy on source files and the project's headers that they include.

Usage: tidy.py BUILD_DIR SOURCE...

clang-tidy spends most of its time in system headers, which it walks again for every file. So the files of
a folder are checked as one translation unit. Those that cannot share one, because their private names
clash, move to another. BUILD_DIR must be configured with Ninja, and without precompiled headers or a unity
build.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMPILE_ERROR = re.compile(r"^(?:(.+?):\d+:\d+: )?error: .*\[clang-diagnostic-error\]$", re.MULTILINE)
# clang-tidy refuses to run with no check, so this names a cheap one.
PARSE_ONLY = "--checks=-*,readability-duplicate-include"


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


class Tidy:
    def __init__(self, flags: dict[Path, list[str]]) -> None:
        self.flags = flags
        folders = (path for path in ROOT.iterdir() if not path.name.startswith((".", "build")))
        self.header_filter = "|".join(f"^{re.escape(str(folder))}/" for folder in folders)

    def run(self, batch: list[Path], *options: str) -> subprocess.CompletedProcess[str]:
        flags = dict.fromkeys(flag for source in batch for flag in self.flags[source])
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
            unit.writelines(f'#include "{source}"\n' for source in batch)
            unit.flush()
            command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", *options]
            command += [f"--header-filter={self.header_filter}", unit.name]
            command += ["--", "-std=c++20", "-ferror-limit=0", *flags]
            return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def split(self, sources: list[Path]) -> list[list[Path]]:
        """Divides the sources into batches that compile, or that hold a single file."""
        if len(sources) == 1:
            return [sources]
        blamed = set(COMPILE_ERROR.findall(self.run(sources, PARSE_ONLY).stdout))
        if not blamed:
            return [sources]
        moved = [source for source in sources if str(source) in blamed]
        if len(moved) in (0, len(sources)):
            moved = sources[::2]
        return self.split([source for source in sources if source not in moved]) + self.split(moved)


def main() -> int:
    build, *sources = (Path(argument).resolve() for argument in sys.argv[1:])
    generate_headers(build)
    tidy = Tidy(preprocessor_flags(build))

    by_folder = defaultdict(list)
    for source in sorted(sources):
        if source in tidy.flags:
            by_folder[source.relative_to(ROOT).parts[0]].append(source)
        else:
            print(f"skipping {source.relative_to(ROOT)}, which is not built on this machine")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        batches = [batch for split in pool.map(tidy.split, by_folder.values()) for batch in split]
        # The longest first, so that the cores finish together.
        results = pool.map(tidy.run, sorted(batches, key=len, reverse=True))
        findings = [result.stdout for result in results if result.returncode != 0]
    print(*findings, sep="", end="")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
