"""The build takes one header from CUDA, wherever a recent one is, and no library."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from working_tree import ROOT

WHEEL_13, WHEEL_12 = "site/nvidia/cu13/include", "site/nvidia/cuda_runtime/include"
TOOLKIT = "toolkit/include"


def choose(headers: dict[str, int], *options: str) -> tuple[str, str]:
    """Runs cmake/cuda.cmake where only these headers exist. Returns the chosen folder and the notices."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory).resolve()
        for folder, version in headers.items():
            (root / folder).mkdir(parents=True)
            (root / folder / "cuda.h").write_text(f"#define CUDA_VERSION {version}\n")
        script = root / "script.cmake"
        script.write_text(f"""
            cmake_minimum_required(VERSION 3.22)
            set(CMAKE_FIND_ROOT_PATH [[{root}]])
            set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
            include([[{ROOT}/cmake/cuda.cmake]])
            file(WRITE [[{root}/chosen]] "${{TENSORCALL_CUDA_INCLUDE_DIR}}")""")
        command = [os.environ["CMAKE"], f"-DPython_EXECUTABLE={sys.executable}", *options, "-P", script]
        variables = {"CUDA_HOME": f"{root}/toolkit", "PYTHONPATH": f"{root}/site"}
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
        return (root / "chosen").read_text().removeprefix(f"{root}/").rstrip("/"), done.stderr


class Header(unittest.TestCase):
    def test_the_toolkits_comes_first(self) -> None:
        self.assertEqual(choose({TOOLKIT: 11040, WHEEL_13: 13000}), (TOOLKIT, ""))

    def test_nvidias_wheel_does_without_a_toolkit(self) -> None:
        self.assertEqual(choose({WHEEL_13: 13000}), (WHEEL_13, ""))
        self.assertEqual(choose({WHEEL_12: 12080}), (WHEEL_12, ""))

    def test_an_old_toolkit_does_not_hide_the_wheel(self) -> None:
        self.assertEqual(choose({TOOLKIT: 9020, WHEEL_13: 13000}), (WHEEL_13, ""))

    def test_an_old_header_turns_cuda_off_and_is_named(self) -> None:
        folder, notice = choose({TOOLKIT: 11030})
        self.assertEqual(folder, "")
        self.assertIn(f"{TOOLKIT}/cuda.h is older than", notice)

    def test_a_missing_header_turns_cuda_off_and_says_so(self) -> None:
        folder, notice = choose({})
        self.assertEqual(folder, "")
        self.assertIn("cuda.h was not found", notice)

    def test_the_option_turns_cuda_off(self) -> None:
        self.assertEqual(choose({TOOLKIT: 13000}, "-DTENSORCALL_CUDA=OFF"), ("", ""))


class Binaries(unittest.TestCase):
    def test_load_no_cuda_library(self) -> None:
        for binary in os.environ["BINARIES"].split(":"):
            listing = subprocess.check_output(["ldd", binary], text=True)
            libraries = re.findall(r"^\s*(\S+) =>", listing, re.MULTILINE)
            self.assertIn("libc.so.6", libraries, binary)
            self.assertEqual([name for name in libraries if re.match("lib(cuda|nv)", name)], [], binary)

    def test_neither_import_nor_contain_a_cuda_function(self) -> None:
        for binary in os.environ["BINARIES"].split(":"):
            # nanobind strips the extension, which leaves it only the dynamic symbols.
            command = [os.environ["NM"], "--format=just-symbols", binary]
            symbols = [
                name
                for table in ([], ["--dynamic"])
                for name in subprocess.check_output([*command, *table], text=True).split()
            ]
            self.assertTrue(symbols, binary)
            self.assertEqual([name for name in symbols if re.match("cu(da)?[A-Z]", name)], [], binary)


if __name__ == "__main__":
    unittest.main()
