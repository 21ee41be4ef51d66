"""Installs Python with its headers and pip, from conda-forge. Usage: fetch_python.py VERSION FOLDER

A release of Debian offers only one version of Python, and the GPU machine may have another.
"""

import asyncio
import sys

import rattler  # type: ignore[import-not-found, unused-ignore]
from rattler.exceptions import SolverError  # type: ignore[import-not-found, unused-ignore]


async def fetch(version: str, folder: str) -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], [f"python={version}", "pip"], virtual_packages=machine)
    await rattler.install(packages, folder, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(fetch(*sys.argv[1:]))
    except SolverError as error:
        sys.exit(f"conda-forge has no Python {sys.argv[1]} for this machine. {error}".strip())
