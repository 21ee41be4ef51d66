"""The faults of PyTorch's RPC, which the drop-in does not have."""

import _thread
import contextlib
import os
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
from support import eventually, meeting, output_of, program
from workers import child, forking, init, on_rank_zero, succeeds

import tensorcall as tc
from tensorcall.torch import autograd, rpc

gate = threading.Event()
arrivals = []


def bounce(depth):
    return 0 if depth == 0 else 1 + rpc.rpc_sync(1 - rpc.get_worker_info().id, bounce, (depth - 1,))


def block(load=None):
    arrivals.append(None)
    return gate.wait()


def count_arrivals(load=None):
    if load is not None:
        arrivals.append(None)
    return len(arrivals)


def open_gate():
    gate.set()


@on_rank_zero()
def test_200_nested_blocking_calls_end():
    assert bounce(200) == 200


@on_rank_zero()
def test_64_blocked_handlers_do_not_hold_up_the_call_that_frees_them():
    blocked = [rpc.rpc_async(1, block, (torch.zeros(1000),)) for _ in range(64)]
    eventually(lambda: rpc.rpc_sync(1, count_arrivals) == 64)
    rpc.rpc_sync(1, open_gate)
    assert all(torch.futures.wait_all(blocked))


@on_rank_zero(size=3, survivors=(0, 2), rpc_timeout=0)
def test_calls_to_a_killed_peer_fail_and_the_others_shut_down():
    owned = rpc.remote(1, os.getpid)
    blocked = rpc.rpc_async(1, block)
    os.kill(owned.to_here(), signal.SIGKILL)
    for use in blocked.wait, owned.to_here:
        with pytest.raises(tc.PeerLostError, match="worker1"):
            use()


@rpc.functions.async_execution
def never_answer():
    arrivals.append(future := torch.futures.Future())
    return future


@pytest.mark.usefixtures("short_orphan_timeout")
@on_rank_zero(size=3, survivors=(0, 1))
def test_shutdown_does_not_wait_for_functions_that_wait_for_a_killed_peer():
    for function in block, never_answer:
        rpc.rpc_async(2, rpc.rpc_sync, (1, function))
    eventually(lambda: rpc.rpc_sync(1, count_arrivals) == 2)
    os.kill(rpc.rpc_sync(2, os.getpid), signal.SIGKILL)


@pytest.mark.parametrize(("scheme", "victim"), [("file", 0), ("file", 1), ("tcp", 1)])
def test_a_killed_worker_rejoins_under_its_name(tmp_path, scheme, victim):
    url = f"file://{tmp_path}/meeting" if scheme == "file" else f"tcp://127.0.0.1:{meeting()['master_port']}"
    joined, asked, answers = forking.Semaphore(0), forking.Semaphore(0), forking.SimpleQueue()

    def serve():
        init(url, victim)
        joined.release()
        signal.pause()

    def ask():
        init(url, 1 - victim)
        joined.release()
        while asked.acquire():
            answers.put(rpc.rpc_sync(f"worker{victim}", os.getpid))

    with child(ask):
        for waits in 2, 1:
            with child(serve) as process:
                assert all(joined.acquire(timeout=60) for _ in range(waits))
                asked.release()
                eventually(lambda: not answers.empty())
                assert answers.get() == process.pid


def interrupt_once(condition):
    def wait():
        eventually(condition)
        _thread.interrupt_main()

    threading.Thread(target=wait).start()


def test_ctrl_c_interrupts_init_rpc(tmp_path):
    def work():
        interrupt_once((tmp_path / "meeting.tensorcall").exists)
        with pytest.raises(KeyboardInterrupt):
            init(f"file://{tmp_path}/meeting", 0, 2)
        init(f"file://{tmp_path}/meeting", 0, 1)
        rpc.shutdown()

    with child(work) as process:
        assert succeeds(process)


