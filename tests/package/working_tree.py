"""Copies the working tree, for tests that build it as a user would."""

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def copy(destination: Path) -> None:
    """Takes the files as they are now, committed or not, and leaves what was built from them."""

    def built(folder: str, names: list[str]) -> list[str]:
        if Path(folder) != ROOT:
            return ["__pycache__"]
        return [name for name in names if name.startswith((".", "build", "dist")) and name != ".gitignore"]

    shutil.copytree(ROOT, destination, ignore=built)


def build_environment(base: Path) -> dict[str, str]:
    """Variables for building a copy that lies in `base`.

    ccache makes the paths in `base` relative, as ./dev has it do in the checkout. So a Release build in the
    copy's build/ reuses the objects that were compiled for the other tests.
    """
    personal = {"CXXFLAGS", "CMAKE_BUILD_TYPE", "LD_LIBRARY_PATH", "PYTHONPATH"}
    inherited = {name: value for name, value in os.environ.items() if name not in personal}
    return inherited | {"CCACHE_BASEDIR": str(base.resolve())}
