"""Builds the sdist with conda-forge's latest compiler and libraries, as docs/installing.md tells users to."""

import os
import sys
from pathlib import Path

import build
import conda
from toolchain import LIBRARIES, TOOLS


def compile_with_latest(sdist: Path) -> tuple[Path, Path]:
    """Returns the environment and the wheel. A warning is an error."""
    specs = [f"python={build.PYTHONS[-1]}", "pip", "gxx", "ucx", *TOOLS, *LIBRARIES]
    prefix = build.with_build_tools(conda.environment("latest", specs))
    variables = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "CXX": "g++", "CMAKE_PREFIX_PATH": str(prefix)}
    build.say("building the sdist with conda-forge's latest compiler and libraries")
    wheel = build.compile_sdist(sdist, build.WORK / "latest", prefix, variables, {})
    if found := build.warnings(wheel):
        sys.exit("\n".join(found))
    return prefix, wheel
