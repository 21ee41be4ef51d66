"""UCX's active messages, as its own ucx_perftest times them."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, cast

from driver.programs import Case, Counters, ProgramError, output_of

# UCX_TLS by transport and contender. Over shm, neither is the faster at every size.
SETTINGS = {("shm", "ucx_cma"): "posix,cma", ("shm", "ucx_copy"): "posix", ("tcp", "ucx"): "tcp"}
# It takes a count of calls and not a time, so the count comes from a guess: seconds a call, and a byte.
GUESSES = {"shm": (1e-6, 0.4e-9), "tcp": (20e-6, 0.8e-9)}
FEWEST_CALLS = 7


@dataclass(frozen=True)
class UcxBenchmark:
    result: Case

    def run(self, seconds: float) -> Counters:
        case = self.result
        per_call, per_byte = GUESSES[case.transport]
        calls = max(round(seconds / (per_call + per_byte * case.bytes)), FEWEST_CALLS)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        setting = SETTINGS[case.transport, case.contender]
        # Its server says when it listens, but does not flush.
        command = ["env", f"UCX_TLS={setting}", "UCX_NET_DEVICES=lo", "stdbuf", "-oL", "ucx_perftest"]
        command += f"-p {port} -t ucp_am_lat -s {case.bytes} -n {calls} -w {max(calls // 3, 4)} -f -v".split()
        # Its two ends never yield, and the kernel can be slow to part them.
        cores = sorted(os.sched_getaffinity(0))
        with subprocess.Popen([*command, "-c", str(cores[0])], stdout=subprocess.PIPE, text=True) as server:
            try:
                if not any("Waiting for connection" in line for line in cast(IO[str], server.stdout)):
                    raise ProgramError("ucx_perftest ended before it listened")
                report = output_of([*command, "-c", str(cores[-1]), "127.0.0.1"])
            finally:
                server.kill()
        # Its latency is half of a round trip.
        return {"p50_us": 2 * float(report.splitlines()[-1].split(",")[1]), "calls": calls}


def ucx_benchmarks(sizes: Sequence[int]) -> Iterator[UcxBenchmark]:
    if not shutil.which("ucx_perftest"):
        print("Skipping UCX: install ucx-utils.", file=sys.stderr)
        return
    for transport, contender in SETTINGS:
        yield from (UcxBenchmark(Case("echo", transport, contender, size)) for size in sizes)
