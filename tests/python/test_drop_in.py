"""What PyTorch's own tests of its RPC do not show."""

import contextlib
import gc
import json
import operator
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from support import environment, eventually, meeting
from torch.utils._python_dispatch import TorchDispatchMode
from workers import child, forking, init, on_rank_zero, succeeds

import tensorcall as tc
from tensorcall.torch import autograd, rpc

results = []
gate = threading.Event()


def same(value):
    return value


def test_pytorchs_own_tests_pass():
    done = subprocess.run(
        [sys.executable, "-m", "pytorch_suite"], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("scheme", ["env", "tcp", "file"])
def test_each_init_method_works_twice_and_beside_a_process_group(scheme, tmp_path):
    options = meeting()
    urls = {
        "env": "env://",
        "tcp": f"tcp://127.0.0.1:{options['master_port']}",
        "file": f"file://{tmp_path}/f",
    }

    def work(rank):
        os.environ.update(environment(options, rank, 2), GLOO_SOCKET_IFNAME="lo")
        for again in False, True:
            init(urls[scheme], rank, 2)
            assert rpc.rpc_sync(1 - rank, rpc.get_worker_info) == rpc.WorkerInfo(
                f"worker{1 - rank}", 1 - rank
            )
            if not again:
                torch.distributed.init_process_group("gloo", urls[scheme], rank=rank, world_size=2)
            torch.distributed.barrier()
            rpc.shutdown()

    with child(work, 0) as first, child(work, 1) as second:
        assert succeeds(first)
        assert succeeds(second)


def test_at_a_file_a_dynamic_group_needs_no_rank_zero(tmp_path):
    url, joined, may_leave = f"file://{tmp_path}/meeting", forking.Event(), forking.Event()

    def early():
        init(url, 2)
        joined.set()
        may_leave.wait()
        rpc.shutdown()

    def late(rank):
        joined.wait()
        init(url, rank)
        assert rpc.rpc_sync("worker2", rpc.rpc_sync, (f"worker{rank}", os.getpid)) == os.getpid()
        rpc.shutdown()

    with child(early) as first:
        for rank in 1, 0:
            with child(late, rank) as process:
                assert succeeds(process)
        may_leave.set()
        assert succeeds(first)


def test_two_workers_of_one_name_both_fail(tmp_path):
    def work(rank):
        with pytest.raises(RuntimeError, match="both named 'twin'"):
            options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{tmp_path}/meeting")
            rpc.init_rpc("twin", rank=rank, world_size=2, rpc_backend_options=options)

    with child(work, 0) as first, child(work, 1) as second:
        assert succeeds(first)
        assert succeeds(second)


@pytest.mark.parametrize("url", ["", "localhost:29500", "tcp://localhost", "tcp://localhost:port", "file://"])
def test_a_bad_init_method_is_named(url):
    with pytest.raises(ValueError, match=r"init_method|Port"):
        init(url, 0, 1)


def test_device_maps_add_up_and_stay_one_to_one():
    options = rpc.TensorPipeRpcBackendOptions(device_maps={"peer": {0: "cuda:1"}}, devices=[0])
    options.set_device_map("peer", {torch.device("cuda:1"): 0})
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    assert (options.device_maps, options.devices) == ({"peer": {first: second, second: first}}, [first])
    with pytest.raises(ValueError, match="both cuda:1 and cuda:2"):
        options.set_device_map("peer", {0: 2})


@pytest.mark.parametrize(
    ("maps", "words"),
    [
        ({"wroker1": {0: 0}}, "'wroker1', but no member of the group has that name"),
        ({"worker1": {2: 0}}, "cuda:2 of worker0, which sees 2 GPUs"),
        ({"worker1": {0: 1}}, "cuda:1 of worker1, which sees 1 GPUs"),
        ({"worker1": {1: 0}}, None),
    ],
)
def test_a_wrong_device_map_fails_at_init_rpc(tmp_path, maps, words):
    def work(rank):
        torch.cuda.device_count = lambda: 2 - rank
        if rank == 0 and words:
            with pytest.raises(ValueError if "GPUs" in words else tc.UsageError, match=words):
                init(f"file://{tmp_path}/meeting", rank, 2, device_maps=maps)
        else:
            init(f"file://{tmp_path}/meeting", rank, 2, device_maps={} if rank else maps)
            rpc.shutdown()

    with child(work, 0) as first, child(work, 1) as second:
        assert succeeds(first)
        assert succeeds(second)


def test_a_device_map_may_name_a_worker_that_joins_later_but_not_one_gpu_twice(tmp_path):
    def work():
        torch.cuda.device_count = lambda: 2
        with pytest.raises(ValueError, match="two GPUs to the same one"):
            init(f"file://{tmp_path}/meeting", 0, device_maps={"later": {0: 0, 1: 0}})
        init(f"file://{tmp_path}/meeting", 0, device_maps={"later": {0: 1}})
        rpc.shutdown()

    with child(work) as process:
        assert succeeds(process)


def wait_for_the_gate():
    return gate.wait()


def open_gate():
    gate.set()


def call_back():
    results.append(rpc.rpc_sync(0, wait_for_the_gate))


def get_results():
    return results


@on_rank_zero()
def test_a_nested_call_inherits_no_deadline():
    # This opens the connection, so the next call is sent before it can time out.
    assert rpc.rpc_sync(1, get_results) == []
    with pytest.raises(tc.TimeoutError, match="'call_back' on rank 1"):
        rpc.rpc_sync(1, call_back, timeout=0.5)
    time.sleep(0.2)
    gate.set()
    eventually(lambda: rpc.rpc_sync(1, get_results) == [True])


@on_rank_zero(rpc_timeout=0.05)
def test_a_timeout_of_zero_means_none():
    with pytest.raises(RuntimeError, match="timed out"):
        rpc.rpc_sync(1, time.sleep, (1,))
    assert rpc.rpc_sync(1, time.sleep, (0.2,), timeout=0) is None
    assert rpc.remote(1, time.sleep, (0.2,), timeout=0).to_here(timeout=0) is None


@on_rank_zero()
def test_views_with_gaps_arrive_with_gaps():
    whole = torch.arange(24.0).view(4, 6)
    for view in whole[:, 1], whole.t(), whole[:1].expand(3, 6), whole[::2].detach().requires_grad_():
        back = rpc.rpc_sync(1, same, (view,))
        assert torch.equal(back, view)
        assert (back.is_contiguous(), back.is_leaf, back.requires_grad) == (False, True, view.requires_grad)


def add_to_first(first, second):
    first += 1
    return second


@on_rank_zero()
def test_views_that_overlap_do_so_on_arrival():
    whole = torch.zeros(4, 6)
    for first, second in (whole, whole[1]), (whole[1:], whole.t()), (whole[2], whole[:, 1].view(torch.int32)):
        back = rpc.rpc_sync(1, add_to_first, (first, second))
        assert torch.equal(back, add_to_first(first, second))
        assert back.any()
    expanded = torch.nn.Parameter(whole[0, :1].expand(3), requires_grad=False)
    assert rpc.rpc_sync(1, add_to_first, (whole[0], expanded)).tolist() == (expanded + 1).tolist()


@on_rank_zero()
def test_a_view_keeps_its_rows_whole_and_an_expanded_one_stays_small():
    assert rpc.rpc_sync(1, torch.view_as_complex, (torch.ones(3, 4, 2)[:, :2],)).shape == (3, 2)
    assert (
        rpc.rpc_sync(1, same, (torch.ones(1, 1000).expand(10**6, 1000),)).untyped_storage().nbytes() == 4000
    )


@on_rank_zero()
def test_callbacks_run_in_the_modes_of_their_call():
    def modes(_):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    futures = []
    for mode in torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), torch.enable_grad:
        with mode():
            futures.append(rpc.rpc_async(1, wait_for_the_gate).then(same).then(modes))
    rpc.rpc_sync(1, open_gate)
    expected = [(False, False, False), (False, True, False), (True, False, True), (True, False, False)]
    assert torch.futures.wait_all(futures) == expected


