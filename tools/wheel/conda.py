"""Makes an environment of conda-forge's packages. Usage: conda.py FOLDER [--no-deps] SPEC..."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

CACHE = Path(__file__).resolve().parents[2] / ".cache/conda"


def environment(name: str, specs: Sequence[str], prepare: Callable[[Path], object] | None = None) -> Path:
    """Keeps the environment for as long as `specs` stay the same. `prepare` runs once on a new one."""
    folder = CACHE / name
    stamp, wanted = folder / "specs.txt", "\n".join(specs)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"dev: installing {' '.join(specs)} in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run([sys.executable, __file__, folder, *specs], check=True)
        if prepare:
            prepare(folder)
        stamp.write_text(wanted)
    return folder


async def install(folder: str, *specs: str) -> None:
    import rattler  # type: ignore[import-not-found, unused-ignore]
    from rattler.exceptions import SolverError  # type: ignore[import-not-found, unused-ignore]

    async def solve(*wanted: str) -> Any:
        try:
            return await rattler.solve(
                ["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect()
            )
        except SolverError as error:
            sys.exit(f"conda-forge cannot provide {' '.join(wanted)} on this machine. {error}".strip())

    if specs[0] == "--no-deps":
        packages = [
            package
            for spec in specs[1:]
            for package in await solve(spec)
            if package.name.normalized == spec.partition("=")[0]
        ]
    else:
        packages = await solve(*specs)
    await rattler.install(packages, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(*sys.argv[1:]))
    # rattler's threads sometimes crash while Python finalises, which is why this has a process of its own.
    os._exit(0)
