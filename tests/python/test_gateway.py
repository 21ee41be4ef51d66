import ast
import os
import pickle
import re
import socket
import ssl
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
from gateways import PROTOCOLS, SECRET, Value, call, client_of, idl, nested, refusal, serving
from support import WAIT_LIMIT, eventually, group, meeting, output_of, program
from thrift.transport.TSSLSocket import TSSLSocket
from thrift.transport.TTransport import TTransportException

import tensorcall as tc

ROOT = Path(__file__).parents[2]


def tensor(array):
    return Value(tensor=idl.Tensor(array.dtype.name, list(array.shape), array.tobytes()))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_values_keywords_and_tensors_reach_the_function_as_its_own_types(protocol):
    def show(*arguments, **keywords):
        return repr((arguments, keywords))

    def transpose(x):
        return {"x": x.T, "sum": x.sum(), "pair": (1, {2})}

    values = [Value(none=True), Value(flag=False), Value(integer=-(2**63)), Value(real=0.5), Value(text="é")]
    values += [Value(data=b"\0"), Value(items=[]), Value(entries={"a": Value(items=[Value(text="")])})]
    matrix = numpy.arange(6, dtype=numpy.int16).reshape(2, 3)
    with (
        serving(show, transpose, agent_options={"tensors": "numpy"}) as gateway,
        client_of(gateway.port, protocol) as client,
    ):
        shown = ast.literal_eval(call(client, "show", *values, k=Value(real=2.0)).text)
        assert shown == ((None, False, -(2**63), 0.5, "é", b"\0", [], {"a": [""]}), {"k": 2.0})
        for value in [*values, nested(32), tensor(matrix[:0]), tensor(numpy.array(True))]:
            assert call(client, "echo", value) == value
        pair = Value(items=[Value(integer=1), Value(items=[Value(integer=2)])])
        expected = {"x": tensor(matrix.T), "sum": tensor(matrix.sum()), "pair": pair}
        assert call(client, "transpose", tensor(matrix)).entries == expected


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_tensor_of_64_mib(protocol):
    value = tensor(numpy.arange(16 << 20, dtype=numpy.int32))
    with (
        serving(agent_options={"tensors": "numpy"}) as gateway,
        client_of(gateway.port, protocol) as client,
    ):
        assert call(client, "echo", value) == value


def test_nothing_works_before_the_login_and_a_wrong_secret_closes_the_connection():
    with serving() as gateway:
        for wrong in ["test", SECRET[:-1], SECRET + "x", ""]:
            with client_of(gateway.port, secret=None) as client:
                for method in [client.list_functions, client.statistics, lambda c=client: call(c, "echo")]:
                    refusal("UNAUTHENTICATED", "login first", method)
                refusal("UNAUTHENTICATED", "login first", call, client, "echo", Value(data=bytes(1 << 20)))
                refusal("UNAUTHENTICATED", "not the gateway's secret", client.login, wrong)
                with pytest.raises(TTransportException):
                    client.login(SECRET)
        with client_of(gateway.port, secret=SECRET + "\n") as client:
            assert client.list_functions() == ["echo"]


def test_only_exported_functions_are_reached_or_named_and_calls_are_counted():
    with group() as (agent, _):
        agent.serve(lambda: 1, name="private")
        agent.call(1, "echo", bytes(1000))
        gateway = tc.Gateway(agent, ["later", "echo"], secret=SECRET, port=0)
        with client_of(gateway.port) as client:
            assert client.list_functions() == ["echo"]
            for name in ["later", "tensorcall:fetch", "private"]:
                error = refusal("UNKNOWN_FUNCTION", f"'{name}'", call, client, name, Value(integer=1))
                assert "echo" not in error.message and not error.may_have_run
            agent.serve(lambda: 1 / 0, name="later")
            assert client.list_functions() == ["echo", "later"]
            error = refusal("FUNCTION_FAILED", "division by zero", call, client, "later")
            assert "ZeroDivisionError" in error.type_name and error.may_have_run
            assert __file__ not in error.message
            refusal("WRONG_ARGUMENTS", "value", call, client, "echo")
            call(client, "echo", Value(data=bytes(5000)))

            figures = client.statistics()
            counts = {name: (each.calls, each.errors) for name, each in figures.functions.items()}
            assert counts == {"echo": (2, 1), "later": (1, 1)} and figures.connections == 1
            assert 5000 < figures.bytes_sent < 7000 and 5000 < figures.bytes_received < 7000
            assert [(each.name, each.transport) for each in figures.members] == [
                ("worker0", "self"),
                ("worker1", "shm"),
            ]
            assert figures.members[1].bytes_sent > 1000


class Plain:
    pass


