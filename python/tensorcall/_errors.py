"""Every error that tensorcall raises. Each kind calls for a different next step."""

import builtins
import concurrent.futures


class Error(RuntimeError):
    """The base class of all of tensorcall's errors."""

    may_have_run: bool = False
    """False if the call's handler has not run and never will, so that calling again cannot run it twice."""

    def __init__(self, *args: object, may_have_run: bool = False) -> None:
        super().__init__(*args)
        self.may_have_run = may_have_run


class TimeoutError(Error, builtins.TimeoutError):
    """The deadline passed."""


class PeerLostError(Error):
    """The peer could not be reached, fell silent, or the connection to it ended."""


class CancelledError(Error, concurrent.futures.CancelledError):
    """The call's future was cancelled."""


class UnknownFunctionError(Error):
    """The peer serves no function of that name."""


class WrongArgumentsError(Error, TypeError):
    """The arguments do not fit the handler's parameters. The handler did not run."""


class RemoteError(Error):
    """The handler raised an exception. If that can be rebuilt here, this is its `__cause__`."""

    def __init__(self, message: str, type_name: str = "", text: str = "", traceback: str = "") -> None:
        super().__init__(message, may_have_run=True)
        self.type_name = type_name
        """The name of the exception's class."""
        self.text = text
        """The exception's own message."""
        self.traceback = traceback
        """The handler's traceback. It is empty if the handler is written in C++."""


class OverloadedError(Error):
    """Too much data is already waiting to go to that peer or to come from it, or the peer has no thread for
    the call. Wait for earlier calls, and then try again."""


class SerializationError(Error):
    """A value or file cannot be written or read, exceeds a limit, or is not allowed."""


class DeviceError(Error):
    """A GPU, here or on the peer, is missing, is out of memory or has failed. Only this call is affected."""


class JoinError(Error):
    """The group could not be formed: a wrong token, ranks that disagree, or no port to listen on."""


class UsageError(Error):
    """The program asked for something that cannot work: a bad option, an unknown peer, a call before join."""
