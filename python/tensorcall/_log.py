"""The logger that every line goes to."""

import logging
import os

logger = logging.getLogger("tensorcall")


def apply_environment() -> None:
    """Honours TENSORCALL_LOG, which the core has checked. It works without any set-up of `logging`."""
    if level := os.environ.get("TENSORCALL_LOG", "").strip():
        logger.setLevel(level.upper())
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
