"""Acts on a module once the program has imported it, without importing it for the program."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def call_after_import(matches: Callable[[str], bool], callback: Callable[[], object]) -> None:
    """Calls back once, when the first matching module to begin has run to its end."""
    sys.meta_path.insert(0, _Finder(matches, callback))


class _Finder:
    def __init__(self, matches: Callable[[str], bool], callback: Callable[[], object]) -> None:
        self._matches = matches
        self._callback = callback
        self._finding: set[str] = set()
        self._has_begun = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self._has_begun or name in self._finding or name in sys.modules or not self._matches(name):
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        # A program may only be asking whether the module exists, so nothing has begun yet.
        if spec and spec.loader:
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if self._has_begun or not self._matches(module.__name__):
                execute(module)
                return
            self._has_begun = True
            try:
                execute(module)
            except BaseException:
                self._has_begun = False
                raise
            # A new list, since another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._callback()

        loader.exec_module = exec_module