class Doubling(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {})) * 2


@on_rank_zero()
def test_callbacks_have_the_default_device_and_the_operator_modes_of_their_call():
    futures = []
    for mode in torch.device("meta"), Doubling(), contextlib.nullcontext():
        with mode:
            futures.append(rpc.rpc_async(1, wait_for_the_gate).then(lambda _: torch.ones(1)))
    rpc.rpc_sync(1, open_gate)
    on_meta, doubled, plain = torch.futures.wait_all(futures)
    assert on_meta.is_meta and (doubled.item(), plain.item()) == (2, 1)


class Detailed(Exception):  # noqa: N818
    def __init__(self, text):
        super().__init__(text)
        self.length = len(text)


def raise_detailed():
    raise Detailed("four")


@on_rank_zero()
def test_every_kind_of_call_raises_the_exceptions_own_type():
    for wait in (
        rpc.rpc_sync,
        lambda *call: rpc.rpc_async(*call).wait(),
        lambda *call: rpc.remote(*call).to_here(),
    ):
        for rank in 0, 1:
            with pytest.raises(Detailed, match="four") as caught:
                wait(rank, raise_detailed)
            assert caught.value.length == 4
            assert "in raise_detailed" in str(caught.value.__cause__)


@on_rank_zero()
def test_what_pytorch_makes_a_runtime_error_keeps_its_class_too():
    for kind, request in (
        (StopIteration, (next, (iter([]),))),
        (json.JSONDecodeError, (json.loads, ("{",))),
        (UnicodeDecodeError, (bytes.decode, (b"\xff",))),
    ):
        for wait in (
            lambda *call: rpc.rpc_sync(1, *call),
            lambda *call: rpc.rpc_async(1, *call).wait(),
            lambda *call: rpc.remote(1, *call).to_here(),
            lambda *call: rpc.remote(0, *call).local_value(),
            lambda *call: rpc.rpc_sync(1, rpc.rpc_sync, (0, *call)),
        ):
            with pytest.raises(kind, match=kind.__name__) as caught:
                wait(*request)
            assert isinstance(caught.value, RuntimeError)
            assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)


