"""Who takes part, and with which settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    # The module of this package that has its `pair`.
    module: str
    # The candidates for its best. The module says what they mean.
    settings: tuple[str, ...]
    # It copies nothing, so it is measured at one more size.
    hands_over: bool = False
    # Another project's, so its failure is not the run's.
    is_peer: bool = False


# The peer comes last, so that its hangs cannot use up the time before the others have figures.
CONTENDERS = {
    "floor_copy": Contender("floor", ("none",)),
    "tensorcall": Contender("with_tensorcall", ("ipc",)),
    "tensorcall_give": Contender("with_tensorcall", ("given",), hands_over=True),
    "tensorcall_share": Contender("with_tensorcall", ("shared",), hands_over=True),
    "tensorcall_host": Contender("with_tensorcall", ("host",)),
    "host_staging": Contender("with_tensorcall", ("staged",)),
    "torch_rpc": Contender(
        "with_torch_rpc", ("default", "shm+cuda_ipc", "uv+cuda_ipc", "uv+cuda_basic"), is_peer=True
    ),
}
