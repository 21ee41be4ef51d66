"""Builds examples/hello.cpp in an outside project, in both supported ways, and runs it on two ranks."""

import json
import os
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

import working_tree

HERE = Path(__file__).resolve().parent
BUILD_DIR = Path(os.environ["BUILD_DIR"])
CMAKE = os.environ["CMAKE"]


def run(*command: str | Path, base: Path) -> None:
    subprocess.run(command, env=working_tree.build_environment(base), check=True)


def configure_consumer(build: Path, *options: str) -> None:
    options += (f"-DPROGRAM={working_tree.ROOT / 'examples/hello.cpp'}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
    run(CMAKE, "-S", HERE / "consumer", "-B", build, *options, base=build.parent)


def build_and_run(build: Path, tensorcall: str | Path) -> None:
    run(CMAKE, "--build", build, "--parallel", str(len(os.sched_getaffinity(0))), base=build.parent)
    run(tensorcall, "run", "-n", "2", build / "app", base=build.parent)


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
            run(CMAKE, "--install", BUILD_DIR, "--prefix", first, base=first)
            first.rename(moved)

            for version in ("0.1", os.environ["VERSION"]):
                configure_consumer(build, f"-DCMAKE_PREFIX_PATH={moved}", f"-DVERSION={version}")
            build_and_run(build, moved / "bin/tensorcall")

            self.assertEqual(imposed_flags(build), [f"-I{moved}/include"])
            [targets] = moved.rglob("tensorcall-targets.cmake")
            self.assertIn('INTERFACE_LINK_LIBRARIES "Threads::Threads"', targets.read_text())

    def test_adds_the_sources_as_a_subdirectory(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            source = Path(directory, "tensorcall")
            build = source / "build"
            working_tree.copy(source)

            configure_consumer(build, f"-DSOURCE_DIR={source}")
            self.assertEqual(imposed_flags(build), [f"-I{source}/include"])

            # Also the one build without cuda.h, which the other tests always have.
            configure_consumer(build, "-DTENSORCALL_CUDA=OFF")
            build_and_run(build, os.environ["TENSORCALL"])


if __name__ == "__main__":
    unittest.main()
