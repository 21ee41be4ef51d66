"""usage: python -m tensorcall.torch SCRIPT [ARGS...]
       python -m tensorcall.torch -m MODULE [ARGS...]

Runs a program for torch.distributed.rpc on tensorcall, as `python` would after `tensorcall.torch.install()`.
"""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ._installing import install

# It is what `python -m` calls. The public functions of runpy put the old `__main__` back when the program's
# last line has run, while its threads and exit handlers may still serve the functions that it defined.
_run_module_as_main: Any = vars(runpy)["_run_module_as_main"]


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help", *_]:
            print(__doc__, end="")
        case ["-m", module, *rest]:
            _begin(["-m", *rest])
            _run_module_as_main(module)
        case [script, *_] if not script.startswith("-"):
            _run_script(Path(script).absolute(), _begin(arguments))
        case [option, *_] if option != "-m":
            _refuse(f"{option} is not an option here. Those of Python go before -m tensorcall.torch")
        case _:
            _refuse("the script or the module is missing")


def _begin(argv: list[str]) -> ModuleType:
    install()
    sys.argv[:] = argv
    # The second is multiprocessing's name for it, under which children pickle the program's classes.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = program = ModuleType("__main__")
    vars(program).update(__builtins__=builtins, __annotations__={})
    return program


def _run_script(script: Path, program: ModuleType) -> None:
    # Python has put the working directory there, as it does for a module and not for a script.
    adds_path = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if adds_path:
        del sys.path[0]
    if pkgutil.get_importer(os.fspath(script)):  # A folder or a zip file.
        sys.path.insert(0, os.fspath(script))
        _run_module_as_main("__main__", alter_argv=False)
        return
    try:
        source = script.read_bytes()
    except OSError as error:
        _refuse(f"cannot open {script}: {error.strerror}")
    if adds_path:
        sys.path.insert(0, os.fspath(script.resolve().parent))
    name = os.fspath(script)
    vars(program).update(__file__=name, __cached__=None, __loader__=SourceFileLoader("__main__", name))
    exec(compile(source, name, "exec", dont_inherit=True), vars(program))


def _refuse(reason: str) -> NoReturn:
    print(f"{__doc__}\ntensorcall.torch: {reason}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
