"""How many functions run at once, and what holds back a caller that is faster than its peer."""

import os
import signal
import threading
import time

import pytest
import torch
from support import eventually, output_of, program
from workers import forking, on_rank_zero

import tensorcall as tc
from tensorcall.torch import _back_pressure, autograd, rpc

gate = forking.Event()
lock = threading.Lock()
running, log = [], []


def note(value):
    running.append(value)
    time.sleep(0.001)
    log.append((value, len(running)))
    running.pop()


def get_log():
    return log


class Noter:
    def note(self, value):
        note(value)


@on_rank_zero(num_worker_threads=1)
def test_one_thread_runs_calls_of_all_kinds_one_at_a_time_and_in_order():
    noter = rpc.remote(1, Noter)
    noter.to_here()
    for value in range(0, 300, 3):
        rpc.rpc_async(1, note, (value,))
        rpc.remote(1, note, (value + 1,))
        noter.rpc_async().note(value + 2)
    assert rpc.rpc_sync(1, get_log) == [(value, 1) for value in range(300)]


def note_size(load):
    note(len(load))


def test_one_thread_takes_a_large_call_before_a_later_small_one(monkeypatch):
    @on_rank_zero(num_worker_threads=1)
    def run():
        peer = rpc.rpc_sync(1, os.getpid)
        os.kill(peer, signal.SIGSTOP)
        for size in 64 << 20, 1:
            rpc.rpc_async(1, note_size, (torch.empty(size, dtype=torch.uint8),))
        os.kill(peer, signal.SIGCONT)
        assert rpc.rpc_sync(1, get_log) == [(64 << 20, 1), (1, 1)]

    monkeypatch.setenv("TENSORCALL_TRANSPORTS", "tcp")
    run()


three = threading.Barrier(3)


def meet():
    three.wait()
    return threading.get_ident()


@on_rank_zero(num_worker_threads=3)
def test_three_threads_run_three_at_a_time():
    assert len(set(torch.futures.wait_all([rpc.rpc_async(1, meet) for _ in range(30)]))) == 3


def note_around_a_call(value):
    running.append(value)
    log.append((value, len(running)))
    rpc.rpc_sync(2, time.sleep, (0.001,))
    running.pop()


@on_rank_zero(size=3, num_worker_threads=1)
def test_a_function_keeps_its_thread_while_it_waits_for_a_call():
    torch.futures.wait_all([rpc.rpc_async(1, note_around_a_call, (value,)) for value in range(20)])
    assert rpc.rpc_sync(1, get_log) == [(value, 1) for value in range(20)]


opened = threading.Event()


def block(load=None):
    assert opened.wait(60)


def release(load=None):
    opened.set()


@rpc.functions.async_execution
def answer_later():
    log.append(future := torch.futures.Future())
    return future


def answer():
    log.pop().set_result(threading.get_ident())


@on_rank_zero(num_worker_threads=1)
def test_callbacks_run_on_that_thread_and_an_async_function_does_not_keep_it():
    future = rpc.rpc_async(1, answer_later).then(lambda done: (done.wait(), threading.get_ident()))
    rpc.rpc_sync(1, answer)
    assert future.wait() == (rpc.rpc_sync(1, threading.get_ident), rpc.rpc_sync(0, threading.get_ident))


called_back = forking.Event()


@on_rank_zero(num_worker_threads=1)
def shut_down_with_a_callback_to_come():
    def call_again(_):
        time.sleep(0.2)
        rpc.rpc_sync(1, abs, (1,))
        called_back.set()

    rpc.rpc_async(1, time.sleep, (0.2,)).then(call_again)


def test_shutdown_waits_for_a_callback_on_those_threads():
    shut_down_with_a_callback_to_come()
    assert called_back.is_set()


def wait_for_the_gate():
    assert gate.wait(60)


