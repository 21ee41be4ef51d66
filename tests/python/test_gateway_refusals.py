"""Malformed frames, requests past a limit, and strangers."""

import contextlib
import random
import resource
import socket
import struct
import threading

import pytest
from gateways import PROTOCOLS, SECRET, Value, call, client_of, idl, nested, refusal, serving
from support import WAIT_LIMIT, eventually
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.Thrift import TApplicationException, TType
from thrift.transport.TTransport import TBufferedTransport, TMemoryBuffer, TTransportException

ONE = Value(integer=1)


@pytest.fixture(scope="module")
def port():
    with serving(agent_options={"tensors": "numpy"}, max_message_bytes=4 << 20) as gateway:
        yield gateway.port


def encoded(protocol, method, *arguments):
    buffer = TMemoryBuffer()
    getattr(idl.Client(protocol(buffer)), f"send_{method}")(*arguments)
    return buffer.getvalue()


def framed(message):
    return struct.pack(">I", len(message)) + message


def is_closed_after(port, data, *, logs_in=True, hangs_up=False):
    with (
        socket.create_connection(("127.0.0.1", port), WAIT_LIMIT) as raw,
        contextlib.suppress(ConnectionError),
    ):
        raw.sendall(framed(encoded(TBinaryProtocol, "login", SECRET)) * logs_in + data)
        if hangs_up:
            raw.shutdown(socket.SHUT_WR)
        while raw.recv(1 << 16):
            pass
    return True


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("make", "text"),
    [
        (Value, "exactly one of its fields"),
        (lambda: Value(integer=1, text="a"), "exactly one of its fields"),
        (lambda: Value(tensor=idl.Tensor("float", [1], bytes(4))), "dtype is 'float'"),
        (
            lambda: Value(tensor=idl.Tensor("int32", [2], bytes(4))),
            "4 bytes of data, and its dtype and shape need 8",
        ),
        (lambda: Value(tensor=idl.Tensor("int32", [-1], b"")), "negative"),
        (lambda: Value(tensor=idl.Tensor("int32", [2**62, 4], b"")), "tensor"),
        (lambda: nested(33), "32 deep"),
        (lambda: Value(items=[Value(items=[Value()] * 1000)] * 263), "262144 values"),
        (lambda: Value(data=bytes(20 << 20)), "max_message_bytes is 4194304"),
    ],
)
def test_a_bad_request_is_named_and_the_connection_goes_on(port, protocol, make, text):
    with client_of(port, protocol) as client:
        assert not refusal("BAD_REQUEST", text, call, client, "echo", make()).may_have_run
        assert call(client, "echo", ONE) == ONE


def claim_lists(writer, count, depth):
    writer.writeFieldBegin("arguments", TType.LIST, 2)
    for _ in range(depth):
        writer.writeListBegin(TType.STRUCT, count)
        writer.writeStructBegin("Value")
        writer.writeFieldBegin("items", TType.LIST, 8)


def claim_doubles(writer):
    writer.writeFieldBegin("arguments", TType.LIST, 2)
    writer.writeListBegin(TType.DOUBLE, 2**31 - 1)


