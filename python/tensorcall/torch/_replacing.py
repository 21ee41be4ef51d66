"""Puts our modules where PyTorch's are, or were."""

import importlib
import sys
from collections.abc import Mapping
from enum import Enum
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import NoReturn

from . import _aliases
from ._import_hook import call_after_import
from ._mixing import original_of, retire_pytorchs_rpc
from .nn import RemoteModule
from .optim import DistributedOptimizer

_OPTIM = "torch.distributed.optim"


def replace_pytorchs_rpc() -> None:
    retire_pytorchs_rpc()
    # Importing that package takes a second, and many programs have no use for it.
    if _OPTIM in sys.modules:
        _replace_optimizer()
    else:
        call_after_import(_OPTIM.__eq__, _replace_optimizer)
    # Only now, or PyTorch's optimizer would be among the modules that are rebound, and run half on ours.
    _replace(_aliases.RPC)
    vars(sys.modules["torch.distributed.nn"])["RemoteModule"] = RemoteModule


def _replace_optimizer() -> None:
    _replace(_aliases.OPTIMIZER)
    vars(sys.modules[_OPTIM])["DistributedOptimizer"] = DistributedOptimizer


def _replace(contents: Mapping[str, Mapping[str, object]]) -> None:
    ours = {name: _module(name, members) for name, members in contents.items()}
    inside = tuple(f"{name}." for name in ours)
    theirs = {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(inside)}
    sys.modules.update(ours)
    for name, module in ours.items():
        parent, _, child = name.rpartition(".")
        setattr(importlib.import_module(parent), child, module)

    replacements: dict[int, object] = {}
    for name in ours.keys() & theirs.keys():
        replacements[id(theirs[name])] = ours[name]
        for member, value in contents[name].items():
            old = getattr(theirs[name], member, None)
            if callable(old):
                replacements[id(old)] = replacements[id(original_of(old))] = value
            if isinstance(value, type) and issubclass(value, Enum) and isinstance(old, type):
                replacements |= {id(vars(old)["_member_map_"].get(each.name, each)): each for each in value}
    _rebind(replacements)


def _rebind(replacements: Mapping[int, object]) -> None:
    """What any module has imported from PyTorch's RPC so far becomes ours too."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Any other way to its variables would make a lazy module load.
            variables = ModuleType.__getattribute__(module, "__dict__")
            for name, value in list(variables.items()):
                if id(value) in replacements:
                    variables[name] = replacements[id(value)]


def _module(name: str, members: Mapping[str, object]) -> ModuleType:
    def refuse(member: str) -> NoReturn:
        raise AttributeError(
            f"{name} is tensorcall's since tensorcall.torch.install(), and has no {member!r}: see "
            '"Out of scope" in its docs/migrating.md'
        )

    # As packages with no folder, so that no other part of PyTorch's RPC can be imported through them.
    module = module_from_spec(ModuleSpec(name, None, origin=_aliases.__file__, is_package=True))
    public = [member for member in members if not member.startswith("_")]
    vars(module).update(members, __all__=public, __file__=_aliases.__file__, __getattr__=refuse)
    return module
