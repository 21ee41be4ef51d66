"""A standard Apache Thrift port on an agent."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from . import _native
from ._errors import UsageError

if TYPE_CHECKING:
    from ._agent import ProcessGroupAgent


class Gateway:
    """Lets programs in any language call some of an agent's functions, with stock Thrift.

    It listens at once, and takes calls from `join` on. It stays open until `close` or until the agent leaves,
    even if you drop it.
    """

    IDL: ClassVar[Path] = Path(__file__).with_name("gateway.thrift")
    """The path of the Thrift file from which clients are generated."""

    def __init__(
        self,
        agent: ProcessGroupAgent,
        functions: Iterable[str | Callable[..., object]],
        *,
        secret: str | None = None,
        host: str = "127.0.0.1",
        port: int = 9090,
        tls_certificate: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
        allow_plaintext: bool = False,
        max_message_bytes: int = 256 << 20,
    ) -> None:
        """
        Args:
            functions: The names that clients may call. A function stands for its `__name__`. One that is not
                served when a client asks logs a warning.
            secret: What clients log in with. By default TENSORCALL_GATEWAY_SECRET. It must differ from the
                group's token.
            host: An IP address. "0.0.0.0" means every one. Any but loopback needs a certificate, and a secret
                of at least 16 bytes.
            port: 0 means any free one.
            tls_certificate: A PEM file. With it, clients must use TLS.
            tls_key: A PEM file, unless the key is in the certificate's.
            allow_plaintext: Lets it listen beyond loopback without a certificate, as behind a proxy that
                encrypts.
            max_message_bytes: Of a request or a reply.
        """
        if agent._agent.has_left:
            raise UsageError("this agent has left its group, and can open no gateway")
        listed = [functions] if isinstance(functions, str) or callable(functions) else functions
        given = {
            "functions": [getattr(each, "__name__", each) for each in listed],
            "secret": "" if secret is None else secret,
            "host": host,
            "port": port,
            "tls_certificate": os.fspath(tls_certificate or ""),
            "tls_key": os.fspath(tls_key or ""),
            "allow_plaintext": allow_plaintext,
            "max_message_bytes": max_message_bytes,
        }
        options = _native.GatewayOptions()
        for name, value in given.items():
            try:
                setattr(options, name, value)
            except TypeError:
                shown = f"a {type(value).__name__}" if name == "secret" else repr(value)
                raise UsageError(f"the gateway's {name} cannot be {shown}") from None
        self._gateway = _native.Gateway(agent._agent, options)
        agent._gateways.append(self._gateway)

    @property
    def port(self) -> int:
        """The port on which the gateway listens."""
        return self._gateway.port

    def close(self) -> None:
        """Closes every connection and cancels their calls. It does not wait for handlers."""
        self._gateway.close()

    def __enter__(self) -> Gateway:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorcall.Gateway on port {self.port}>"
