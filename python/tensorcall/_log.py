"""The logger that every line goes to."""

import logging
import os
import re

logger = logging.getLogger("tensorcall")

# As in core/trace/text.h: control characters but for tabs and line feeds, those that reorder text, and
# surrogates.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """Text from a user or a peer, such that it cannot act on the terminal that shows it."""
    return _HIDDEN.sub(lambda found: _escape(ord(found[0])), text)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}"


def _escape_record(record: logging.LogRecord) -> bool:
    if _HIDDEN.search(message := record.getMessage()):
        record.msg, record.args = escaped(message), None
    if record.exc_info:
        # A formatter uses this text in place of its own.
        record.exc_text = escaped(logging.Formatter().formatException(record.exc_info))
    return True


logger.addFilter(_escape_record)


def apply_environment() -> None:
    """Honours TENSORCALL_LOG, which the core has checked. It works without any set-up of `logging`."""
    if level := os.environ.get("TENSORCALL_LOG", "").strip():
        logger.setLevel(level.upper())
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
