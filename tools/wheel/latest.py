"""Builds the sdist with conda-forge's latest compiler and libraries, as docs/installing.md tells users to."""

import os
import sys
from pathlib import Path

import conda
import wheels
from toolchain import LIBRARIES, TOOLS


def compile_with_latest(sdist: Path) -> tuple[Path, Path]:
    """Returns the environment and the wheel. A warning is an error."""
    specs = [f"python={wheels.PYTHONS[-1]}", "pip", "gxx", "ucx", *TOOLS, *LIBRARIES]
    prefix = wheels.with_build_tools(conda.environment("latest", specs))
    variables = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "CXX": "g++", "CMAKE_PREFIX_PATH": str(prefix)}
    wheels.say("building the sdist with conda-forge's latest compiler and libraries")
    wheel = wheels.compile_sdist(sdist, wheels.WORK / "latest", prefix, variables, {})
    if found := wheels.warnings(wheel):
        sys.exit("\n".join(found))
    return prefix, wheel
