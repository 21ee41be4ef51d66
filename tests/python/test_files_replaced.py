"""How tensorcall.save replaces a file."""

import contextlib
import errno
import os
import resource
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import eventually, program

import tensorcall as tc


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def assert_untouched(path):
    assert tc.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def is_writing(process, folder):
    """Whether it has a file open there, with a name or without."""
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().parent == folder:
                return True
    return False


def test_a_killed_save_leaves_the_old_file_and_nothing_else(path):
    try:
        os.close(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no files without a name")
    tc.save("old", path)
    source = (
        f"import numpy as np, tensorcall as tc; tc.save(np.broadcast_to(np.uint8(1), 1 << 30), {str(path)!r})"
    )
    with program(source) as process:
        eventually(lambda: is_writing(process.pid, path.parent))
    assert process.returncode == -signal.SIGKILL
    assert_untouched(path)


def test_save_falls_back_on_a_temporary_name(path):
    # Without /proc, a file that has no name cannot be given one.
    without_proc = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "-"]
    if subprocess.run([*without_proc, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    source = "import sys, tensorcall as tc; tc.save(1, sys.argv[1]); tc.save('old', sys.argv[1])"
    subprocess.run([*without_proc, sys.executable, "-c", source, path], check=True)
    assert_untouched(path)


def test_a_write_that_fails_leaves_the_old_file(path):
    tc.save("old", path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=path.name) as caught:
            tc.save(torch.ones(1 << 20), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert_untouched(path)


def test_ctrl_c_leaves_the_old_file(path):
    tc.save("old", path)
    over = threading.Event()

    # That this runs at all shows that saving does not hold the GIL.
    def interrupt_once_writing():
        while not over.wait(0.001):
            if is_writing(os.getpid(), path.parent):
                os.kill(os.getpid(), signal.SIGINT)
                return

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_writing).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            tc.save(np.broadcast_to(np.uint8(1), 1 << 30), path)
    finally:
        over.set()
        signal.signal(signal.SIGINT, previous)
    assert_untouched(path)


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(path):
    previous = os.umask(0o027)
    try:
        tc.save(1, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        tc.save(2, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(previous)


def test_save_writes_through_symbolic_links(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "latest").symlink_to("epoch-3")
    (link := tmp_path / "link").symlink_to("runs/latest")
    for value in "created", "replaced":
        tc.save(value, link)
        assert tc.load(tmp_path / "runs" / "epoch-3") == value
    assert link.is_symlink()


def test_save_does_not_replace_a_special_file(path):
    os.mkfifo(path)
    with pytest.raises(tc.SerializationError, match="regular file"):
        tc.save(1, path)
    assert path.is_fifo()


def test_any_file_name_works(tmp_path):
    for name in "x" * 255, "模型 1.pt", os.fsdecode(b"\xff"):
        tc.save(name, tmp_path / name)
        assert tc.load(tmp_path / name) == name


def test_a_mapped_tensor_is_private_and_outlives_its_file(path):
    tc.save(torch.ones(5000), path)
    mapped = tc.load(path, mmap=True)
    assert str(path) in Path("/proc/self/maps").read_text()
    mapped[0] = 2
    assert tc.load(path)[0] == 1
    tc.save(mapped[:3], path)
    assert (tc.load(path).tolist(), mapped.sum()) == ([2, 1, 1], 5001)
    del mapped
    assert str(path) not in Path("/proc/self/maps").read_text()
