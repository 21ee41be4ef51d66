"""Every error that tensorcall raises. Each kind calls for a different next step."""

import builtins


class Error(RuntimeError):
    """The base of all of them."""


class TimeoutError(Error, builtins.TimeoutError):
    """The deadline passed. The handler may have run."""


class PeerLostError(Error):
    """The peer could not be reached, or the connection to it ended. The handler may have run."""


class UnknownFunctionError(Error):
    """The peer serves no function of that name."""


class WrongArgumentsError(Error, TypeError):
    """The arguments do not fit the handler's parameters. The handler did not run."""


class RemoteError(Error):
    """The handler raised an exception. If that can be rebuilt here, this is its `__cause__`."""

    def __init__(self, message: str, type_name: str = "", text: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.type_name = type_name
        self.text = text
        self.traceback = traceback


class OverloadedError(Error):
    """Too much is already waiting to go to that peer. Nothing was sent."""


class SerializationError(Error):
    """A value or file cannot be written or read, exceeds a limit, or is not allowed."""


class DeviceError(Error):
    """A GPU, here or on the peer, is missing, is out of memory or has failed. Only this call is affected."""


class JoinError(Error):
    """The group could not be formed: a wrong token, ranks that disagree, or no port to listen on."""


class UsageError(Error):
    """The program asked for something that cannot work: a bad option, an unknown peer, a call before join."""
