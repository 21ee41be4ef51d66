"""Each call starts from PyTorch's defaults, whatever ran on its thread before."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import group
from torch import set_num_threads
from torch.utils.flop_counter import FlopCounterMode

kept = []


def modes():
    weight = torch.ones(2, 2, requires_grad=True)
    product = weight @ weight
    with torch.autocast("cpu"):
        cast = weight @ weight
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    dispatches = torch._C._len_torch_dispatch_stack() + bool(
        torch._C._autograd._top_saved_tensors_default_hooks(True)
    )
    return (
        product.requires_grad,
        product.dtype,
        product.device.type,
        product.is_inference(),
        cast.dtype,
        depth,
        dispatches,
        sys.float_info.min / 2 > 0,
        torch.get_autocast_dtype("cuda"),
        torch.is_autocast_cache_enabled(),
        torch._C._is_multithreading_enabled(),
        torch._C._is_fwd_grad_enabled(),
    )


DEFAULTS = (True, torch.float32, "cpu", False, torch.bfloat16, 1, 0, True, torch.float16, True, True, True)
SCOPES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "saved tensors": torch.autograd.graph.save_on_cpu,
    "device": lambda: torch.device("meta"),
    "dispatch": lambda: FlopCounterMode(display=False),
}


def enter(name):
    kept.append(SCOPES[name]())
    kept[-1].__enter__()


SWITCHES = {
    "grad": lambda: torch.set_grad_enabled(False),
    "autocast": lambda: torch.set_autocast_enabled("cpu", True),
    "autocast's dtype": lambda: torch.set_autocast_dtype("cpu", torch.float16),
    "autocast's dtype for CUDA": lambda: torch.set_autocast_dtype("cuda", torch.bfloat16),
    "autocast's cache": lambda: torch.set_autocast_cache_enabled(False),
    "open autocast that is off": lambda: torch.autocast("cpu", enabled=False).__enter__(),
    "multithreading": lambda: torch.autograd.set_multithreading_enabled(False),
    "forward grad": lambda: torch.autograd.forward_ad._set_fwd_grad_enabled(False),
    "inference with grad": lambda: (enter("inference"), torch.set_grad_enabled(True)),
    "denormals": lambda: torch.set_flush_denormal(True),
    "default device": lambda: torch.set_default_device("meta"),
    **{f"open {name}": lambda name=name: enter(name) for name in ("inference", "autocast", "saved tensors")},
}


@pytest.mark.parametrize("style", ["plain", "raising", "async", "to_thread", "callback"])
@pytest.mark.parametrize("switch", SWITCHES)
def test_what_a_handler_leaves_switched_reaches_no_other(switch, style):
    ran_on, seen = [], []

    def plain(_=None):
        seen.append(modes())
        ran_on.append(threading.get_ident())
        SWITCHES[switch]()
        assert modes() != DEFAULTS
        if style == "raising":
            raise KeyError

    async def later():
        await asyncio.to_thread(plain) if style == "to_thread" else plain()

    with group() as (caller, server):
        handlers = {
            "async": later,
            "to_thread": later,
            "callback": lambda: server.call_async(0, "echo", 0).then(plain),
        }
        server.serve(handlers.get(style, plain), name="switch")
        # Until some thread has had a second call.
        while len(set(ran_on)) + 2 > len(ran_on):
            error = caller.call_async(1, "switch").exception()
            assert type(error) is (KeyError if style == "raising" else type(None))
    assert set(seen) == {DEFAULTS}


@pytest.mark.parametrize("scope", SCOPES)
def test_a_coroutine_keeps_its_modes_to_itself_across_an_await(pair, scope):
    caller, server = pair
    inside, go_on = threading.Event(), threading.Event()

    @server.serve
    async def waits():
        with SCOPES[scope]():
            before = modes()
            inside.set()
            await asyncio.to_thread(go_on.wait)
            return before, modes()

    @server.serve
    async def looks():
        return modes()

    waiting = caller.call_async(1, "waits")
    inside.wait()
    seen = caller.call(1, "looks")
    go_on.set()
    before, after = waiting.result()
    assert seen == caller.call(1, "looks") == DEFAULTS != before == after


@pytest.mark.parametrize("scope", SCOPES)
def test_a_task_starts_with_its_parents_modes_and_keeps_its_own(pair, scope):
    async def look():
        await asyncio.sleep(0)
        return modes()

    async def within(steps):
        with SCOPES[scope]():
            own = modes()
            inherited = await asyncio.create_task(look())
            for _ in range(steps):
                await asyncio.sleep(0)
            return inherited[:5] == own[:5] and modes() == own

    @pair[1].serve
    async def overlap():
        return *await asyncio.gather(within(1), within(3), look()), await asyncio.create_task(look())

    assert pair[0].call(1, "overlap") == (True, True, DEFAULTS, DEFAULTS)


def test_a_programs_own_loop_keeps_its_modes_and_its_handlers_get_the_defaults(pair):
    async def looks():
        torch.set_autocast_enabled("cpu", False)
        return modes()

    async def main():
        pair[1].serve(looks, loop=asyncio.get_running_loop())
        with torch.no_grad(), torch.autocast("cpu"):
            before = modes()
            assert await pair[0].call_async(1, "looks") == DEFAULTS
            assert modes() == before

    asyncio.run(main())
    assert modes() == DEFAULTS


COMPILES = """
import torch
from support import group

def cast(weight):
    with torch.autocast("cpu"):
        product = weight @ weight
    torch.set_autocast_cache_enabled(True)
    return product

def compiled():
    torch.compiler.reset()
    return torch.compile(cast, backend="eager", fullgraph=True)(torch.ones(2, 2)).dtype

# This fills the compiler's tables of functions, before the first handler has them watched.
compiled()
with group() as (caller, server):
    server.serve(compiled)
    assert caller.call(1, "compiled") == torch.bfloat16
"""


def test_torch_compile_still_knows_the_setters_that_are_watched():
    subprocess.run([sys.executable, "-c", COMPILES], cwd=Path(__file__).parent, check=True)


def test_a_setter_is_still_watched_once_the_interpreter_has_specialised_its_call(pair):
    def switch():
        was_on = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        return was_on

    pair[1].serve(switch)
    assert all(pair[0].call(1, "switch") for _ in range(300))


def test_handlers_follow_the_thread_count_of_the_process(pair):
    async def count_later():
        return torch.get_num_threads()

    async def count_in_a_thread():
        return await asyncio.to_thread(torch.get_num_threads)

    pair[1].serve(count_in_a_thread)
    pair[1].serve(torch.get_num_threads, name="count")
    pair[1].serve(count_later)
    before = torch.get_num_threads()
    try:
        for count in 1, 3, 2:
            set_num_threads(count)
            assert {pair[0].call(1, name) for name in ["count", "count_later", "count_in_a_thread"] * 10} == {
                count
            }
    finally:
        torch.set_num_threads(before)
