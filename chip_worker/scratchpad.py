"""VMEM: a fixed arena with no eviction, in which the compiler places each kernel's tiles."""

import math
import mmap

import numpy as np

from chip_worker.errors import Code, PodError, used_at
from chip_worker.hardware import format_bytes
from chip_worker.ir import dtypes
from chip_worker.ir.program import Shape

# A device's two cores each have their own VMEM, and NumPy gives an int4 a whole byte.
_SPARE = 4


def overflow(size: int, capacity: int, source: str) -> PodError:
    return PodError(
        Code.RESOURCE_EXHAUSTED,
        f"Out of VMEM: the kernel{used_at(source)} needs {format_bytes(size)} for its tiles and "
        f"the limit is {format_bytes(capacity)}. Use a chip with more VMEM, or split the "
        "computation with jax.lax.optimization_barrier.",
    )


class Scratchpad:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.peak = 0
        self.most_tiles = 0
        # An anonymous mapping costs the host nothing until a page is written.
        pages = mmap.mmap(-1, _SPARE * capacity, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._arena = np.frombuffer(pages, np.uint8)

    def admit(self, size: int, tiles: int, source: str) -> None:
        """Takes on a kernel whose plan has `size` bytes of buffers, or refuses it."""
        if size > self.capacity:
            raise overflow(size, self.capacity, source)
        self.peak = max(self.peak, size)
        self.most_tiles = max(self.most_tiles, tiles)

    def buffer(self, offset: int, dtype: dtypes.DType, shape: Shape) -> dtypes.Array:
        end = offset + math.prod(shape) * dtype.itemsize
        if end > len(self._arena):
            raise overflow(end, self.capacity, "")
        return self._arena[offset:end].view(dtype).reshape(shape)
