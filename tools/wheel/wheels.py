"""Builds the sdist, and from it a manylinux wheel for each version of Python."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import conda
import notices
from toolchain import PLATFORM, Toolchain, require_one_runtime

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build-wheel"
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
PINS = ("--constraint", ROOT / "tools/requirements/test.txt")
# A developer's settings for other builds.
PERSONAL = {"CMAKE_ARGS", "CPATH", "CPLUS_INCLUDE_PATH", "CXX", "CXXFLAGS", "LDFLAGS", "LD_LIBRARY_PATH"}
PERSONAL |= {"LIBRARY_PATH", "PKG_CONFIG_PATH", "PYTHONPATH"}


def say(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, cwd: Path = ROOT, **variables: str) -> None:
    inherited = {name: value for name, value in os.environ.items() if name not in PERSONAL}
    subprocess.run(command, cwd=cwd, env=inherited | variables, check=True)


def pip(prefix: Path, *arguments: str | Path, **variables: str) -> None:
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    run(prefix / "bin/python", "-m", "pip", "--quiet", *arguments, cwd=ROOT, **quiet, **variables)


def with_build_tools(prefix: Path) -> Path:
    pip(prefix, "install", "--no-warn-script-location", *PINS, "nanobind", "scikit-build-core")
    return prefix


def python(version: str) -> Path:
    return conda.environment(f"python{version}", [f"python={version}", "pip"])


def thrift_notice() -> Path:
    """conda-forge leaves it out, and slim images install no docs, so this unpacks Debian's package."""
    notice = ROOT / ".cache/thrift/NOTICE"
    if notice.exists():
        return notice
    notice.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            # Under root, apt would change to a user of its own, who may not write to the folder.
            run(
                "apt-get", "-qq", "-oAPT::Sandbox::User=root", "download", "thrift-compiler", cwd=Path(folder)
            )
            run("dpkg-deb", "--extract", *Path(folder).glob("*.deb"), folder)
            shutil.copyfile(Path(folder, "usr/share/doc/thrift-compiler/NOTICE"), notice)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(
                f"dev: a wheel needs Apache Thrift's NOTICE, which could not be had from Debian: {error}\n"
                f"Run `apt-get update`, or copy that file from Thrift's source to {notice}."
            )
    return notice


def build_sdist(folder: Path) -> Path:
    for old in folder.glob("tensorcall-*.tar.gz"):
        old.unlink()
    program = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", program, folder)
    [sdist] = folder.glob("tensorcall-*.tar.gz")
    return sdist


def compile_sdist(
    sdist: Path, work: Path, prefix: Path, variables: Mapping[str, str], definitions: Mapping[str, str]
) -> Path:
    """Returns a wheel for the Python in `prefix`. The paths never change, so ccache knows the layers."""
    shutil.rmtree(work, ignore_errors=True)
    shutil.unpack_archive(sdist, work)
    [source] = work.iterdir()
    cuda = Path(sysconfig.get_path("purelib"), "nvidia/cu13")
    definitions = {"CUDAToolkit_ROOT": str(cuda), "CMAKE_CXX_COMPILER_LAUNCHER": "ccache", **definitions}
    settings = [f"--config-settings=cmake.define.{name}={value}" for name, value in definitions.items()]
    # A new compiler or library should show all its errors at once.
    settings += ["--config-settings=build-dir=build", "--config-settings=build.tool-args=-k0"]
    options = ["--no-build-isolation", "--no-deps", f"--log={work / 'log'}", *settings]
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
    variables = {"CCACHE_BASEDIR": str(ROOT), "CMAKE_BUILD_PARALLEL_LEVEL": jobs, **variables}
    try:
        pip(prefix, "wheel", *options, "--wheel-dir", work, source, **variables)
    except subprocess.CalledProcessError:
        sys.exit(
            f"{(work / 'log').read_text()}dev: the build failed. Its output is above, and in {work / 'log'}."
        )
    [wheel] = work.glob("*.whl")
    return wheel


def warnings(wheel: Path) -> list[str]:
    """The compiler's, from when `compile_sdist` built it."""
    return re.findall(r"\S+: warning: .*", (wheel.parent / "log").read_text())


def require_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        index = archive.read("tensorcall/notices/README").decode()
    if notices.NOT_FOUND in index:
        sys.exit(
            f"{index}\nThe wheel lacks a notice. If conda's package cache is gone, delete {conda.CACHE}."
        )
    # The build leaves out what it finds no headers for.
    for header in ("cuda.h", "ucp.h"):
        if header not in index:
            sys.exit(f"The wheel was built without {header}.")


def wheels_for(version: str, folder: Path) -> list[Path]:
    return list(folder.glob(f"tensorcall-*-cp{version.replace('.', '')}-*.whl"))


def build(versions: Iterable[str], folder: Path) -> None:
    notice, toolchain = thrift_notice(), Toolchain()
    definitions = toolchain.definitions() | {"TENSORCALL_THRIFT_NOTICE": str(notice)}
    folder.mkdir(parents=True, exist_ok=True)
    sdist = build_sdist(folder)
    for version in versions:
        prefix = with_build_tools(python(version))
        say(f"building the wheel for Python {version}")
        for old in wheels_for(version, folder):
            old.unlink()
        variables = toolchain.variables()
        wheel = compile_sdist(sdist, WORK / "manylinux", prefix, variables, definitions)
        for warning in warnings(wheel):
            say(warning)
        require_contents(wheel)
        require_one_runtime(next(wheel.parent.glob("*/build")))
        # The wheel has its libraries already, so this only checks it against the policy and sets the tag.
        repair = ["repair", "--plat", PLATFORM, "--only-plat", "--wheel-dir", str(folder), str(wheel)]
        run(sys.executable, "-m", "auditwheel", *repair, cwd=ROOT, PATH=variables["PATH"])
