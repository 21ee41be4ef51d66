"""The plug-ins for verl and vLLM. Their suites are in hosted/, and run apart: with those packages on the
path, and in a network namespace with nothing but loopback."""

import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from manual import ROOT
from support import WAIT_LIMIT, output_of, program

HOSTS = Path(os.environ.get("HOSTS_DIR", Path(sys.prefix) / "hosts"))
ISOLATION = ROOT / "bench/python_echo/loopback_only.py"
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}
ISOLATED_PYTEST = f"""
import runpy
runpy.run_path({str(ISOLATION)!r}, run_name="__main__")
runpy.run_module("pytest", run_name="__main__")
"""


@pytest.mark.parametrize("host", ["verl", "vllm"])
def test_the_suite_passes_with_the_real_package(host, tmp_path):
    if not any(distributions(name=host, path=[str(HOSTS)])):
        pytest.skip(f"{HOSTS} lacks {host}, which ./dev test installs for Python 3.11 and 3.12 on x86-64")
    if subprocess.run([sys.executable, ISOLATION], capture_output=True).returncode != 0:
        pytest.skip(f"this machine allows no network namespace, and {host} may contact other machines")
    path = [*filter(None, [os.environ.get("PYTHONPATH")]), str(HOSTS), str(ROOT / "tests/python")]
    folders = {name: str(tmp_path) for name in ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "XDG_CONFIG_HOME")}
    suite = ROOT / f"tests/python/hosted/{host}_suite.py"
    done = subprocess.run(
        [sys.executable, "-c", ISOLATED_PYTEST, "-q", "-p", "no:cacheprovider", "--noconftest", suite],
        env={**os.environ, **QUIET, **folders, "PYTHONPATH": os.pathsep.join(path)},
        timeout=4 * WAIT_LIMIT,
    )
    assert done.returncode == 0


def test_the_package_imports_no_host_and_registering_needs_no_vllm():
    source = """
        import os, sys
        import tensorcall.training
        threads = os.listdir("/proc/self/task")
        import tensorcall.vllm
        print([name for name in ("torch", "torchrl", "verl", "vllm") if name in sys.modules])
        sys.modules["vllm"] = None
        tensorcall.vllm.register()
        assert os.listdir("/proc/self/task") == threads
    """
    with program(source) as process:
        assert output_of(process) == "[]\n"
