"""Sizes and times as people write them. Every unit of size is a power of 1024."""

import re

SIZE = re.compile(r"(\d+)(?:b|([kmg])(?:i?b)?)?", re.IGNORECASE)
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def parse_size(text: str) -> int:
    match = SIZE.fullmatch(text)
    if not match or int(match[1]) == 0:
        raise ValueError(f"{text!r} is not a size such as 8, 4K or 1MiB")
    return int(match[1]) * {"": 1, "k": KIB, "m": MIB, "g": GIB}[(match[2] or "").lower()]


def format_size(size: int) -> str:
    for unit, scale in ("GiB", GIB), ("MiB", MIB), ("KiB", KIB):
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size} B"


def format_time(microseconds: float) -> str:
    """To three digits or so, which is more than a run can repeat."""
    value, unit = (microseconds / 1000, "ms") if microseconds >= 1000 else (microseconds, "µs")
    decimals = 3 if value < 0.1 else 2 if value < 10 else 1 if value < 100 else 0
    return f"{value:.{decimals}f} {unit}"


def format_rate(per_second: float) -> str:
    if per_second >= 1e6:
        return f"{per_second / 1e6:.2f}M/s"
    return f"{per_second / 1e3:.{1 if per_second < 1e4 else 0}f}k/s"


def payload_name(section: str, size: int) -> str:
    names = {
        "python_state_dict": "state dict",
        "python_step": "training step",
        "python_replay": "replay sample",
    }
    return names.get(section, format_size(size))
