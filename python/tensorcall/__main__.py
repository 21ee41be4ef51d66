"""The `tensorcall` command: replaces this process with the compiled program that the package carries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import _native


def main() -> NoReturn:
    # Python ignores these two, and the ranks would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # An editable install keeps what is compiled apart from the sources.
    program = str(Path(_native.__file__).parent / "bin" / "tensorcall")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
