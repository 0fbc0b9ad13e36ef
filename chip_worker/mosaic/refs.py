"""Refs: views of a kernel's memory, whose bounds are checked where a TPU checks none."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from chip_worker.ir import dtypes, layouts
from chip_worker.ir.dtypes import Array, DType
from chip_worker.ir.program import Shape, Space, Value
from chip_worker.mosaic import words


class KernelFault(Exception):
    """A kernel did what is undefined on a TPU. The text goes on from "The kernel ..."."""


class OutOfRange(KernelFault):
    pass


class Accesses:
    """Pieces of one memory, each with a line. They are sorted, since a gather has thousands."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, Array, str]] = []  # By first byte, and then by number.
        self._numbers = itertools.count()
        self._widest = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, parts: Array, line: str) -> Callable[[], None]:
        """Returns what takes it out again."""
        (start, stop), number = byte_bounds(parts), next(self._numbers)
        self._widest = max(self._widest if self._entries else 0, stop - start)
        bisect.insort(self._entries, (start, number, parts, line))
        return functools.partial(self._remove, start, number)

    def _remove(self, start: int, number: int) -> None:
        del self._entries[bisect.bisect(self._entries, (start, number))]

    def overlapping(self, parts: Array) -> list[str]:
        """The lines of those that share an element with `parts`."""
        if not self._entries:
            return []
        start, stop = byte_bounds(parts)
        first, last = (bisect.bisect(self._entries, (x,)) for x in (start - self._widest, stop))
        near = self._entries[first:last]
        return [line for _, _, other, line in near if np.shares_memory(other, parts)]


@dataclasses.dataclass(eq=False)
class Memory:
    """An operand, a block or an allocation. Its `number` is the same on every device."""

    number: int
    space: Space
    parts: Array  # Contiguous. See `words`.
    # What DMAs that have not been awaited write and read of it, and the lines that started them.
    filling: Accesses = dataclasses.field(default_factory=Accesses)
    draining: Accesses = dataclasses.field(default_factory=Accesses)


