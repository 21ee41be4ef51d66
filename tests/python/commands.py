"""The tensorcall command, pointed at a group or at traces."""

import json
import os
import subprocess
from pathlib import Path

from support import WAIT_LIMIT

BUILD = Path(os.environ.get("BUILD_DIR", Path(__file__).parents[2] / "build")).resolve()
TENSORCALL = BUILD / "bin/tensorcall"
STAND_IN_NVML = BUILD / "tests/cli/nvml"
TOKEN = "a token that is long enough"
AWKWARD = """say "hi" </td><script>document.title='run'</script><img src=x> & \\ \x1b[31m é"""


def command(*arguments, status=0, prefix=(), **variables):
    """Requires that exit status."""
    done = subprocess.run(
        [*prefix, TENSORCALL, *map(str, arguments)],
        env={**os.environ, "TENSORCALL_TOKEN": TOKEN, **variables},
        capture_output=True,
        text=True,
        timeout=2 * WAIT_LIMIT,
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def answer(*arguments, **keywords):
    return json.loads(command(*arguments, "--json", **keywords).stdout)


def address_of(options):
    return f"{options['master_addr']}:{options['master_port']}"
