"""Builds examples/hello.cpp in an outside project, in both supported ways, and runs it on two ranks."""

import json
import os
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD_DIR = Path(os.environ["BUILD_DIR"])
CMAKE = os.environ["CMAKE"]


def run(*command: str | Path) -> None:
    # The outside project checks that it has no flags or build type, so it must not inherit any.
    inherited = {"CXXFLAGS", "CMAKE_BUILD_TYPE", "LD_LIBRARY_PATH"}
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    subprocess.run(command, env=environment, check=True)


def build_consumer(build: Path, *options: str) -> None:
    program = f"-DPROGRAM={ROOT / 'examples/hello.cpp'}"
    run(CMAKE, "-S", HERE / "consumer", "-B", build, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", program, *options)
    run(CMAKE, "--build", build, "--parallel", str(len(os.sched_getaffinity(0))))


def imposed_flags(build: Path) -> list[str]:
    """The flags that the outside program was compiled with, apart from its language standard."""
    commands = json.loads((build / "compile_commands.json").read_text())
    [command] = (entry["command"] for entry in commands if entry["file"].endswith("hello.cpp"))
    words = shlex.split(command.replace(" -isystem ", " -I"))
    return [word for word in words if word.startswith(("-I", "-D", "-W", "-O", "-f"))]


class OutsideProject(unittest.TestCase):
    def test_finds_the_installed_package_after_it_was_moved(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            first, moved, build = (Path(directory, name) for name in ("first", "moved", "build"))
            run(CMAKE, "--install", BUILD_DIR, "--prefix", first)
            first.rename(moved)

            build_consumer(build, f"-DCMAKE_PREFIX_PATH={moved}", f"-DVERSION={os.environ['VERSION']}")
            run(moved / "bin/tensorcall", "run", "-n", "2", build / "app")

            self.assertEqual(imposed_flags(build), [f"-I{moved}/include"])
            [targets] = moved.rglob("tensorcall-targets.cmake")
            self.assertIn('INTERFACE_LINK_LIBRARIES "Threads::Threads"', targets.read_text())

    def test_adds_the_sources_as_a_subdirectory(self) -> None:
        # Kept between runs, so that only what changed is compiled again.
        build = BUILD_DIR / "tests/package/subdirectory"
        build_consumer(build, f"-DSOURCE_DIR={ROOT}")
        run(os.environ["TENSORCALL"], "run", "-n", "2", build / "app")
        self.assertEqual(imposed_flags(build), [f"-I{ROOT}/include"])


if __name__ == "__main__":
    unittest.main()