@on_rank_zero(rpc_timeout=0)
def test_ctrl_c_interrupts_every_wait_for_a_call():
    waits = rpc.rpc_sync, lambda *call: rpc.rpc_async(*call).wait(), lambda *call: rpc.remote(*call).to_here()
    for count, wait in enumerate(waits, 1):
        with pytest.raises(KeyboardInterrupt):
            interrupt_once(lambda count=count: rpc.rpc_sync(1, count_arrivals) == count)
            wait(1, block)
    rpc.rpc_sync(1, open_gate)


def test_importing_starts_no_thread_and_exit_with_a_handler_running_is_clean():
    source = """
        import os, threading, time
        import torch
        threads = os.listdir("/proc/self/task")
        from tensorcall.torch import autograd, optim, rpc
        assert os.listdir("/proc/self/task") == threads
        started = threading.Event()
        def work():
            started.set()
            while True:
                torch.ones(100, 100).sum()
                time.sleep(0.001)
        rpc.init_rpc("alone", rank=0, world_size=1)
        future, rref = rpc.rpc_async(0, work), rpc.remote(0, time.sleep, (1000,))
        started.wait()
        print("done")
    """
    with program(source) as process:
        assert output_of(process) == "done\n"


@on_rank_zero()
def test_a_csr_tensor_can_be_sent():
    matrix = torch.eye(3).to_sparse_csr()
    doubled = rpc.rpc_sync(1, torch.mul, (matrix, 2))
    assert doubled.layout == torch.sparse_csr
    assert torch.equal(doubled.to_dense(), 2 * torch.eye(3))


def raise_a_local_class():
    class LocalError(Exception):
        pass

    raise LocalError("the cause")


@on_rank_zero()
def test_an_exception_of_a_local_class_keeps_its_text():
    with pytest.raises(RuntimeError, match=r"'raise_a_local_class' on rank 1.*LocalError: the cause"):
        rpc.rpc_sync(1, raise_a_local_class)


@on_rank_zero()
def test_an_idle_pair_sleeps():
    before = rpc.rpc_sync(1, time.process_time) + time.process_time()
    time.sleep(1)
    assert rpc.rpc_sync(1, time.process_time) + time.process_time() - before < 0.25


# A borrowed tensor is copied in steps after its call has begun, so the small calls find it under way.
@on_rank_zero()
def test_small_calls_overtake_a_large_one():
    peer = rpc.rpc_sync(1, os.getpid)
    os.kill(peer, signal.SIGSTOP)
    large = rpc.rpc_async(1, count_arrivals, (tc.borrow(torch.empty(256 << 20, dtype=torch.uint8)),))
    small = [rpc.rpc_async(1, count_arrivals) for _ in range(10)]
    os.kill(peer, signal.SIGCONT)
    assert 0 in torch.futures.wait_all(small)
    assert large.wait() == 1


def own_listening_addresses():
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(int(entry.name))) as each:
            if each.family != socket.AF_UNIX and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                yield "127.0.0.1", each.getsockname()[1]


def test_neither_an_http_request_nor_a_process_without_the_token_gets_in():
    url = f"tcp://127.0.0.1:{meeting()['master_port']}"
    refused = forking.Event()

    def member():
        init(url, 0)
        addresses = list(own_listening_addresses())
        assert addresses
        for address in addresses:
            with socket.create_connection(address) as visitor, contextlib.suppress(ConnectionResetError):
                visitor.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                while visitor.recv(4096):
                    pass
        refused.wait()
        assert rpc.rpc_sync(0, abs, (-1,)) == 1
        with pytest.raises(RuntimeError):
            rpc.get_worker_info("worker1")

    def stranger():
        os.environ["TENSORCALL_TOKEN"] = "a guess"
        with pytest.raises(RuntimeError, match="TENSORCALL_TOKEN"):
            init(url, 1)
        refused.set()

    with child(member) as first, child(stranger) as second:
        assert succeeds(second)
        assert succeeds(first)


@on_rank_zero(rpc_timeout=0)
def test_backward_ends_when_a_remote_result_is_unused():
    leaf = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        rpc.rpc_sync(1, torch.mul, (leaf, 5))
        autograd.backward(context, [rpc.rpc_sync(1, torch.mul, (leaf, 3)).sum()])
        assert autograd.get_gradients(context)[leaf].tolist() == [3, 3]
