"""A plain device-to-device copy into cached memory, with the handler called in the same process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpu_transfer.transfer import Sender


@contextmanager
def pair(setting: str, folder: Path) -> Iterator[Sender]:
    yield Sender(lambda handler, tensor, *rest: handler(tensor.clone(), *rest))
