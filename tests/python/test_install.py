"""Installs the package as users do, outside the checkout, in new environments that have no PyTorch."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
working_tree = runpy.run_path(str(ROOT / "tests/package/working_tree.py"))
VERSION = re.search(r"project\(tensorcall VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
C_AND_CPP_RUNTIMES = re.compile(r"lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+)\.so")

NUMPY_PROGRAM = """
import sys

imports = []
sys.addaudithook(lambda event, arguments: event == "import" and imports.append(arguments[0]))

import numpy as np
import tensorcall as tc

assert tc.__file__.startswith(sys.prefix)
agent = tc.ProcessGroupAgent()

@agent.serve
def scale(x, k=2.0):
    return x * k

with agent:
    if agent.rank == 0:
        print(agent.call(1, "scale", np.arange(3.0), k=3.0).tolist())
assert "numpy" in imports and "torch" not in imports
"""

FILES_PROGRAM = """
import numpy as np
import tensorcall as tc

tc.save({"weight": np.arange(3.0)}, "model.pt")
weight = tc.load("model.pt")["weight"]
print(type(weight).__name__, weight.tolist())
"""

# Each rank imports in another order, since the first library to be loaded is the one that gets shared.
TORCH_PROGRAM = """
import importlib, os, sys

for module in ["tensorcall", "ssl", "torch"][:: 1 if os.environ["RANK"] == "0" else -1]:
    importlib.import_module(module)
import ssl, tensorcall as tc, torch

assert tc.__file__.startswith(os.environ["PYTHONPATH"])
ssl.create_default_context()
# PyTorch's store runs on its own libuv.
store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
agent = tc.ProcessGroupAgent()
agent.serve(lambda x: x + 1, name="increment")
with agent:
    if agent.rank == 0:
        store.set("reply", str(agent.call(1, "increment", torch.ones(2)).tolist()))
        print(store.get("reply").decode())
