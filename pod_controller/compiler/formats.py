"""Layouts as JAX sees them: XLA's, which name their tiles, as in `{1,0:T(8,128)(2,1)}`."""

import re

from chip_worker.errors import Code, PodError
from chip_worker.ir import dtypes, encoding, layouts
from chip_worker.ir.program import Value
from pod_proto.compiler_pb2 import Port, TiledLayout

_NUMBERS = r"\d+(?:,\d+)*"
_TILE = r"\([1-9]\d{0,5}(?:,[1-9]\d{0,5})*\)"
_LAYOUT = re.compile(
    rf"\{{(?P<order>{_NUMBERS})?:?(?:T(?P<tiles>(?:{_TILE})+))?(?:E\((?P<bits>\d\d?)\))?\}}"
)


def shard_of(port: Port) -> Value:
    """One device's piece of a parameter or a result, in its layout."""
    shard = encoding.decode_type(port.shard)
    if is_linear(port):  # Then it has next to no padding, as in the layout that pads the least.
        return shard
    return Value(shard.dtype, shard.shape, tuple(port.layout.minor_to_major))


def is_linear(port: Port) -> bool:
    """Whether its rows lie one after another, as in the SparseCores' tables."""
    return [list(tile.sides) for tile in port.layout.tiles] == [[layouts.SUBLANES]]


def tiled(value: Value) -> TiledLayout:
    """Its layout, with the tiles that it is padded to."""
    bits = dtypes.bits(value.dtype)
    tiles: list[tuple[int, ...]] = [(layouts.LANES,)]
    if len(value.shape) > 1:
        rows = layouts.tile_rows(value.dtype, value.shape[value.layout[1]])
        tiles = [(rows, layouts.LANES)]
    if value.shape and bits < 32:
        tiles.append((32 // bits, 1))  # So many rows share each word.
    return TiledLayout(
        minor_to_major=value.layout,
        tiles=[TiledLayout.Tile(sides=sides) for sides in tiles if layouts.has_tiles()],
        element_bits=bits if bits < 8 else 0,
    )


def parse(text: str, shard: Value, what: str) -> TiledLayout:
    """The layout that a user gave `what`. If it names no tiles, it gets a TPU's own."""
    found = _LAYOUT.fullmatch(text)
    order = _numbers(found["order"] or "") if found else ()
    if not found or sorted(order) != list(range(len(shard.shape))):
        raise PodError(
            Code.INVALID_ARGUMENT,
            f"The layout {text} (minor to major) does not suit {what}, whose shards are {shard}. "
            f"Name each of its {len(shard.shape)} dimensions once, and give tiles positive sides.",
        )
    if not found["tiles"]:
        return tiled(Value(shard.dtype, shard.shape, order))
    tiles = [TiledLayout.Tile(sides=_numbers(each)) for each in re.findall(_TILE, found["tiles"])]
    return TiledLayout(minor_to_major=order, tiles=tiles, element_bits=int(found["bits"] or 0))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def to_text(layout: TiledLayout) -> str:
    order = ",".join(map(str, layout.minor_to_major))
    tiles = "".join(f"({','.join(map(str, tile.sides))})" for tile in layout.tiles)
    bits = f"E({layout.element_bits})" if layout.element_bits else ""
    details = f"T{tiles}{bits}" if tiles else bits
    return f"{{{order}:{details}}}" if details else f"{{{order}}}"