def claim_string(writer):
    writer.writeFieldBegin("name", TType.STRING, 1)
    writer.trans.write(
        b"\x7f\xff\xff\xff" if isinstance(writer, TBinaryProtocol) else b"\xff\xff\xff\xff\x07"
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("logs_in", [False, True])
@pytest.mark.parametrize(
    ("write", "text"),
    [
        (lambda writer: claim_lists(writer, 2**31 - 1, 1), "more values than it has bytes"),
        (lambda writer: claim_lists(writer, 100, 60), "more values than it has bytes"),
        (lambda writer: claim_lists(writer, 1, 400), "32 deep"),
        (claim_doubles, "more values than it has bytes"),
        (claim_string, "more bytes than its frame has"),
        (lambda writer: None, "more bytes than its frame has"),
    ],
)
def test_claimed_sizes_are_not_believed(port, protocol, logs_in, write, text):
    buffer = TMemoryBuffer()
    writer = protocol(buffer)
    writer.writeMessageBegin("call", 1, 0)
    writer.writeStructBegin("call_args")
    write(writer)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with client_of(port, protocol, secret=SECRET * logs_in) as client:
        client._oprot.trans.write(buffer.getvalue())
        client._oprot.trans.flush()
        refusal("BAD_REQUEST", text, client.recv_call)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 50_000


@pytest.mark.parametrize(
    "types", [[200], [TType.LIST, 0, 9, 200], [TType.SET, 0, 9, 200], [TType.MAP, 0, 9, TType.I32, 200]]
)
def test_a_type_that_thrift_does_not_have_is_refused(port, types):
    buffer = TMemoryBuffer()
    TBinaryProtocol(buffer).writeMessageBegin("call", 1, 0)
    with client_of(port, TBinaryProtocol) as client:
        client._oprot.trans.write(buffer.getvalue() + bytes(types) + bytes(8))
        client._oprot.trans.flush()
        refusal("BAD_REQUEST", "unknown type 200", client.recv_call)
        assert call(client, "echo", ONE) == ONE


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_unframed_client_is_told_so(port, protocol):
    with client_of(port, protocol, secret=None, framing=TBufferedTransport) as client:
        refusal("BAD_REQUEST", "use the framed transport", client.login, SECRET)


def test_text_that_is_not_utf8_and_unknown_methods_are_refused(port):
    with client_of(port) as client:
        for old, new in [(b"text", b"\xff\xff\xff\xff"), (b"call", b"eval")]:
            message = encoded(TBinaryProtocol, "call", "echo", [Value(text="text")], {}, 0)
            client._oprot.trans.write(message.replace(old, new))
            client._oprot.trans.flush()
            if old == b"text":
                refusal("BAD_REQUEST", "UTF-8", client.recv_call)
        with pytest.raises(TApplicationException, match="eval"):
            client.recv_call()


@pytest.mark.parametrize(
    "data",
    [
        bytes(4),
        b"\xff\xff\xff\xff",
        b"\x7f\xff\xff\xff",
        framed(b"\x80"),
        framed(b"\x80\x01\x00\xc8" + bytes(9)),
        framed(b"junk"),
        b"GET / HTTP/1.1\r\n\r\n",
    ],
)
def test_what_is_not_thrift_closes_the_connection(port, data):
    assert is_closed_after(port, data)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_survives_damaged_frames(port, protocol):
    value = Value(entries={"a": nested(3), "b": Value(tensor=idl.Tensor("int8", [2, 2], b"abcd"))})
    message = encoded(protocol, "call", "echo", [value], {}, 0)
    draw = random.Random(0)
    for _ in range(100):
        damaged = [bytearray(message[: draw.randint(len(message) // 2, 2 * len(message))]) for _ in range(20)]
        for each in damaged:
            for _ in range(draw.randint(1, 3)):
                each[draw.randrange(8, len(each))] = draw.choice([0, 1, 127, 255, draw.randrange(256)])
        assert is_closed_after(port, b"".join(map(framed, damaged)), hangs_up=True)
    with client_of(port, protocol) as client:
        assert call(client, "echo", value) == value


def test_silent_strangers_keep_nobody_out_and_are_closed(port):
    with contextlib.ExitStack() as stack, client_of(port) as early:
        strangers = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), WAIT_LIMIT)) for _ in range(300)
        ]
        with client_of(port) as client:
            assert call(client, "echo", ONE) == ONE
        with client_of(port, secret=None) as chatty, pytest.raises(TTransportException):
            while True:
                with contextlib.suppress(idl.GatewayError):
                    chatty.list_functions()
        assert all(each.recv(1) == b"" for each in strangers)
        assert call(early, "echo", ONE) == ONE


def test_a_login_past_the_limit_is_refused_and_hanging_up_in_a_call_makes_room():
    release = threading.Event()
    with serving(release.wait) as gateway, contextlib.ExitStack() as stack, client_of(gateway.port) as client:
        stack.callback(release.set)
        others = [stack.enter_context(client_of(gateway.port)) for _ in range(254)]
        late = stack.enter_context(client_of(gateway.port, secret=None))
        stack.enter_context(client_of(gateway.port))
        refusal("UNAVAILABLE", "limit of 256 connections", late.login, SECRET)
        for other in others[:5]:
            other.send_call("wait", [], {}, 3600)
            other._oprot.trans.close()
        eventually(lambda: client.statistics().connections == 251)
        with client_of(gateway.port) as newcomer:
            assert call(newcomer, "echo", ONE) == ONE
