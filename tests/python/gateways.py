"""Gateways, and clients from Thrift's stock compiler."""

import contextlib
import importlib
import subprocess
import sys
import tempfile

import pytest
from support import WAIT_LIMIT, group
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.transport.TSocket import TSocket
from thrift.transport.TTransport import TFramedTransport

import tensorcall as tc

SECRET = "the gateway's secret"
LARGEST = 1 << 29
PROTOCOLS = [TBinaryProtocol, TCompactProtocol]


def generate():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["thrift", "--strict", "--gen", "py", "-out", folder, tc.Gateway.IDL], check=True)
        sys.path.append(folder)
        try:
            return importlib.import_module("tensorcall_gateway.Gateway")
        finally:
            sys.path.remove(folder)


idl = generate()
Value = idl.Value


@contextlib.contextmanager
def serving(*functions, agent_options=None, **options):
    """A gateway that exports these and `echo`."""
    with group(1, **agent_options or {}) as (agent,):
        for function in functions:
            agent.serve(function)
        agent.serve(lambda: "secret", name="private")
        yield tc.Gateway(agent, ["echo", *functions], secret=SECRET, port=0, **options)


@contextlib.contextmanager
def client_of(port, protocol=TBinaryProtocol, secret=SECRET, socket=None, framing=None):
    socket = socket or TSocket("127.0.0.1", port)
    socket.setTimeout(1000 * WAIT_LIMIT)
    transport = framing(socket) if framing else TFramedTransport(socket, max_frame_size=LARGEST)
    transport.open()
    try:
        client = idl.Client(protocol(transport, string_length_limit=LARGEST))
        if secret:
            client.login(secret)
        yield client
    finally:
        transport.close()


def call(client, name, /, *arguments, **keywords):
    return client.call(name, list(arguments), keywords, 0)


def refusal(kind, text, function, *arguments):
    with pytest.raises(idl.GatewayError) as caught:
        function(*arguments)
    assert idl.ErrorKind._VALUES_TO_NAMES[caught.value.kind] == kind, caught.value.message
    assert text in caught.value.message
    return caught.value


def nested(depth, wrap=lambda value: Value(items=[value]), value=None):
    value = value or Value(integer=1)
    for _ in range(depth):
        value = wrap(value)
    return value
