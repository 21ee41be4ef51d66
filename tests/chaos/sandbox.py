"""Moves a program into user, network, mount and process namespaces of its own.

It needs no root there, reaches no network but those that it makes, and leaves nothing behind however it ends.
"""

import os
import signal
import subprocess
import sys

SKIPPED = 77
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
INSIDE = "CHAOS_IN_SANDBOX"

# All that network.py asks of the kernel. ss lists only the sockets that it could close.
PROBE = """
mount -t tmpfs tmpfs /run
ip netns add probe
ip link add name bridge0 type bridge
ip link add name near type veth peer name far
tc qdisc add dev near root tbf rate 1mbit burst 16kb latency 50ms
nft 'table bridge t { chain c { type filter hook forward priority 0; numgen random mod 2 == 0 drop; }; }'
nft 'table ip t { chain c { type nat hook postrouting priority 100; ct state new masquerade; }; }'
"$0" -Sc 'import os, socket; s = socket.create_server(("", 0)); os.system("ss -HKtl")' | grep -q . ||
  { echo "this kernel cannot reset a connection (CONFIG_INET_DIAG_DESTROY)" >&2; exit 1; }
"""


def enter() -> None:
    """Starts this program again inside, where it returns. Or says why it cannot, and exits with SKIPPED."""
    if INSIDE in os.environ and os.getpid() == 1:
        # The first process gets no signal for which it has no handler.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        return
    os.environ[INSIDE] = "1"
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    probe = ["env", *UNSHARE, "sh", "-ec", PROBE, sys.executable]
    if (probed := subprocess.run(probe, capture_output=True, text=True)).returncode != 0:
        print(f"skipped, since no test network can be made here: {probed.stderr.strip()}")
        sys.exit(SKIPPED)
    os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, "-B", *sys.argv])