@on_rank_zero()
def test_collections_fail_at_the_first_error_with_its_type():
    futures = [rpc.rpc_async(1, wait_for_the_gate), rpc.rpc_async(1, operator.getitem, ({}, "key"))]
    with pytest.raises(KeyError):
        torch.futures.wait_all(futures)
    assert not futures[0].done()
    rpc.rpc_sync(1, open_gate)
    assert torch.futures.wait_all(futures[:1]) == [True]


def count_kept():
    gc.collect()
    return sum(each() is not None for each in results)


def make_tracked():
    tensor = torch.ones(1)
    results.append(weakref.ref(tensor))
    return tensor


@on_rank_zero()
def test_neither_a_dropped_rref_nor_a_failed_call_keeps_a_value():
    def fail_with(rref):
        future = rpc.rpc_async(1, len, (rref,))
        with pytest.raises(TypeError):
            future.wait()

    rref = rpc.remote(1, make_tracked)
    assert rref.to_here() == 1
    fail_with(rref)
    assert rpc.rpc_sync(1, count_kept) == 1
    del rref
    eventually(lambda: gc.collect() >= 0 and rpc.rpc_sync(1, count_kept) == 0)


def keep_tracked():
    gate.wait()
    tensor = torch.ones(1)
    weakref.finalize(tensor, freed.set)
    return rpc.RRef(tensor)


freed = forking.Event()


@on_rank_zero()
def test_a_result_that_nobody_awaits_is_freed_while_its_caller_sleeps():
    rpc.rpc_async(1, keep_tracked)
    rpc.rpc_sync(1, open_gate)
    assert freed.wait(30)


@on_rank_zero()
def test_grad_mode_does_not_pass_from_one_served_function_to_the_next():
    for _ in range(20):
        rpc.rpc_sync(1, torch._C._set_grad_enabled, (False,))
        assert rpc.rpc_sync(1, torch.is_grad_enabled)


weights, weights_lock = torch.nn.Parameter(torch.zeros(1 << 20)), threading.Lock()


def weights_under_their_lock():
    with weights_lock:
        temporary = torch.ones(1)
        weakref.finalize(temporary, weights.data.add_, 1)
        return [weights]


class WritesWhenPickled:
    def __reduce__(self):
        layer.weight.data.add_(1)
        return int, ()


layer = torch.nn.Linear(200, 200)


def zeroed_layer():
    layer.weight.data.zero_()
    return WritesWhenPickled(), layer


def extremes(tensor):
    return tensor.min().item(), tensor.max().item()


@on_rank_zero()
def test_a_message_is_a_value():
    for start in rpc.rpc_async, rpc.remote:
        tensor = torch.zeros(4 << 20)
        started = start(1, extremes, (tensor,))
        tensor.add_(1).untyped_storage().resize_(0)
        assert (started.wait() if start is rpc.rpc_async else started.to_here()) == (0, 0)
    for version in range(3):
        (arrived,) = rpc.rpc_sync(1, weights_under_their_lock)
        assert (type(arrived), extremes(arrived)) == (torch.nn.Parameter, (version, version))
    assert extremes(rpc.rpc_sync(1, zeroed_layer)[1].weight) == (0, 0)


@on_rank_zero()
def test_a_borrowed_tensor_keeps_its_gradient():
    tensor = torch.ones(2, requires_grad=True)
    assert rpc.rpc_sync(1, extremes, (tc.borrow(tensor),)) == (1, 1)
    with autograd.context() as context:
        autograd.backward(context, [rpc.rpc_sync(1, torch.sum, (tc.borrow(tensor),))])
        assert autograd.get_gradients(context)[tensor].tolist() == [1, 1]


@on_rank_zero()
def test_a_failed_call_keeps_no_argument():
    def step():
        tensor = torch.ones(1 << 20)
        future = rpc.rpc_async(1, torch.dot, (tc.borrow(tensor), torch.ones(1)))
        with contextlib.suppress(RuntimeError):
            future.wait()
        return weakref.ref(tensor)

    gc.disable()
    argument = step()
    eventually(lambda: argument() is None)
