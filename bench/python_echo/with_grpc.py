"""gRPC's unary call and server stream, with raw bytes in place of protobuf.

The setting is the socket: `unix` or `tcp`. With `+one_thread`, a stream has no reader thread of its own.
"""

import json
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-not-found, import-untyped, unused-ignore]
import numpy
import torch

from python_echo.echo import HANDLERS, Handler, Payload, Remote, named, payload_of
from python_echo.processes import Tell, forked
from python_echo.streams import Open, numbers

# As in peers/grpc.cpp.
OPTIONS = [
    ("grpc.minimal_stack", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.max_receive_message_length", 2**31 - 1),
    ("grpc.http2.max_frame_size", 2**24 - 1),
]


def encode(payload: Payload) -> bytes:
    """The tensors' bytes, then their layout and its length. gRPC takes only `bytes`, hence the one copy."""
    arrays = {name: tensor.numpy() for name, tensor in named(payload).items()}
    layout = json.dumps([(name, array.dtype.char, array.shape) for name, array in arrays.items()]).encode()
    return b"".join([*(array.data for array in arrays.values()), layout, len(layout).to_bytes(4, "little")])


def decode(message: bytes) -> Payload:
    """The tensors are views of the message."""
    length = int.from_bytes(message[-4:], "little")
    tensors: OrderedDict[str, torch.Tensor] = OrderedDict()
    offset = 0
    for name, dtype, shape in json.loads(message[-4 - length : -4]):
        array = numpy.ndarray(shape, dtype, message, offset)
        tensors[name] = torch.from_numpy(array)
        offset += array.nbytes
    return payload_of(tensors)


def method(handler: Handler) -> object:
    return grpc.unary_unary_rpc_method_handler(lambda payload, _: handler(payload), decode, encode)


@contextmanager
def channel_to(methods: dict[str, object], setting: str, folder: Path) -> Iterator[Any]:
    socket, _, one_thread = setting.partition("+")
    path = f"unix:{folder}/socket"

    def serve(tell: Tell) -> None:
        server = grpc.server(ThreadPoolExecutor(1), options=OPTIONS)
        server.add_registered_method_handlers("Echo", methods)
        port = server.add_insecure_port(path if socket == "unix" else "127.0.0.1:0")
        server.start()
        tell(path if socket == "unix" else f"ipv4:127.0.0.1:{port}")
        server.wait_for_termination()

    options = [*OPTIONS, ("SingleThreadedUnaryStream", 1)] if one_thread else OPTIONS
    with forked(serve) as server, grpc.insecure_channel(server.recv(), options) as channel:
        yield channel


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Remote]:
    with channel_to({each.__name__: method(each) for each in HANDLERS}, setting, folder) as channel:
        yield lambda handler: channel.unary_unary(f"/Echo/{handler.__name__}", encode, decode)


@contextmanager
def number_stream(setting: str, folder: Path) -> Iterator[Open[int]]:
    write = partial(int.to_bytes, length=8, byteorder="little")
    read = partial(int.from_bytes, byteorder="little")
    served = grpc.unary_stream_rpc_method_handler(lambda count, _: numbers(count), read, write)
    with channel_to({"numbers": served}, setting, folder) as channel:
        yield channel.unary_stream("/Echo/numbers", write, read)
