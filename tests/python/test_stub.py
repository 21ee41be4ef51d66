"""mypy believes _native.pyi. Its stubtest would have to read all of PyTorch's types to check it."""

import ast
from pathlib import Path

from tensorcall import _native


def missing(definitions, owner):
    for definition in definitions:
        if isinstance(definition, ast.FunctionDef | ast.ClassDef):
            if not hasattr(owner, definition.name):
                yield f"{owner.__name__}.{definition.name}"
            elif isinstance(definition, ast.ClassDef):
                yield from missing(definition.body, getattr(owner, definition.name))


def test_the_extension_has_every_class_and_function_in_its_stub():
    stub = ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text())
    assert list(missing(stub.body, _native)) == []
