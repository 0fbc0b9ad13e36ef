"""Times the pipeline that moves a kernel's blocks while its steps run."""

import math
from collections.abc import Sequence

import numpy as np

from chip_worker.hardware import Chip
from chip_worker.ir import dtypes, layouts
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Space
from chip_worker.mosaic.signature import Window
from pod_controller.compiler.cost.work import hbm_seconds
from pod_controller.compiler.timing.pallas.course import Traffic

# A window, and its first element along each axis in each step, if that can be followed.
Placed = tuple[Window, Sequence[Array] | None]


def core_seconds(
    busy: Array, windows: Sequence[Placed], cores: int, chip: Chip, traffic: Traffic
) -> float:
    """Of one of so many cores, whose steps' bodies take `busy`. It adds to `traffic`.

    During a step, the next one's blocks come in and the last one's go out. A window with a single
    buffer moves between steps instead.
    """
    if not busy.size:
        return 0
    # Bytes in each step: those that come before it and those that leave after it.
    read, written = np.zeros((2, 2, busy.size))
    for window, starts in windows:
        moves, sizes = _moves(starts, busy.shape), _block_bytes(window, starts, busy.shape)
        if window.is_read:
            read[window.buffers - 1] += moves * sizes
        if window.is_written:
            written[window.buffers - 1] += np.roll(moves, -1) * sizes
    traffic.read += read.sum()
    traffic.written += written.sum()
    traffic.hbm_seconds += hbm_seconds(read.sum(), written.sum(), chip)

    def moving(bytes_in: Array, bytes_out: Array) -> Array:
        each_way = hbm_seconds(1, 0, chip), hbm_seconds(0, 1, chip)
        seconds = cores * (bytes_in * each_way[0] + bytes_out * each_way[1])
        return np.where(seconds > 0, seconds + chip.dma_microseconds * 1e-6, 0)

    none = np.zeros(1)
    ends = moving(read[:, :1].sum(0), none) + moving(none, written[:, -1:].sum(0))
    between = moving(read[0, 1:], written[0, :-1])
    beside = moving(np.append(read[1, 1:], 0), np.append(0, written[1, :-1]))
    serial = float(ends.sum() + between.sum())
    traffic.outstanding_seconds += serial + beside.sum()
    return serial + float(np.maximum(busy.ravel(), beside).sum())


def _moves(starts: Sequence[Array] | None, shape: tuple[int, ...]) -> Array:
    """Whether each step has another block than the one before."""
    moves = np.full(math.prod(shape), starts is None)
    moves[0] = True
    for start in starts or ():
        if np.size(start) > 1:
            flat = np.broadcast_to(start, shape).ravel()
            moves[1:] |= flat[1:] != flat[:-1]
    return moves


def _block_bytes(window: Window, starts: Sequence[Array] | None, shape: tuple[int, ...]) -> Array:
    """A last block may be partial. Whole tiles of it move."""
    block, array = window.block, window.array
    if block.space is Space.SMEM or len(block.shape) != len(array.shape):
        return np.array(block.packed_bytes)
    last_two = layouts.tile_rows(block.dtype, block.shape[-2:][0]), layouts.LANES
    tiles = [1] * len(block.shape[:-2]) + list(last_two[-len(block.shape) :])
    size = np.array(dtypes.bits(block.dtype) / 8)
    for axis, (side, tile) in enumerate(zip(block.shape, tiles, strict=True)):
        left = array.shape[axis] - starts[axis] if starts and array.shape[axis] % side else side
        size = size * (-(-np.clip(left, 1, side) // tile) * tile)
    return np.broadcast_to(size, shape).ravel() if size.size > 1 else size.reshape(())
