"""Runs the wheels where users will: on old systems, in conda, beside PyTorch and under a C++ program."""

import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

import conda
import latest
from toolchain import TRIPLE, Toolchain
from wheels import PINS, PYTHONS, ROOT, WORK, pip, python, run, say, wheels_for

TWO_RANKS = Path(__file__).with_name("two_ranks.py")
DEBIAN = "bullseye"
# The oldest releases that pyproject.toml allows, and the latest.
WITH_TORCH = {
    "3.10": ["pytorch 2.8.* cpu_generic*", "numpy=1.24"],
    "3.14": ["pytorch * cpu_generic*", "numpy>=2"],
}
# The tests that depend most on the releases of Python, NumPy and PyTorch.
TESTS = "capture classes drop_in drop_in_autograd exit into model_sync numpy results thread_modes torch"
# These need later releases than conda-forge's.
LEFT_OUT = [
    "test_pytorchs_own_tests_pass",  # They are those of the release in .venv/.
    "test_torch_compile_still_knows_the_setters",  # It compiles a setter that PyTorch 2.10 cannot.
]
LEFT_OUT_WITH_OLDEST = [
    # These write through numpy.from_dlpack, or export a read-only array, which NumPy 1 does not allow.
    "test_any_dlpack_producer",
    "test_no_byte_is_wrong_whatever",
    "test_what_is_returned_under_a_lock",
    # With PyTorch 2.8, the refusal has other words, and a dimension of size 1 may get another stride.
    "test_a_tensor_whose_storage_was_freed",
    "test_dense_layouts_keep_their_strides",
]


def install(wheel: Path, prefix: Path, *others: str | Path) -> Path:
    """Into a folder for PYTHONPATH, so that the environment stays as it is."""
    site = WORK / "installed" / prefix.name
    shutil.rmtree(site, ignore_errors=True)
    pip(prefix, "install", "--no-deps", "--no-compile", "--target", site, wheel, *others)
    return site


def on_two_ranks(site: Path, *command: str | Path) -> list[str | Path]:
    return [site / "tensorcall/bin/tensorcall", "run", "-n", "2", *command]


def debian_root() -> Path:
    root = ROOT / ".cache" / DEBIAN
    if not (root / "complete").exists():
        say(f"installing Debian {DEBIAN} in {root}")
        shutil.rmtree(root, ignore_errors=True)
        subprocess.run(
            ["debootstrap", "--variant=minbase", DEBIAN, root], stdout=subprocess.DEVNULL, check=True
        )
        (root / "complete").touch()
    return root


def run_in_debian(command: Sequence[str | Path], *path: Path) -> None:
    """The mounts are in a namespace of their own, and end with the command."""
    root, script = debian_root(), []
    for folder in (Path("/dev"), Path("/proc"), Path("/sys"), conda.CACHE, TWO_RANKS.parent, *path):
        inside = root / folder.relative_to("/")
        inside.mkdir(parents=True, exist_ok=True)
        script.append(shlex.join(["mount", "--rbind", str(folder), str(inside)]))
    # Python comes from conda-forge, since the release's own is too old, but must not bring its C++ runtime.
    runtime = "LD_PRELOAD=/usr/lib/x86_64-linux-gnu/libstdc++.so.6 /lib/x86_64-linux-gnu/libgcc_s.so.1"
    script.append(shlex.join(["chroot", str(root), "env", runtime, *map(str, command)]))
    run("unshare", "--mount", "sh", "-ec", "\n".join(script), PYTHONPATH=":".join(map(str, path)))


def check_old_systems(wheel: Path, version: str, toolchain: Toolchain) -> None:
    prefix = python(version)
    site = install(wheel, prefix, *PINS, "numpy")
    program = [prefix / "bin/python", TWO_RANKS]

    say(f"Python {version} on glibc 2.28 and GCC 7's libstdc++")
    glibc, gcc = toolchain.prefix / TRIPLE / "sysroot/lib64", toolchain.oldest / "lib"
    loader: list[str | Path] = ["env", f"LD_PRELOAD={gcc}/libstdc++.so.6 {gcc}/libgcc_s.so.1"]
    loader += [glibc / "ld-linux-x86-64.so.2", "--library-path", glibc]
    run(*loader, *on_two_ranks(site, *loader, *program), PYTHONPATH=str(site))

    say(f"Python {version} in Debian {DEBIAN}")
    if version == sysconfig.get_python_version():
        # With PyPI's PyTorch, which .venv/ has.
        run_in_debian(
            on_two_ranks(site, *program, "torch"), site, Path(sysconfig.get_path("purelib")).resolve()
        )
    else:
        run_in_debian(on_two_ranks(site, *program), site)


def check_in_conda(wheel: Path, version: str) -> None:
    prefix = conda.environment(
        f"torch{version}", [f"python={version}", "pip", "pytest", "ml_dtypes", *WITH_TORCH[version]]
    )
    site = install(wheel, prefix)
    say(f"Python {version} in conda")
    run(*on_two_ranks(site, prefix / "bin/python", TWO_RANKS, "torch"), PYTHONPATH=str(site))
    tests = [f"tests/python/test_{name}.py" for name in TESTS.split()]
    left_out = LEFT_OUT + (LEFT_OUT_WITH_OLDEST if version == PYTHONS[0] else [])
    options = ["--quiet", "-p", "no:cacheprovider", "-k", f"not ({' or '.join(left_out)})"]
    run(prefix / "bin/python", "-m", "pytest", *options, *tests, PYTHONPATH=str(site))


def check_cpp(wheel: Path, version: str) -> None:
    say("a C++ program, with the system's compiler")
    site, build = install(wheel, python(version)), WORK / "consumer"
    shutil.rmtree(build, ignore_errors=True)
    package = subprocess.check_output([site / "tensorcall/bin/tensorcall", "--cmake-dir"], text=True).strip()
    options = [f"-Dtensorcall_DIR={package}", f"-DPROGRAM={ROOT}/tests/package/runtime.cpp"]
    run("cmake", "--log-level=WARNING", "-G", "Ninja", "-S", "tests/package/consumer", "-B", build, *options)
    run("cmake", "--build", build)
    run(*on_two_ranks(site, build / "app"))


def check_latest(sdist: Path) -> None:
    prefix, wheel = latest.compile_with_latest(sdist)
    site = install(wheel, prefix, *PINS, "numpy")
    run(*on_two_ranks(site, prefix / "bin/python", TWO_RANKS), PYTHONPATH=str(site))


def check(versions: Iterable[str], folder: Path) -> None:
    toolchain = Toolchain()
    for version in versions:
        [wheel] = wheels_for(version, folder)
        check_old_systems(wheel, version, toolchain)
        if version in WITH_TORCH:
            check_in_conda(wheel, version)
    check_cpp(wheel, version)
    [sdist] = folder.glob("tensorcall-*.tar.gz")
    check_latest(sdist)
    say("the wheels and the sdist passed")
