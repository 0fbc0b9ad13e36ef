"""Moves the blocks of a window between its array and the chip, as the grid goes on."""

from typing import Any

from chip_worker.ir.dtypes import Array
from chip_worker.mosaic.refs import KernelFault, Ref
from chip_worker.mosaic.signature import Window


class Pipe:
    """A block moves only when its index changes. A result's is written then, and never read."""

    def __init__(self, window: Window, array: Array, block: Ref) -> None:
        self._window = window
        self._array = array
        self._block = block
        self._starts: list[int] | None = None

    def move_to(self, starts: list[int]) -> None:
        if starts == self._starts:
            return
        self.flush()
        self._starts = starts
        in_array, in_block = self._overlap(starts)
        if not self._window.is_read or in_block.shape != self._block.shape:
            self._block.fill_with_poison()
        if self._window.is_read:
            in_block.write(in_array)

    def flush(self) -> None:
        if self._starts is not None and self._window.is_written:
            in_array, in_block = self._overlap(self._starts)
            in_block.check_filled()
            in_array[...] = in_block.read()

    def _overlap(self, starts: list[int]) -> tuple[Array, Ref]:
        """A last block may be partial."""
        spans, skipped = [], []
        sides = zip(starts, self._block.shape, self._array.shape, strict=True)
        for axis, (start, size, side) in enumerate(sides):
            if not (0 <= start < max(side, 1) or self._window.is_padded):
                raise KernelFault(
                    f"has a block index out of range: its index map puts the block of "
                    f"{self._window.array} at {start}:{start + size} along axis {axis}. A TPU "
                    "would touch other memory, or halt. An index map counts in blocks, from 0."
                )
            first = min(max(start, 0), side)
            spans.append(slice(first, max(min(start + size, side), first)))
            skipped.append(min(max(first - start, 0), size))
        index: Any = (*spans, ...)
        in_array = self._array[index]
        return in_array, self._block.slice(skipped, in_array.shape)
