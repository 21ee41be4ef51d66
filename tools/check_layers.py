"""Checks that each C++ file includes only what its folder may know. Usage: check_layers.py [ROOT]"""

import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LIBRARY = {"core", "serde", "transport", "rpc", "agents"}

# The folders whose private headers a folder may include, besides its own. All may include public headers.
MAY_INCLUDE: dict[str, set[str]] = {
    "include": set(),
    "core": set(),
    "transport": {"core"},
    "serde": {"core"},
    "rpc": {"core", "serde", "transport"},
    "agents": {"core", "serde", "transport", "rpc"},
    "gateway": LIBRARY,
    "training": set(),
    "python": LIBRARY,
    "cli": set(),
    "examples": set(),
    "bench": LIBRARY | {"cli", "examples"},
    "tests": LIBRARY | {"training", "cli", "bench"},
}
MAY_NAME_BACK_ENDS = {"agents", "gateway", "bench", "tests"}
# Every other folder in transport/ is a back end.
SHARED_BY_BACK_ENDS = {"bulk", "stream"}

# No other header includes it.
FOR_LIBTORCH = "include/tensorcall/torch.h"

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)[>"]')
STANDARD_HEADER = re.compile(r"[a-z_]+")
SUFFIXES = {".h", ".cpp"}


def back_end(path: str) -> str | None:
    """Returns "tcp" for a path under transport/tcp/."""
    match path.split("/"):
        case ["transport", folder, _, *_] if folder not in SHARED_BY_BACK_ENDS:
            return folder
    return None


def objection(source: str, header: str) -> str | None:
    """Says why `source` may not include `header`, if it may not."""
    folder, target = source.split("/")[0], header.split("/")[0]
    if target == "tensorcall":
        return None
    if folder == "include":
        if STANDARD_HEADER.fullmatch(header) or (source == FOR_LIBTORCH and target in ("ATen", "c10")):
            return None
        return "a public header may include only public and standard headers"
    if target in MAY_INCLUDE and target != folder and target not in MAY_INCLUDE[folder]:
        return f"{folder}/ may not include {target}/"
    if back_end(header) not in (None, back_end(source)) and folder not in MAY_NAME_BACK_ENDS:
        return "only agents/ may name a concrete transport"
    return None


def includes(root: Path, file: Path) -> Iterator[tuple[int, str]]:
    """Yields line numbers and headers. One that is named relative to the file is given from the root."""
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), start=1):
        if match := INCLUDE.match(line):
            delimiter, header = match.groups()
            if delimiter == '"' and (file.parent / header).exists():
                header = f"{file.parent.relative_to(root)}/{header}"
            yield number, posixpath.normpath(header).removeprefix("include/")


def violations(root: Path) -> Iterator[str]:
    for folder in sorted(root.iterdir()):
        if folder.name.startswith((".", "build")) or (folder / "CMakeCache.txt").exists():
            continue
        files = sorted(file for file in folder.rglob("*") if file.suffix in SUFFIXES)
        if files and folder.name not in MAY_INCLUDE:
            yield f"{folder.name}/: give this folder its place in {Path(__file__).name}"
            continue
        for file in files:
            source = file.relative_to(root).as_posix()
            for number, header in includes(root, file):
                if reason := objection(source, header):
                    yield f"{source}:{number}: includes {header}, but {reason}"


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]
    found = list(violations(root))
    for violation in found:
        print(violation)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
