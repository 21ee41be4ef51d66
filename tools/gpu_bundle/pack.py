"""Gathers what ./dev gpu-bundle has built. Usage: pack.py BUILD_DIR WHEELS_DIR PYTHON_VERSION BUNDLE_DIR"""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOST_BYTES = 50 << 20
# As in cmake/bundle.cmake. A machine that runs PyTorch has these, and its driver needs its own.
RUNTIMES = re.compile(r"lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+)\.")
SOURCES = (
    "pyproject.toml",
    "bench/driver/*.py",
    "bench/gpu_transfer/*.py",
    "bench/gpu_weight_sync/*.py",
    "bench/python_echo/*.py",
    "examples/weight_sync.py",
    "tests/cuda/stand_in/with_driver",
    "tests/python/captures.py",
    "tests/python/conftest.py",
    "tests/python/support.py",
    "tests/python/*cuda*.py",
)


def matching(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern)) or sys.exit(f"pack: there is no {folder / pattern}")


def copy(source: Path, destination: Path) -> None:
    """Follows symbolic links, so the bundle has none."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)


def libraries_of(binary: Path) -> dict[str, Path]:
    """Those that it loads, directly or not, apart from the runtimes and the driver."""
    listing = subprocess.check_output(["ldd", binary], text=True)
    found = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", listing, re.MULTILINE)
    return {name: Path(path) for name, path in found if not RUNTIMES.match(name) and name != "libcuda.so.1"}


def copy_binaries(binaries: Iterable[Path], folder: Path) -> None:
    """Their libraries go into ../lib/, where the copies look for them."""
    copies = {}
    for binary in binaries:
        copies[folder / binary.name] = binary
        copies |= {folder.parent / "lib" / name: path for name, path in libraries_of(binary).items()}
    for destination, source in copies.items():
        copy(source, destination)
        # With their symbol tables, the bundle would be over its limit.
        subprocess.run(["strip", "--strip-unneeded", destination], check=True)
        subprocess.run(["patchelf", "--set-rpath", "$ORIGIN/../lib", destination], check=True)


def pack(build: Path, wheels: Path, python_version: str, bundle: Path) -> None:
    shutil.rmtree(bundle, ignore_errors=True)
    copy(Path(__file__).with_name("runner.py"), bundle / "run")
    (bundle / "python-version").write_text(f"{python_version}\n")
    for pattern in SOURCES:
        for source in matching(ROOT, pattern):
            copy(source, bundle / source.relative_to(ROOT))
    for wheel in matching(wheels, "*.whl"):
        copy(wheel, bundle / "wheels" / wheel.name)
    copy_binaries(matching(build, "tests/bin/cuda_test"), bundle / "bin")
    copy_binaries(matching(build, "tests/cuda/stand_in/lib/*.so*"), bundle / "stand_in")


def main(build: str, wheels: str, python_version: str, bundle: str) -> None:
    pack(Path(build), Path(wheels), python_version, Path(bundle))
    size = sum(path.stat().st_size for path in Path(bundle).rglob("*"))
    if size > MOST_BYTES:
        sys.exit(f"pack: {bundle} has {size / 2**20:.1f} MiB, and may have {MOST_BYTES >> 20}")
    print(f"{bundle} has {size / 2**20:.1f} MiB. Copy it to a machine with Python {python_version}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
