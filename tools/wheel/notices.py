"""Gathers the notices of the code that a wheel carries, from the packages that it was built with.

cmake/bundle.cmake runs this with the interpreter that the wheel is for, so it uses only the standard library.
"""

import argparse
import functools
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

NOT_FOUND = "NO NOTICE WAS FOUND"
HEADING = """\
tensorcall carries code from these projects, as shared libraries in lib/ or compiled into its own files.
Each one's notices are in the folder of its name. They do not state the terms of tensorcall itself.

"""


class Package(NamedTuple):
    name: str
    version: str
    notices: list[Path]


@functools.cache
def conda_records(prefix: Path) -> list[Any]:
    return [json.loads(record.read_text()) for record in prefix.glob("conda-meta/*.json")]


def from_conda(file: Path) -> Package | None:
    for prefix in file.parents:
        for record in conda_records(prefix):
            if str(file.relative_to(prefix)) in record["files"]:
                # Most licences stay in the package cache.
                cached = Path(record.get("extracted_package_dir", prefix), "info/licenses").rglob("*")
                installed = [prefix / name for name in record["files"] if name.startswith("share/licenses/")]
                notices = [path for path in (*cached, *installed) if path.is_file()]
                return Package(record["name"], record["version"], notices)
    return None


def from_pip(file: Path) -> Package | None:
    for name in file.parts:
        for found in importlib.metadata.distributions(name=name):
            paths = [Path(str(path.locate())).resolve() for path in found.files or ()]
            if file in paths:
                notices = [path for path in paths if re.match("LICEN[CS]E|NOTICE|COPYING", path.name.upper())]
                return Package(name, found.version, notices)
    return None


def from_dpkg(file: Path) -> Package | None:
    def query(*arguments: str) -> str:
        return subprocess.run(["dpkg-query", *arguments], capture_output=True, text=True).stdout

    if not shutil.which("dpkg-query"):
        return None
    # A package may list a file of /usr/lib under /lib.
    owner = re.match(
        r"([^\s:,]+)[^\s,]*(?=: /)", query("--search", str(file), str(file).removeprefix("/usr"))
    )
    if not owner:
        return None
    folder = Path("/usr/share/doc", owner[1])
    notices = [*folder.glob("copyright"), *folder.glob("NOTICE*")]
    texts = "".join(path.read_text(errors="replace") for path in folder.glob("copyright"))
    notices += {Path(name) for name in re.findall(r"/usr/share/common-licenses/[\w.-]*\w", texts)}
    version = query("--show", "--showformat=${Version}", owner[0])
    return Package(owner[1], version, [path for path in notices if path.is_file()])


def copy_notices(file: Path, folder: Path, thrift_notice: Path) -> str:
    """Returns the file's line in the index."""
    real = file.resolve()
    package = from_conda(real) or from_pip(real) or from_dpkg(real)
    if not package or not package.notices:
        return f"{file.name}: {NOT_FOUND}"
    (folder / package.name).mkdir(exist_ok=True)
    for notice in package.notices:
        shutil.copyfile(notice, folder / package.name / notice.name)
    line = f"{file.name}: {package.name} {package.version}"
    # The Apache licence requires a copy of a project's NOTICE, and the library's packages leave it out.
    # OpenSSL has the same licence, but no such file.
    if file.name.startswith("libthrift"):
        if not thrift_notice.is_file():
            return f"{line}, with its licence alone. At {thrift_notice}, {NOT_FOUND}"
        shutil.copyfile(thrift_notice, folder / package.name / "NOTICE")
    return line


def quote_notice(header: Path, folder: Path) -> str:
    comment = (
        re.match(r"\s*/\*.*?\*/", header.read_text(errors="replace"), re.DOTALL) if header.exists() else None
    )
    if not comment or "Copyright" not in comment[0]:
        return f"{header.name}: {NOT_FOUND}"
    (folder / header.stem).mkdir(exist_ok=True)
    (folder / header.stem / "NOTICE").write_text(comment[0] + "\n")
    return f"{header.name}: {header.stem}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", type=Path, nargs="+", help="files of conda's, pip's or Debian's packages")
    parser.add_argument(
        "--quote", type=Path, nargs="*", default=[], help="headers that open with their notice"
    )
    parser.add_argument("--thrift-notice", type=Path, required=True, help="Apache Thrift's NOTICE file")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    lines = [copy_notices(file, arguments.folder, arguments.thrift_notice) for file in arguments.files]
    lines += [quote_notice(header, arguments.folder) for header in arguments.quote]
    (arguments.folder / "README").write_text(HEADING + "".join(f"{line}\n" for line in sorted(lines)))
    # Whoever installs from source passes nothing on, so only ./dev wheel makes this an error.
    for line in lines:
        if line.endswith(NOT_FOUND):
            print(f"tensorcall: {line}. Add it before you pass this wheel on.", file=sys.stderr)


if __name__ == "__main__":
    main()