def test_no_pickle_comes_in_or_goes_out_even_if_the_agent_allows_them():
    results = {
        "only a pickle": Plain(),
        "complex": 1j,
        "not UTF-8": ["a\ud800"],
        "return it as bytes": {"a\udcff": 1},
        "64 bits": 2**70,
        "key of type int": {1: 2},
        "32 deep": nested(33, lambda value: [value], 1),
        "262144 values": [[0] * 1000] * 1000,
        "max_message_bytes": [bytes(1 << 20)] * 3,
    }

    def kind(value):
        return type(value).__name__

    def result(name):
        return results[name]

    with (
        serving(kind, result, agent_options={"allow_pickle": True}, max_message_bytes=2 << 20) as gateway,
        client_of(gateway.port) as client,
    ):
        assert call(client, "kind", Value(data=pickle.dumps(Plain()))).text == "bytes"
        for name in results:
            assert refusal("BAD_RESULT", name, call, client, "result", Value(text=name)).may_have_run


def test_it_takes_calls_from_join_and_closes_with_its_agent(monkeypatch):
    monkeypatch.setenv("TENSORCALL_GATEWAY_SECRET", f" {SECRET}\r\n")
    agent = tc.ProcessGroupAgent(rank=0, world_size=1, **meeting())
    port = tc.Gateway(agent, agent.serve(abs), port=0).port
    with client_of(port) as client:
        refusal("UNAVAILABLE", "join", call, client, "abs", Value(integer=-1))
        with agent:
            assert call(client, "abs", Value(integer=-1)).integer == 1
        with pytest.raises(TTransportException):
            client.list_functions()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_it_binds_loopback_unless_told_otherwise():
    with serving() as gateway, pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", gateway.port))
    with serving(host="127.0.0.2") as gateway:
        socket.create_connection(("127.0.0.2", gateway.port)).close()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"secret": None}, "TENSORCALL_GATEWAY_SECRET"),
        ({"secret": " test"}, "is the group's token"),
        ({"secret": 1234}, "secret cannot be a int"),
        ({"functions": []}, "has no functions"),
        ({"functions": ["tensorcall:fetch"]}, "cannot be exported"),
        ({"host": ""}, "must be an IP address"),
        ({"port": 70000}, "from 0 to 65535"),
        ({"max_message_bytes": 1 << 31}, "max_message_bytes"),
        ({"tls_certificate": "missing.pem"}, "'missing.pem' as the gateway's tls_certificate: No such file"),
        ({"tls_key": "key.pem"}, "no tls_certificate"),
    ],
)
def test_bad_options_are_refused(options, text):
    with group(1) as (agent,), pytest.raises(tc.UsageError, match=text):
        tc.Gateway(agent, **{"functions": ["echo"], "secret": SECRET, "port": 0, **options})


def test_tls(tmp_path, capfd):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    command += " -addext subjectAltName=DNS:localhost"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    value = Value(data=os.urandom(5 << 20))
    with serving(tls_certificate=certificate, tls_key=key) as gateway:
        with pytest.raises(TTransportException), client_of(gateway.port):
            pass
        context = ssl.create_default_context(cafile=certificate)
        secure = TSSLSocket("127.0.0.1", gateway.port, ssl_context=context, server_hostname="localhost")
        with client_of(gateway.port, socket=secure) as client:
            assert call(client, "echo", value) == value
            gateway.close()
    assert capfd.readouterr().err == ""


def test_a_forked_child_holds_no_port_and_an_open_gateway_does_not_hold_up_the_exit():
    source = f"""
        import os, sys, threading, tensorcall as tc
        agent = tc.ProcessGroupAgent()
        agent.serve(lambda: print("blocked") or threading.Event().wait(), name="block")
        agent.join()
        print(tc.Gateway(agent, ["block"], secret={SECRET!r}, port=0).port)
        input()
        if os.fork() == 0:
            input()
    """
    with program(source) as process:
        port = int(process.stdout.readline())
        with client_of(port) as client:
            client.send_call("block", [], {}, 0)
            assert process.stdout.readline() == "blocked\n"
            print(file=process.stdin, flush=True)
            assert process.wait(WAIT_LIMIT) == 0
            with pytest.raises((TTransportException, idl.GatewayError)):
                client.recv_call()
        with socket.socket() as probe:
            eventually(lambda: probe.connect_ex(("127.0.0.1", port)) != 0)
        print(file=process.stdin, flush=True)
        output_of(process)


def test_the_interface_suits_other_languages(tmp_path):
    command = ["thrift", "--strict", "--gen", "js:node", "--gen", "c_glib", "-out", tmp_path, tc.Gateway.IDL]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT) == b""
    subprocess.run(["node", "--check", tmp_path / "Gateway.js"], check=True)
    (header,) = tmp_path.glob("*gateway.h")
    assert not re.search(r"\berror, GError \*\*error\b", header.read_text())


def test_an_exported_name_that_is_not_served_logs_a_warning(caplog):
    with group(1) as (agent,):
        port = tc.Gateway(agent, ["ecko"], secret=SECRET, port=0).port
        with client_of(port) as client:
            assert client.list_functions() == []
        eventually(lambda: "exports 'ecko', but nothing is served" in caplog.text)


def test_a_tensor_with_attributes_reaches_a_client_as_a_tensor():
    def weight():
        parameter = torch.nn.Parameter(torch.ones(2))
        parameter.no_decay = True
        return parameter

    with serving(weight) as gateway, client_of(gateway.port) as client:
        assert call(client, "weight") == tensor(numpy.ones(2, numpy.float32))
