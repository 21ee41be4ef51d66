"""Reads what journal.h has written."""

import re
from dataclasses import dataclass, field

LINE = re.compile(r"(\d+\.\d{6}) (\w+)((?: \w+=\S+)*)(?: \| (.*))?")


@dataclass(slots=True)
class Event:
    time: float
    kind: str
    fields: dict[str, str]
    text: str

    def __getitem__(self, name: str) -> str:
        return self.fields[name]

    def __str__(self) -> str:
        words = [f"{self.time:.6f}", self.kind, *(f"{name}={value}" for name, value in self.fields.items())]
        return " ".join(words) + (f" | {self.text}" if self.text else "")


@dataclass
class Life:
    """One process, as it tells of itself and as it was seen from outside."""

    number: int
    name: str
    events: list[Event] = field(default_factory=list)
    # Lines that are no events, such as a sanitizer's.
    noise: list[str] = field(default_factory=list)
    freezes: list[tuple[float, float]] = field(default_factory=list)
    killed_at: float | None = None
    # As subprocess has it.
    status: int | None = None

    def __str__(self) -> str:
        return f"{self.name} (life {self.number})"

    def read(self, journal: str) -> "Life":
        # SIGKILL may have cut the last line short.
        for line in journal.split("\n")[:-1]:
            if match := LINE.fullmatch(line):
                time, kind, pairs, text = match.groups("")
                self.events.append(Event(float(time), kind, dict(p.split("=") for p in pairs.split()), text))
            else:
                self.noise.append(line)
        return self

    def time_awake(self, start: float, end: float) -> float:
        return (
            end
            - start
            - sum(max(min(end, thawed) - max(start, frozen), 0) for frozen, thawed in self.freezes)
        )