"""


class Workshop:
    """A folder outside the checkout, where commands run without the checkout's variables."""

    def __init__(self, folder):
        self.folder = folder
        inherited = working_tree["build_environment"](folder)
        self.environment = {name: value for name, value in inherited.items() if not name.startswith("GIT_")}
        # pip clones into TMPDIR, and ccache knows the sources only there and from build/.
        self.environment |= {"TMPDIR": str(folder), "SKBUILD_BUILD_DIR": "build"}

    def run(self, *command, status=0, **variables):
        result = subprocess.run(
            command, cwd=self.folder, env=self.environment | variables, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout if status == 0 else result.stdout + result.stderr

    def install(self, name, *arguments):
        venv = self.folder / name
        self.run(sys.executable, "-m", "venv", venv)
        self.run(venv / "bin/python", "-m", "pip", "install", "--no-compile", *arguments)
        return venv


def package_in(venv):
    [package] = venv.glob("lib/python*/site-packages/tensorcall")
    return package


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    yield Workshop(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def from_git(workshop):
    repository = workshop.folder / "repository"
    working_tree["copy"](repository)

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return workshop.run("git", "-C", repository, *identity, *arguments, GIT_CONFIG_GLOBAL=os.devnull)

    git("init")
    git("add", "--all")
    git("commit", "--message=The working tree")
    url = f"git+{repository.as_uri()}@{git('rev-parse', 'HEAD').strip()}"
    venv = workshop.install("from-git", "--cache-dir", workshop.folder / "cache", url)
    shutil.rmtree(repository)
    return venv


@pytest.fixture(scope="module")
def wheel(workshop, from_git):
    """pip keeps the wheel that it builds from a commit, which saves building another."""
    [wheel] = workshop.folder.glob("cache/wheels/**/tensorcall-*.whl")
    return wheel


@pytest.fixture(scope="module")
def from_wheel(workshop, wheel):
    return workshop.install("from wheel", wheel)


@pytest.fixture(params=["from_git", "from_wheel"])
def venv(request):
    return request.getfixturevalue(request.param)


def test_two_ranks_call_each_other_without_asking_for_torch(workshop, venv):
    output = workshop.run(venv / "bin/tensorcall", "run", "-n", "2", venv / "bin/python", "-c", NUMPY_PROGRAM)
    assert output == "[0.0, 3.0, 6.0]\n"


def test_saves_and_loads_arrays_without_torch(workshop, venv):
    assert workshop.run(venv / "bin/python", "-c", FILES_PROGRAM) == "ndarray [0.0, 1.0, 2.0]\n"


def test_the_command_measures(workshop, venv):
    output = workshop.run(venv / "bin/tensorcall", "bench", "--transport=tcp", "--bytes=8", "--json")
    assert json.loads(output)["bytes"] == 8


def test_the_command_and_the_package_have_the_projects_version(workshop, venv):
    assert workshop.run(venv / "bin/python", "-m", "tensorcall", "--version") == f"tensorcall {VERSION}\n"
    program = (
        "import importlib.metadata as m, tensorcall as tc; print(tc.__version__, m.version('tensorcall'))"
    )
    assert workshop.run(venv / "bin/python", "-c", program) == f"{VERSION} {VERSION}\n"


def test_the_command_gives_a_ranks_status_and_none_of_pythons_signal_settings(workshop, from_wheel):
    run = [from_wheel / "bin/tensorcall", "run", "-n", "1"]
    workshop.run(*run, "sh", "-c", "exit 7", status=7)
    ignored = int(workshop.run(*run, "grep", "SigIgn", "/proc/self/status").split()[1], 16)
    assert not any(ignored >> (number - 1) & 1 for number in (signal.SIGPIPE, signal.SIGXFSZ))


def test_the_wheel_is_small_and_typed(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {"tensorcall/py.typed", "tensorcall/_native.pyi"} <= names
    assert {name.split("/")[0] for name in names} == {"tensorcall", f"tensorcall-{VERSION}.dist-info"}
    assert wheel.stat().st_size < 15 << 20


@pytest.mark.parametrize("binary", ["_native.*.so", "bin/tensorcall"])
def test_the_wheel_takes_only_the_c_and_cpp_runtimes_from_the_system(workshop, from_wheel, binary):
    package = package_in(from_wheel)
    [path] = package.glob(binary)
    loaded = dict(re.findall(r"(\S+) => (.+?)(?: \(0x\w+\))?$", workshop.run("ldd", path), re.MULTILINE))
    others = {name: Path(found) for name, found in loaded.items() if not C_AND_CPP_RUNTIMES.match(name)}

    assert any("libuv" in name for name in others)
    assert {found.parent.resolve() for found in others.values()} == {package / "lib"}
    # Under its usual name, a copy would stand in for the library that ssl or PyTorch asks for.
    for name, found in others.items():
        assert name.startswith(("tensorcall-", "libtensorcall."))
        assert f"soname: [{name}]" in workshop.run("readelf", "--dynamic", found, LC_ALL="C")


def test_the_wheel_lets_the_interpreter_choose_its_cpp_runtime(workshop, from_git):
    """conda's Python names its own libstdc++ in an RPATH, which the loader ignores for a library with a
    RUNPATH. PyTorch would then find the system's older one loaded."""
    package = package_in(from_git)
    for library in [*package.glob("_native.*.so"), *package.glob("lib/*.so*")]:
        dynamic = workshop.run("readelf", "--dynamic", library, LC_ALL="C")
        assert "(RPATH)" in dynamic and "(RUNPATH)" not in dynamic, library


def test_the_extension_leaves_the_end_of_a_thread_to_glibc(workshop, from_git):
    """With conda's older builds of libstdc++, a thread that has run a handler would abort as it ends."""
    [extension] = package_in(from_git).glob("_native.*.so")
    imported = workshop.run("nm", "--dynamic", "--undefined-only", extension)
    assert re.findall(r"__cxa_thread_atexit\w*", imported) == ["__cxa_thread_atexit_impl"]


def test_the_wheel_has_the_notices_of_what_it_carries(from_wheel):
    package = package_in(from_wheel)
    index = dict(re.findall(r"^(\S+): (\S+)", (package / "notices/README").read_text(), re.MULTILINE))
    bundled = {path.name.removeprefix("tensorcall-") for path in package.glob("lib/tensorcall-*")}
    compiled_in = {"CLI.hpp", "format.h", "json.hpp", "nanobind.h", "robin_map.h"}

    assert bundled and bundled | compiled_in <= index.keys()
    for owner in index.values():
        assert any(
            "copyright" in path.read_text().lower() for path in (package / "notices" / owner).iterdir()
        )


def test_the_wheel_has_thrifts_notice_or_says_that_it_lacks_it(from_wheel):
    notices = package_in(from_wheel) / "notices"
    [line] = re.findall(r"^libthrift.*", (notices / "README").read_text(), re.MULTILINE)
    # On a slim image, dpkg installs nothing in /usr/share/doc but the copyright files.
    installed = Path("/usr/share/doc/thrift-compiler").glob("NOTICE")
    carried = [path.read_text() for path in notices.glob(f"{line.split()[1]}/NOTICE")]
    assert carried == [path.read_text() for path in installed]
    assert line.endswith("NO NOTICE WAS FOUND") == (not carried)


@pytest.mark.parametrize("exists", [True, False])
def test_thrifts_notice_is_copied_or_reported_as_missing(tmp_path, exists):
    notice, folder = tmp_path / "given", tmp_path / "notices"
    if exists:
        notice.write_text("Apache Thrift")
    libraries = subprocess.check_output(["pkg-config", "--variable=libdir", "thrift"], text=True).strip()
    gather = [sys.executable, ROOT / "tools/wheel/notices.py", folder, Path(libraries, "libthrift.so")]
    done = subprocess.run([*gather, "--thrift-notice", notice], capture_output=True, text=True, check=True)

    assert [path.read_text() for path in folder.glob("*/NOTICE")] == (["Apache Thrift"] if exists else [])
    for report in (done.stderr, (folder / "README").read_text()):
        assert (f"At {notice}, NO NOTICE WAS FOUND" in report) != exists


def test_a_cpp_program_builds_against_the_wheel(workshop, from_wheel):
    command, build = from_wheel / "bin/tensorcall", workshop.folder / "consumer"
    folder = workshop.run(command, "--cmake-dir").strip()
    assert Path(folder).is_relative_to(package_in(from_wheel).resolve())
    options = [f"-Dtensorcall_DIR={folder}", f"-DPROGRAM={ROOT / 'tests/package/runtime.cpp'}"]
    workshop.run("cmake", "-S", ROOT / "tests/package/consumer", "-B", build, *options)
    workshop.run("cmake", "--build", build)
    assert workshop.run(command, "run", "-n", "2", build / "app") == "one runtime\n"


def test_the_extension_exports_only_its_init_function(workshop, from_wheel):
    [extension] = package_in(from_wheel).glob("_native.*.so")
    symbols = workshop.run("nm", "--dynamic", "--defined-only", extension)
    assert [line.split()[-1] for line in symbols.splitlines()] == ["PyInit__native"]


def test_the_wheel_shares_a_process_with_torch_and_ssl(workshop, from_wheel):
    path = workshop.folder / "path"
    path.mkdir()
    (path / "tensorcall").symlink_to(package_in(from_wheel))
    command = [from_wheel / "bin/tensorcall", "run", "-n", "2", sys.executable, "-c", TORCH_PROGRAM]
    assert workshop.run(*command, PYTHONPATH=str(path)) == "[2.0, 2.0]\n"


def test_a_missing_library_gets_a_message_that_names_the_packages(workshop):
    source = workshop.folder / "source"
    working_tree["copy"](source)
    command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", source]
    output = workshop.run(*command, status=1, PKG_CONFIG_LIBDIR=os.devnull, PKG_CONFIG_PATH="")

    advice = set(output.partition("apt-get install")[2].split())
    needed = re.search(r"^BUILD_PACKAGES=\(([^)]+)", (ROOT / "dev").read_text(), re.MULTILINE)[1].split()
    # pip brings CMake and Ninja.
    assert {package.split(":")[0] for package in needed} - advice == {"cmake", "ninja-build"}
