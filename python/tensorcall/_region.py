"""The memory that a tensor or array refers to."""

from typing import NamedTuple


class Region(NamedTuple):
    """Strides count bytes, and `address` is that of the element at index zero."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_size: int

    def span(self) -> tuple[int, int]:
        """Where the lowest element starts, and where the highest ends."""
        start, end = self.address, self.address + self.element_size
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (extent - 1) * stride
            else:
                end += (extent - 1) * stride
        return (self.address, self.address) if 0 in self.shape else (start, end)

    def overlaps_itself(self) -> bool:
        """It is true as well of axes that interleave, which only `as_strided` can make."""
        reach = self.element_size
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride < reach:
                return 0 not in self.shape
            reach += (extent - 1) * stride
        return False
