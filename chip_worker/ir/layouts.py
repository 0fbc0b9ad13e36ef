"""How arrays are laid out and padded in a TPU's memories.

Arrays are stored in tiles of 8 rows by 128 lanes (OpenXLA, docs/tiled_layout.md, and the Cloud TPU
performance guide), so what an array takes depends on which two of its dimensions are tiled.
"""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Iterator

from chip_worker.hardware import Slice
from chip_worker.ir import dtypes

Layout = tuple[int, ...]  # An array's dimensions, from minor to major.
Shape = tuple[int, ...]

LANES = 128
SUBLANES = 8

_has_tiles = contextvars.ContextVar("has_tiles", default=True)


@contextlib.contextmanager
def tiling_of(slice_: Slice) -> Iterator[None]:
    """A GPU's arrays have no tiles, so they are row-major and take no padding."""
    token = _has_tiles.set(not slice_.is_of_gpus)
    try:
        yield
    finally:
        _has_tiles.reset(token)


def has_tiles() -> bool:
    return _has_tiles.get()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def row_major(rank: int) -> Layout:
    return tuple(reversed(range(rank)))


def tile_rows(dtype: dtypes.DType, rows: int) -> int:
    """A short second dimension gets a tile of 2 or 4 rows."""
    # Narrow types pack rows into 32-bit words, and a tile is at least two words deep.
    tiles = [tile for tile in (2, 4) if tile >= rows and tile * dtypes.bits(dtype) >= 64]
    return min(tiles, default=SUBLANES)


def padded_bytes(dtype: dtypes.DType, shape: Shape, layout: Layout) -> int:
    if _has_tiles.get():
        return _tiled_bytes(dtype, shape, layout)
    return -(-math.prod(shape) * dtypes.bits(dtype) // 8)


def default_layout(dtype: dtypes.DType, shape: Shape) -> Layout:
    return _least_padded(dtype, shape) if _has_tiles.get() else row_major(len(shape))


@functools.lru_cache(maxsize=4096)
def _tiled_bytes(dtype: dtypes.DType, shape: Shape, layout: Layout) -> int:
    bits = dtypes.bits(dtype)
    sides = [shape[dimension] for dimension in layout] or [1]
    sides[0] = round_up(sides[0], LANES)
    if len(sides) > 1:
        sides[1] = round_up(sides[1], tile_rows(dtype, sides[1]))
    return math.prod(sides) * bits // 8


@functools.lru_cache(maxsize=4096)
def _least_padded(dtype: dtypes.DType, shape: Shape) -> Layout:
    """Row-major, unless tiling two other dimensions pads less."""
    default = row_major(len(shape))
    others = (
        (*pair, *(dimension for dimension in default if dimension not in pair))
        for pair in itertools.permutations(default, 2)
    )
    return min((default, *others), key=lambda layout: _tiled_bytes(dtype, shape, layout))


def footprint(dtype: dtypes.DType, shape: Shape) -> int:
    """The bytes of HBM that an array takes in its default layout."""
    return padded_bytes(dtype, shape, default_layout(dtype, shape))
