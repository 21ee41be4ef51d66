"""`install()` and `python -m tensorcall.torch`: programs for PyTorch's RPC run with no edit."""

import importlib
import os
import pickle
import sys
import textwrap
import types

import pytest
import torch
from support import meeting
from unedited_programs import LAUNCHER, PROGRAMS, WITHOUT_RPC, printed_by, python
from workers import child, succeeds

import tensorcall.torch
from tensorcall.torch import autograd, optim, rpc

TRAINING = PROGRAMS / "training.py"


def in_child(function):
    """Makes a test of a function that installs, which cannot be undone."""

    def test():
        with child(function) as process:
            assert succeeds(process)

    return test


def written(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def test_a_program_that_spawns_its_workers_trains_on_a_pytorch_without_rpc(tmp_path):
    assert printed_by(*LAUNCHER, TRAINING, tmp_path, path=[WITHOUT_RPC]) == "trained on tensorcall\n"


def test_our_own_names_work_on_a_pytorch_without_rpc(tmp_path):
    source = f"""
        import torch
        from tensorcall.torch import RemoteModule, autograd, optim, rpc
        options = rpc.TensorPipeRpcBackendOptions(init_method="file://{tmp_path}/meeting")
        rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
        value = torch.ones(1, requires_grad=True)
        with autograd.context() as context:
            autograd.backward(context, [RemoteModule("only", torch.nn.Identity)(value * 3)])
            print(autograd.get_gradients(context)[value].item())
        rpc.shutdown()
        import torch.distributed.rpc
    """
    status, output, errors = python("-c", textwrap.dedent(source), path=[WITHOUT_RPC])
    assert (status, output) == (1, "3.0\n") and errors.endswith("No module named 'torch.distributed.rpc'\n")


def test_it_trains_under_torchrun(tmp_path):
    place = ["--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={meeting()['master_port']}"]
    output = printed_by("-m", "torch.distributed.run", *place, *LAUNCHER, TRAINING, tmp_path)
    assert output == "trained on tensorcall\n"


@in_child
def test_importing_changes_nothing_of_pytorchs():
    assert tensorcall.torch.RemoteModule is tensorcall.torch.nn.RemoteModule
    assert torch.distributed.rpc.init_rpc.__code__.co_filename.startswith(torch.__path__[0])
    assert torch._C._distributed_rpc.PyRRef is not rpc.RRef


@in_child
def test_every_spelling_of_an_import_gives_ours():
    tensorcall.torch.install()
    first = dict(sys.modules), list(sys.meta_path)
    tensorcall.torch.install()
    assert first == (sys.modules, sys.meta_path)
    for name, ours in {
        "distributed.optim.optimizer.DistributedOptimizer": optim.DistributedOptimizer,
        "distributed.optim.DistributedOptimizer": optim.DistributedOptimizer,
        "distributed.nn.api.remote_module.RemoteModule": tensorcall.torch.RemoteModule,
        "distributed.nn.RemoteModule": tensorcall.torch.RemoteModule,
        "distributed.autograd.context": autograd.context,
        "distributed.rpc.api.rpc_sync": rpc.rpc_sync,
        "distributed.rpc.functions.async_execution": rpc.functions.async_execution,
        "distributed.rpc.options.TensorPipeRpcBackendOptions": rpc.TensorPipeRpcBackendOptions,
        "distributed.rpc.backend_registry.BackendType": rpc.BackendType,
        "distributed.rpc.init_rpc": rpc.init_rpc,
        "_C._distributed_rpc.PyRRef": rpc.RRef,
        "_C._distributed_autograd.backward": autograd.backward,
    }.items():
        module, _, member = f"torch.{name}".rpartition(".")
        parent, _, last = module.rpartition(".")
        for source in (
            f"import {module}; found = {module}.{member}",
            f"import {module} as module; found = module.{member}",
            f"from {parent} import {last}; found = {last}.{member}",
            f"from {module} import {member} as found",
            f"from {module} import *; found = {member}",
        ):
            exec(source, variables := {})
            assert variables["found"] is ours, source
        assert importlib.util.find_spec(module).name == module


@in_child
def test_constants_are_pytorchs_and_what_we_lack_says_so():
    theirs = {name: value for name, value in vars(torch.distributed.rpc.constants).items() if name.isupper()}
    modules = [name for name in sys.modules if name.startswith("torch.distributed.rpc")]
    tensorcall.torch.install()
    for name, value in theirs.items():
        assert (
            getattr(torch.distributed.rpc if name[0] == "_" else torch.distributed.rpc.constants, name)
            == value
        )
    for name in modules:
        with pytest.raises(AttributeError, match=r"is tensorcall's since .* has no '_use_rpc_pickler'"):
            _ = importlib.import_module(name)._use_rpc_pickler
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torch.distributed.rpc._testing")


@in_child
def test_what_a_module_has_imported_before_becomes_ours():
    early = sys.modules["early"] = types.ModuleType("early")
    source = """
        import torch.distributed.autograd as dist_autograd
        from torch.distributed import rpc
        from torch.distributed.nn import RemoteModule
        from torch.distributed.optim import DistributedOptimizer
        from torch.distributed.rpc import RRef, init_rpc as start
        BACKEND, SECONDS = rpc.BackendType.TENSORPIPE, rpc.constants.DEFAULT_SHUTDOWN_TIMEOUT
    """
    exec(textwrap.dedent(source), vars(early))
    tensorcall.torch.install()
    assert (early.rpc, early.dist_autograd) == (torch.distributed.rpc, torch.distributed.autograd)
    assert (early.RRef, early.start, early.BACKEND) == (rpc.RRef, rpc.init_rpc, rpc.BackendType.TENSORPIPE)
    assert early.RemoteModule is tensorcall.torch.RemoteModule and early.SECONDS == 0
    assert early.DistributedOptimizer is optim.DistributedOptimizer
    assert pickle.loads(pickle.dumps(early.rpc.rpc_sync)) is rpc.rpc_sync


def test_it_reaches_children_and_theirs_before_they_import_the_program(tmp_path):
    # A base class is one thing that a later install could not mend.
    written(
        tmp_path / "library.py",
        """
        from torch.distributed.nn import RemoteModule
        class Derived(RemoteModule): pass
        """,
    )
    script = written(
        tmp_path / "script.py",
        """
        import multiprocessing
        from library import Derived

        def descend(method, *more):
            child = multiprocessing.get_context(method).Process(target=report, args=(method, *more))
            child.start()
            child.join()

        def report(method, *more):
            print(method, Derived.__base__.__module__, flush=True)
            if more:
                descend(*more)

        if __name__ == "__main__":
            import tensorcall.torch
            tensorcall.torch.install()
            multiprocessing.set_forkserver_preload(["__main__", "library"])
            descend("forkserver", "spawn")
        """,
    )
    output = printed_by(script, path=[tmp_path])
    assert output == "forkserver tensorcall.torch.nn\nspawn tensorcall.torch.nn\n"


def test_a_start_up_file_installs_and_pytorch_is_imported_only_when_the_program_asks(tmp_path):
    written(tmp_path / "sitecustomize.py", "import tensorcall.torch; tensorcall.torch.install()")
    source = """
        import importlib.util, sys
        assert importlib.util.find_spec("torch") and not {"torch", "numpy"} & sys.modules.keys()
        from tensorcall.torch.rpc import RRef
        import torch
        print(torch.distributed.rpc.RRef is RRef)
    """
    assert printed_by("-c", textwrap.dedent(source), path=[tmp_path]) == "True\n"


SHOWING = """
    import atexit, multiprocessing, pickle, sys

    class Own:
        pass

    def make():
        return Own()

    if __name__ == "__main__":
        print(sys.argv, sys.path[:2], __file__, __package__, __spec__ and __spec__.name)
        print("torch" in sys.modules)
        if __spec__ is None or not __spec__.name.endswith("__main__"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(type(pool.apply(make)) is Own)
        atexit.register(lambda: print(pickle.loads(pickle.dumps(make)) is make))
        sys.exit(7)
"""


@pytest.mark.parametrize(
    "program", ["folder/script.py", "link.py", "folder", "-m folder.script", "-m folder", "-m absent"]
)
def test_the_launcher_runs_a_program_as_python_does(program, tmp_path):
    for name in "script.py", "__main__.py":
        written(tmp_path / "folder" / name, SHOWING)
    (tmp_path / "link.py").symlink_to("folder/script.py")
    arguments = [*program.split(), "--help", "-m", "two words"]
    expected = python(*arguments, cwd=tmp_path)
    assert expected[0] == (1 if "absent" in program else 7)
    assert python(*LAUNCHER, *arguments, cwd=tmp_path) == expected


def test_a_child_finds_us_where_only_its_parents_path_leads(tmp_path):
    script = written(
        tmp_path / "script.py",
        """
        import multiprocessing, sys
        if __name__ == "__main__":
            sys.path[:0] = sys.argv[1:]
            import tensorcall.torch
            tensorcall.torch.install()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(eval, ("'tensorcall.torch' in __import__('sys').modules",)))
        """,
    )
    assert printed_by("-I", "-S", script, *filter(os.path.isdir, sys.path)) == "True\n"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "the script or the module is missing"),
        (["-m"], "the script or the module is missing"),
        (["-u", "script.py"], "-u is not an option here"),
        (["absent.py"], "absent.py: No such file or directory"),
    ],
)
def test_the_launcher_explains_a_wrong_command(arguments, reason):
    status, output, errors = python(*LAUNCHER, *arguments)
    assert (status, output) == (2, "") and errors.startswith("usage:") and reason in errors
