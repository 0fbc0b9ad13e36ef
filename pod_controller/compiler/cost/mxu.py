"""Cycles of the matrix units, from their geometry.

An MXU is a weight-stationary systolic array (Jouppi et al. 2017, arXiv 1704.04760, section 2). It
holds one square tile of weights, streams rows through it, and loads the next tile meanwhile.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from chip_worker.hardware import Chip, Gpu
from chip_worker.ir import dtypes, layouts
from chip_worker.ir.program import Op
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind, mxu
from pod_controller.compiler.cost import gpu

# Products of bf16 pieces that make one f32 product (JAX's documentation of lax.Precision).
_PASSES = {"DEFAULT": 1, "HIGH": 3, "HIGHEST": 6}

EXACT_COMPLEX_PASSES = 4 * _PASSES["HIGHEST"]  # A complex product is four real ones.


class Product(NamedTuple):
    """`batch` products of [rows, depth] and [depth, columns]."""

    batch: int
    rows: int
    depth: int
    columns: int

    @property
    def flops(self) -> int:
        return 2 * math.prod(self)


@functools.lru_cache(maxsize=64)  # A pass asks several things of one matmul in turn.
def product_of(op: Op) -> Product:
    if op.name == "dot_general":
        return Product(*mxu.dot_sizes(op))
    if op.name == "ragged_dot":  # Its groups are taken to be equal, or else empty.
        groups = max(round(op.operands[2].shape[-1] * visited_share(op)), 1)
        length = -(-op.operands[0].shape[op["lhs_ragged_dimensions"][0]] // groups)
        one = product_of(mxu.ragged_group(op, length))
        return one._replace(batch=one.batch * groups)
    # A convolution multiplies each position's window of inputs by the kernel, group by group.
    groups = op["feature_group_count"] * op["batch_group_count"]
    outputs = max(op.result.shape[op["output_feature_dimension"]], 1)
    # The zeros that dilating the input would put in are skipped, not multiplied.
    positions = -(-op.result.size // outputs // math.prod(op.get("lhs_dilation") or ()))
    return Product(groups, positions, op.operands[1].size // outputs, outputs // groups)


def visited_share(op: Op) -> float:
    """Of a matmul's right side. Few rows, each in a random group, leave some groups' unread."""
    if op.name != "ragged_dot" or not op["rhs_group_dimensions"]:
        return 1
    rows: int = op.operands[0].shape[op["lhs_ragged_dimensions"][0]]
    groups: int = max(op.operands[2].shape[-1], 1)
    return 1 - (1 - 1 / groups) ** rows


def uses_mxu(op: Op) -> bool:
    """A dot with a vector runs on the vector unit."""
    if op.name != "dot_general":
        return kind(op) is Kind.MATMUL
    product = product_of(op)
    return min(product.rows, product.columns) > 1


def speed(op: Op, chip: Chip) -> float:
    """How fast the op's types and precision go, where bf16 is 1."""
    if isinstance(chip, Gpu):
        return gpu.speed(op, chip)
    dtype = max((value.dtype for value in op.operands[:2]), key=dtypes.bits)
    bits = dtypes.bits(dtype)
    if dtypes.kind(dtype) in "biu":
        if bits <= 8:
            return chip.int4_speedup if bits <= 4 else chip.int8_speedup
        # Wider integers are multiplied a byte at a time, as bf16, which holds any byte exactly.
        # Products that lie wholly above the result's top bit are left out.
        places = itertools.product(*(range(value.dtype.itemsize) for value in op.operands[:2]))
        return 1 / sum(left + right < op.result.dtype.itemsize for left, right in places)
    if bits <= 8:
        return chip.fp8_speedup
    if dtype == dtypes.BFLOAT16:
        return 1
    is_complex = dtypes.kind(dtype) == "c"
    passes = max(_PASSES[precision] for precision in op.get("precision_config") or ("DEFAULT",))
    if bits // (1 + is_complex) == 64:
        passes = 4 * _PASSES["HIGHEST"]  # An f64 is held as two f32.
    return 1 / (passes * (4 if is_complex else 1))


def array_cycles(tiles: int, stream_cycles: float, load_cycles: float, side: int) -> float:
    """One array: load the first tile, overlap each later load with a stream, and drain."""
    steady = (tiles - 1) * max(stream_cycles, load_cycles)
    return load_cycles + steady + stream_cycles + 2 * (side - 1)


def cycles(product: Product, speed: float, chip: Chip) -> float:
    """All of a device's MXUs, with whichever operand as the weights is quicker."""
    if product.flops == 0:
        return 0
    if isinstance(chip, Gpu):
        return gpu.cycles(product, speed, chip)
    units = chip.mxus_per_core * chip.cores_per_device
    swapped = product._replace(rows=product.columns, columns=product.rows)
    options = (x for each in (product, swapped) for x in _arrangements(each, speed, units, chip))
    return min(array_cycles(*option, chip.mxu_side) for option in options)


def steady_cycles(product: Product, speed: float, chip: Chip) -> float:
    """One core's MXUs, amid other products. The right side is the weights, as Mosaic has it."""
    if isinstance(chip, Gpu):
        return gpu.steady_cycles(product.flops, speed, chip)
    options = _arrangements(product, speed, chip.mxus_per_core, chip)
    return min(tiles * max(stream, load) for tiles, stream, load in options)


def ramp_cycles(chip: Chip) -> float:
    """What `steady_cycles` leaves out: loading the first tile, and draining the last."""
    side = chip.mxu_side
    return array_cycles(1, 0, side / chip.weight_rows_per_cycle, side)


def _arrangements(
    product: Product, speed: float, units: int, chip: Chip
) -> Iterator[tuple[int, float, float]]:
    """A unit's tiles, and the cycles to stream rows through one and to load one."""
    deep_tiles = -(-product.depth // chip.mxu_side)
    weight_rows = layouts.round_up(product.depth, layouts.SUBLANES) / deep_tiles
    load = weight_rows / (chip.weight_rows_per_cycle * speed)
    tiles = product.batch * deep_tiles * -(-product.columns // chip.mxu_side)
    # Units take different tiles, or share one and take different rows.
    for sharing in (count for count in range(1, units + 1) if units % count == 0):
        streamed = layouts.round_up(-(-product.rows // sharing), layouts.SUBLANES)
        yield -(-tiles * sharing // units), streamed / (chip.mxu_products_per_cell * speed), load


def peak_flops(chip: Chip) -> float:
    """Of one device, in bf16: two for each cell's multiply and add, each cycle."""
    cells = chip.cores_per_device * chip.mxus_per_core * chip.mxu_side**2
    return 2 * cells * chip.mxu_products_per_cell * chip.clock_ghz * 1e9
