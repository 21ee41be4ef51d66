"""Builds an sdist and manylinux wheels, with compilers and libraries from conda-forge."""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

import check
import wheels


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("--python", choices=wheels.PYTHONS, help="build only the wheel for this version")
    parser.add_argument(
        "--check", action="store_true", help="then run them in Debian 11 and in conda, as root"
    )
    parser.add_argument("--output", type=Path, default=wheels.ROOT / "dist", help="instead of dist/")
    arguments = parser.parse_args()
    if platform.machine() != "x86_64":
        sys.exit("dev: manylinux wheels are built only on x86-64. `pip wheel .` builds one for this machine.")
    if arguments.check and os.geteuid() != 0:
        sys.exit("dev: --check needs root, for debootstrap and chroot")
    versions = [arguments.python] if arguments.python else wheels.PYTHONS
    try:
        wheels.build(versions, arguments.output.resolve())
        if arguments.check:
            check.check(versions, arguments.output.resolve())
    except subprocess.CalledProcessError as error:
        sys.exit(f"dev: this failed with status {error.returncode}: {' '.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main()
