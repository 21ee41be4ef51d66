"""Who takes part, and with which settings. The driver imports this too, so it needs no package."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Contender:
    # The module of this package that has its `pair`, or what `SERVICES` asks for.
    module: str
    # What it imports, besides torch and numpy.
    needs: str
    # The candidates for its best. The module says what they mean.
    settings: tuple[str, ...]
    keeps_freed_memory: bool = False
    # Whether its module also has `halves` and `replay_buffer`, for the training step and for TorchRL.
    steps: bool = False
    # Whether its module has `bytes_pair` in place of `pair`, since it carries no tensors.
    bare_bytes: bool = False
    # Whether it may run only in a network namespace that has nothing but loopback.
    loopback_only: bool = False


TENSORPIPE = ("shm+cma", "shm+basic", "uv+cma", "uv+basic")

CONTENDERS = {
    "tensorcall": Contender("with_tensorcall", "tensorcall", ("shm",)),
    "tensorcall_tcp": Contender("with_tensorcall", "tensorcall", ("tcp",)),
    **{
        f"{transport}_{style}": Contender("with_tensorcall", "tensorcall", (f"{transport}+{style}",))
        for transport in ("shm", "tcp")
        for style in ("async", "async_borrow", "kept_result", "kept_result_borrow")
    },
    "shm_actor": Contender("with_tensorcall", "tensorcall", ("shm+actor",)),
    "drop_in": Contender("with_drop_in", "tensorcall", ("default",), steps=True),
    "torch_rpc": Contender("with_torch_rpc", "torch", ("default", *TENSORPIPE, "uv+mpt_uv"), steps=True),
    "torch_rpc_malloc": Contender("with_torch_rpc", "torch", TENSORPIPE, keeps_freed_memory=True),
    "grpc": Contender("with_grpc", "grpc", ("unix", "tcp"), keeps_freed_memory=True),
    "ray": Contender("with_ray", "ray", ("zero_copy",), loopback_only=True),
    "monarch": Contender(
        "with_monarch", "monarch", ("tensors", "arrays"), keeps_freed_memory=True, loopback_only=True
    ),
    "pyzmq": Contender("with_pyzmq", "zmq", ("ipc", "tcp"), keeps_freed_memory=True, bare_bytes=True),
    "floor_copy": Contender("floor", "torch", ("none",), steps=True),
}

OURS = CONTENDERS["tensorcall"]
MIN_BATCH_SIZES = (1, 32, 64)

# The sections that have contenders of their own. Their modules have `number_stream`, `tensor_stream` and
# `callers`, in this order.
SERVICES = {
    "python_stream": {
        "tensorcall": OURS,
        "grpc": replace(CONTENDERS["grpc"], settings=("unix", "tcp", "unix+one_thread", "tcp+one_thread")),
        "ray": replace(CONTENDERS["ray"], settings=("generator",)),
    },
    "python_tensor_stream": {"tensorcall": OURS, "plain_calls": replace(OURS, settings=("shm+calls",))},
    "python_batch": {
        "tensorcall": OURS,
        "unbatched": replace(OURS, settings=("shm+unbatched",)),
        "torchrl": Contender(
            "with_torchrl",
            "torchrl",
            (*(f"process_slot+{least}" for least in MIN_BATCH_SIZES), "shared_memory+32", "queue+32"),
        ),
        "torchrl_on_tensorcall": Contender(
            "with_torchrl", "torchrl", tuple(f"shm+{least}" for least in MIN_BATCH_SIZES)
        ),
    },
}
