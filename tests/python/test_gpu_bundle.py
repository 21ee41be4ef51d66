"""Packs a bundle from this build, and runs it elsewhere on the stand-in driver.

It has no real wheels, which take minutes and the network. The packages come from this environment instead.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from support import WAIT_LIMIT

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))
VERSION = "{}.{}".format(*sys.version_info)

pytestmark = pytest.mark.skipif(
    not (BUILD / "tests/cuda/stand_in/lib/libcuda_stand_in_runtime.so").exists(),
    reason="this build has no stand-in for PyTorch's CUDA runtime, which needs the headers of CUDA 13",
)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    with zipfile.ZipFile(folder / "carried.whl", "w") as wheel:
        wheel.writestr("carried.py", "")
    pack = ROOT / "tools/gpu_bundle/pack.py"
    subprocess.run([sys.executable, pack, BUILD, folder, VERSION, folder / "first"], check=True)
    yield (folder / "first").rename(folder / "moved here")
    shutil.rmtree(folder)


@pytest.fixture
def bundle(packed, tmp_path):
    """A copy that a test may change."""
    yield shutil.copytree(packed, tmp_path / "a bundle")
    shutil.rmtree(tmp_path / "a bundle")


def run(bundle, *options, status, **variables):
    """Returns the output, and each step's outcome."""
    command = [sys.executable, bundle / "run", *options]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    steps = json.loads((bundle / "results/summary.json").read_text())["steps"]
    return done.stdout, {name: step["outcome"] for name, step in steps.items()}


def test_the_programs_take_only_the_runtimes_from_outside(packed):
    assert not any(path.is_symlink() for path in packed.rglob("*"))
    for binary in [*packed.glob("bin/*"), *packed.glob("lib/*"), *packed.glob("stand_in/*")]:
        listing = subprocess.check_output(["ldd", binary], text=True)
        outside = {name for name, path in re.findall(r"(\S+) => (.+)", listing) if str(packed) not in path}
        assert {name.split(".")[0] for name in outside} <= {
            "libc",
            "libcuda",
            "libdl",
            "libpthread",
            "libgcc_s",
            "libm",
            "libstdc++",
        }


def test_the_programs_carry_no_symbol_tables(packed):
    """Beside the real wheels, there is no room for those."""
    binaries = [*packed.glob("bin/*"), *packed.glob("lib/*"), *packed.glob("stand_in/*")]
    sections = subprocess.check_output(["readelf", "--section-headers", *binaries], text=True)
    assert ".dynsym" in sections and ".symtab" not in sections


def test_a_rehearsal_starts_the_suites_and_runs_the_benchmarks(bundle):
    # CTest runs the suites in full. `-p carried` imports from the wheel.
    few = {
        "GTEST_TOTAL_SHARDS": "50",
        "GTEST_SHARD_INDEX": "0",
        "PYTEST_ADDOPTS": "--collect-only -p carried",
    }
    output, outcomes = run(bundle, "--stand-in", status=0, **few)
    assert outcomes == dict.fromkeys(
        ["gpu", "versions", "cpp", "python", "benchmark", "weight_sync"], "passed"
    )
    assert re.search(r"PASSED  \] [1-9]", (bundle / "results/cpp.log").read_text())
    assert len(list((bundle / "results").iterdir())) <= 9

    assert "The figures mean nothing" in output
    records = [json.loads(line) for line in (bundle / "results/benchmark.jsonl").read_text().splitlines()]
    measured = {each["transport"] for each in records if each["section"] == "gpu"}
    assert measured >= {"none", "ipc", "given", "shared", "host", "staged"}
    assert "target" not in {each["section"] for each in records}

    log = (bundle / "results/weight_sync.log").read_text()
    assert "The figures mean nothing" in log
    assert "torch_handles is skipped: the stand-in" in log
    assert "ModelSync compared and hashed on the host" in log
    records = [json.loads(line) for line in (bundle / "results/weight_sync.jsonl").read_text().splitlines()]
    assert "target" not in {each["section"] for each in records}
    synced = [each for each in records if each.get("contender", "").startswith("model_sync")]
    assert len(synced) == 18
    for each in synced:
        share = each["sent_bytes"] / each["bytes"]
        is_small = each["kind"] == "step" or each["contender"] == "model_sync_live"
        assert share < 0.1 if is_small else share >= 1, each


def test_without_a_gpu_nothing_passes(bundle):
    output, outcomes = run(bundle, status=1, CUDA_VISIBLE_DEVICES="")
    assert outcomes == {"gpu": "FAILED: status 1"}
    assert "--stand-in" in output


def test_the_stand_in_does_not_pass_for_a_gpu(bundle):
    output, _ = run(bundle, status=1, LD_LIBRARY_PATH=str(bundle / "stand_in"))
    assert "That is no GPU" in output


def test_another_version_of_python_is_refused_with_the_remedy(bundle):
    (bundle / "python-version").write_text("3.99\n")
    done = subprocess.run([sys.executable, bundle / "run"], capture_output=True, text=True)
    assert done.returncode == 1
    assert f"./dev gpu-bundle --python {VERSION}" in done.stderr


def test_a_step_that_hangs_or_fails_does_not_stop_the_next(packed, tmp_path):
    runner = runpy.run_path(str(packed / "run"))
    now = time.monotonic()
    deadlines = {"hangs": now + 0.1, "fails": now + WAIT_LIMIT, "fine": now + WAIT_LIMIT}
    steps = runner["Steps"](tmp_path, dict(os.environ), deadlines)
    steps.run("hangs", ["sleep", "infinity"])
    steps.run("fails", ["false"])
    steps.run("fine", ["echo", "went on"])

    assert not runner["summarise"](steps, stand_in=False)
    assert [outcome for outcome, _ in steps.outcomes.values()] == [
        "FAILED: out of time",
        "FAILED: status 1",
        "passed",
    ]
    assert (tmp_path / "fine.log").read_text() == "went on\n"