@on_rank_zero(num_worker_threads=1)
def test_a_busy_thread_holds_up_no_backward_pass_and_a_call_that_expires_behind_it_still_runs():
    leaf = torch.ones(1, requires_grad=True)
    with autograd.context() as context:
        result = rpc.rpc_sync(1, torch.mul, (leaf, 3))
        rpc.rpc_async(1, wait_for_the_gate)
        expiring = rpc.rpc_async(1, note, ("late",), timeout=2)
        autograd.backward(context, [result])
        assert autograd.get_gradients(context)[leaf] == 3
    with pytest.raises(tc.TimeoutError):
        expiring.wait()
    gate.set()
    assert rpc.rpc_sync(1, get_log) == [("late", 1)]


def leave_modes_changed():
    torch.set_grad_enabled(False)
    torch.set_autocast_enabled("cpu", True)


@on_rank_zero(num_worker_threads=1)
def test_a_thread_outlives_errors_and_passes_on_no_mode():
    with pytest.raises(ValueError, match="invalid literal"):
        rpc.rpc_sync(1, int, ("one",))
    with pytest.raises(RuntimeError, match="SystemExit"):
        rpc.remote(1, exit).to_here()
    rpc.rpc_sync(1, leave_modes_changed)
    assert not rpc.rpc_sync(1, torch.is_autocast_enabled, ("cpu",))
    assert rpc.rpc_sync(1, torch.is_grad_enabled)


def block_worker_one():
    rpc.rpc_async(1, block)
    rpc.rpc_async(1, block)
    return os.getpid()


@pytest.mark.usefixtures("short_orphan_timeout")
@on_rank_zero(size=3, survivors=(0, 1), num_worker_threads=1)
def test_shutdown_does_not_wait_for_a_thread_that_waits_for_a_killed_peer():
    os.kill(rpc.rpc_sync(2, block_worker_one), signal.SIGKILL)


def test_exit_with_a_function_on_one_of_those_threads_is_clean():
    source = """
        import threading
        import torch
        from tensorcall.torch import rpc
        started = threading.Event()
        def work():
            started.set()
            while True:
                torch.ones(100, 100).sum()
        options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=2)
        rpc.init_rpc("alone", rank=0, world_size=1, rpc_backend_options=options)
        rpc.rpc_sync(0, abs, (1,))
        future = rpc.rpc_async(0, work)
        started.wait()
        print("done")
    """
    with program(source) as process:
        assert output_of(process) == "done\n"


def test_the_number_of_threads_is_checked():
    options = rpc.TensorPipeRpcBackendOptions()
    assert options.num_worker_threads == 16
    with pytest.raises(ValueError, match="at least 1"):
        options.num_worker_threads = 0
    with pytest.raises(TypeError, match="an integer"):
        rpc.TensorPipeRpcBackendOptions(num_worker_threads="4")


ended = forking.Value("i", 0)


def consume(load):
    with lock:
        time.sleep(0.002)
        ended.value += 1


@on_rank_zero(rpc_timeout=0)
def test_a_caller_stays_within_a_window_of_a_slow_peer():
    _back_pressure.WINDOW_BYTES, _back_pressure.FIRST_STALL = 32 << 20, 60
    load, count = torch.zeros(1 << 18), 0
    for start in rpc.rpc_async, rpc.remote:
        for each in load, {"nested": [load]}, bytes(1 << 20):
            for _ in range(100):
                start(1, consume, (each,))
                count += 1
                assert count - ended.value <= 32
    eventually(lambda: ended.value == count)


@on_rank_zero()
def test_calls_that_wait_for_a_later_one_get_past_the_window():
    _back_pressure.WINDOW_BYTES, _back_pressure.FIRST_STALL = 4 << 20, 0.01
    load = torch.zeros(1 << 18)
    blocked = [rpc.rpc_async(1, block, (load,)) for _ in range(100)]
    rpc.rpc_async(1, release, (load,))
    assert torch.futures.wait_all(blocked) == [None] * 100