@dataclasses.dataclass(slots=True)
class Ref:
    """It may reach into the padding of its memory's last tiles, which `parts` leaves out."""

    memory: Memory
    parts: Array
    dtype: DType
    shape: Shape

    @property
    def bytes(self) -> int:
        return -(-math.prod(self.shape) * dtypes.bits(self.dtype) // 8)

    @property
    def start(self) -> int:
        """The address of its first element in this process."""
        return int(self.parts.ctypes.data)

    @property
    def offset(self) -> int:
        return int(self.start - self.memory.parts.ctypes.data)

    def read(self) -> Array:
        """The result may be a view."""
        stored = words.join(self.parts, self.dtype)
        if stored.shape == self.shape:
            return stored
        padded = np.full(self.shape, poison(self.dtype))
        padded[tuple(map(slice, stored.shape))] = stored
        return padded

    def write(self, x: Array) -> None:
        stored: Any = (*map(slice, self.parts.shape[:-1]), ...)
        self.parts[...] = words.split(np.asarray(x)[stored], self.parts.dtype)

    def fill_with_poison(self) -> None:
        self.parts[...] = words.split(poison(self.dtype), self.parts.dtype)

    def window(self, starts: Sequence[Any], sizes: Shape, strides: Shape = ()) -> "Ref":
        """What a load or a store touches."""
        spans = _spans(starts, sizes, strides)
        for axis, (span, side) in enumerate(zip(spans, self.shape, strict=True)):
            if span.start < 0 or span.stop > side:
                raise self._out_of_range(axis, span)
        return Ref(self.memory, self.parts[spans], self.dtype, sizes)

    def slice(self, starts: Sequence[Any], sizes: Shape) -> "Ref":
        """A DMA moves whole tiles, so a slice may end where the padding does."""
        spans = _spans(starts, sizes, ())
        for axis, (span, side) in enumerate(zip(spans, self.shape, strict=True)):
            is_inside = span.stop <= side or not sizes[axis] or self._ends_with_padding(axis, span)
            if span.start < 0 or sizes[axis] < 0 or not is_inside:
                raise self._out_of_range(axis, span)
        return Ref(self.memory, self.parts[spans], self.dtype, sizes)

    def _ends_with_padding(self, axis: int, span: Any) -> bool:
        side, rank = self.shape[axis], len(self.shape)
        if self.memory.space in (Space.SMEM, Space.SEMAPHORE) or axis < rank - 2:
            return False
        packing = max(32 // dtypes.bits(self.dtype), 1)
        tiles: Shape = (layouts.tile_rows(self.dtype, side), layouts.SUBLANES * packing)
        if axis == rank - 1:
            flat = (layouts.LANES * packing, layouts.LANES * layouts.SUBLANES)
            tiles = (layouts.LANES, *flat) if rank == 1 else (layouts.LANES,)
        ends = [layouts.round_up(side, tile) for tile in tiles if span.start % tile == 0]
        return span.start < side and span.stop in ends

    def _out_of_range(self, axis: int, span: Any) -> OutOfRange:
        asked = f"{span.start}:{span.stop}" if span.stop != span.start + 1 else str(span.start)
        return OutOfRange(
            f"has an index out of range: {asked} along axis {axis} of {self}. A TPU would touch "
            "other memory, or halt. Clamp the index, or guard the access with pl.when."
        )

    def squeeze(self, axes: Shape) -> "Ref":
        shape = tuple(side for axis, side in enumerate(self.shape) if axis not in axes)
        return Ref(self.memory, self.parts.squeeze(axes), self.dtype, shape)

    def reshape(self, shape: Shape) -> "Ref":
        try:
            parts = self.parts.reshape(*shape, self.parts.shape[-1], copy=False)
        except ValueError:
            raise KernelFault(
                f"reshapes {self} to {list(shape)}, and its elements do not lie so in memory. "
                "Reshape the ref before slicing it, or load it and reshape the value."
            ) from None
        return Ref(self.memory, parts, self.dtype, shape)

    def bitcast(self, dtype: DType) -> "Ref":
        before, after = dtypes.bits(self.dtype), dtypes.bits(dtype)
        if before == after:
            return Ref(self.memory, self.parts, dtype, self.shape)
        *leading, rows, columns = self.shape
        parts = words.regroup(self.parts, after // dtypes.bits(self.parts.dtype), copy=False)
        return Ref(self.memory, parts, dtype, (*leading, rows * before // after, columns))

    def check_filled(self) -> None:
        for line in self.memory.filling.overlapping(self.parts):
            raise KernelFault(
                f"uses {self} before the DMA into it, started at {line}, is awaited. On a TPU it "
                "would see old data, or only part of the new. Call the copy's wait() first."
            )

    def check_drained(self) -> None:
        for line in self.memory.draining.overlapping(self.parts):
            raise KernelFault(
                f"writes to {self} before the DMA out of it, started at {line}, is awaited. On a "
                "TPU the copy could take the new data. Call the copy's wait() first."
            )

    def __str__(self) -> str:
        return f"{Value(self.dtype, self.shape)} in {self.memory.space.value.upper()}"


def _spans(starts: Sequence[Any], sizes: Shape, strides: Shape) -> tuple[slice, ...]:
    steps = strides or (1,) * len(sizes)
    return tuple(
        slice(int(start), int(start) + (size - 1) * step + 1, step)
        for start, size, step in zip(starts, sizes, steps, strict=True)
    )


def poison(dtype: DType) -> Array:
    """What fresh memory holds, so that a result that depends on it shows that."""
    return np.array(np.nan if dtypes.kind(dtype) == "f" else -1).astype(dtype)


def stored_shape(value: Value, part: DType) -> Shape:
    """Memory that is ever viewed as a narrower type is kept as rows of that type."""
    count = dtypes.bits(value.dtype) // dtypes.bits(part)
    if count == 1:
        return value.shape
    *leading, rows, columns = value.shape
    return (*leading, rows * count, columns)


def root_ref(number: int, value: Value, stored: Array) -> Ref:
    """`stored` has the `stored_shape` of `value`."""
    memory = Memory(number, value.space, stored[..., None])
    return Ref(memory, memory.parts, stored.dtype, stored.shape).bitcast(value.dtype)
