"""Tries an installed wheel on two ranks. Usage: two_ranks.py [torch]

Each rank imports in another order, since the first library of a name to be loaded is the one that is shared.
"""

import importlib
import os
import sys


def main() -> None:
    modules = ["tensorcall", "ssl", "numpy", *sys.argv[1:]]
    loaded = {
        name: importlib.import_module(name) for name in modules[:: 1 if os.environ["RANK"] == "0" else -1]
    }
    tc, numpy = loaded["tensorcall"], loaded["numpy"]
    assert str(tc.__file__).startswith(os.environ["PYTHONPATH"].split(":")[0])
    loaded["ssl"].create_default_context()
    values = [numpy.arange(3.0), numpy.arange(1e6)]
    if torch := loaded.get("torch"):
        values += [torch.arange(3.0), torch.arange(1e6)]

    # TCP goes through the bundled OpenSSL.
    for transport in ("shm", "tcp"):
        agent = tc.ProcessGroupAgent(group=transport, transports=[transport])
        agent.serve(lambda x: x + 1, name="increment")
        with agent:
            peer = 1 - agent.rank
            for value in values:
                result = agent.call(peer, "increment", value)
                assert type(result) is type(value) and (result == value + 1).all()
            assert agent.stats(peer).transport == transport
            assert isinstance(agent.call_async(peer, "unknown").exception(), tc.UnknownFunctionError)
    if agent.rank == 0:
        versions = [f"{name} {loaded[name].__version__}" for name in modules[2:]]
        print(
            f"passed with Python {sys.version.split()[0]}",
            os.confstr("CS_GNU_LIBC_VERSION"),
            *versions,
            sep=", ",
        )


if __name__ == "__main__":
    main()
