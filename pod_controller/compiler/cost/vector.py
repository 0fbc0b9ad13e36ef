"""Cycles of a core for each op but matmuls, which are mostly those of its vector unit.

A register holds 8 x 128 values of 32 bits, and each of a core's ALUs takes one register a cycle
(jax-ml/scaling-book, tpus.md, appendix A). That is a slot.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from chip_worker.hardware import Chip
from chip_worker.ir import dtypes, layouts
from chip_worker.ir.program import Block, Op, Shape, Value
from chip_worker.ir.traits import Kind, Unit
from chip_worker.ops import kind, traits
from pod_controller.compiler.cost import instructions, mxu
from pod_controller.compiler.cost.instructions import Count

# The longest piece of a running total or of a Fourier transform that is done directly, in time
# that grows with its square. It is assumed to be a register's width.
_BASE_LENGTH = layouts.LANES

REGISTER_BYTES = 4 * layouts.SUBLANES * layouts.LANES

# Assumed. A core has two units that move data across lanes. One takes a register's rows one by one
# to transpose them, and a whole register at once for anything else.
CROSS_LANE_UNITS = 2

ROW_BYTES = 4 * layouts.LANES  # One sublane of a register.


def transposing_cycles(result: Value) -> float:
    """Of one core. Narrow types stay packed."""
    return result.padded_bytes / REGISTER_BYTES * layouts.SUBLANES / CROSS_LANE_UNITS


def registers(shape: Shape) -> float:
    return layouts.footprint(np.dtype(np.float32), shape) / REGISTER_BYTES


def cycles(op: Op, chip: Chip) -> float:
    if traits(op).unit is Unit.NONE:
        return 0
    rule = _elementwise if kind(op) is Kind.ELEMENTWISE else RULES[op.name]
    on_alus = rule(op, chip) / (chip.vector_alus * chip.cores_per_device)
    return max(on_alus, _BESIDE[op.name](op, chip)) if op.name in _BESIDE else on_alus


def slots(op: Op, chip: Chip) -> float:
    """For one register of an elementwise op."""
    return instructions.slots([instructions.count(op)], chip)


def reduces(op: Op) -> bool:
    """Whether the op ends by combining a register's lanes, which no other work can hide."""
    if op.name == "vector_loop":
        return any(map(reduces, op.regions[0].ops))
    return op.name == "reduce" or (op.name == "dot_general" and not mxu.uses_mxu(op))


def serial_indices(op: Op) -> int:
    """How many indices a gather or a scatter takes, one at a time. Other ops have none."""
    if op.name not in ("gather", "scatter"):
        return 0
    moved, window = _window_of(op)
    return moved.size // max(math.prod(window), 1)


def _counts(block: Block) -> Iterator[Count]:
    widened = {op.result for op in block.ops if instructions.is_widening(op)}
    for op in block.ops:
        if kind(op) is Kind.ELEMENTWISE:
            yield instructions.count(op, has_widened_operand=not widened.isdisjoint(op.operands))
        elif kind(op) is not Kind.CONSTANT:
            yield Count(_words(op.results[0]))


def _words(value: Value) -> int:
    """A 64-bit or complex value is a pair of registers."""
    return -(-value.dtype.itemsize // 4)


def _region_slots(op: Op, chip: Chip) -> float:
    """To combine two registers, as a reduction does."""
    each = (count for region in op.regions for count in _counts(region))
    return max(_words(op.results[0]), instructions.slots(each, chip))


def _elementwise(op: Op, chip: Chip) -> float:
    return registers(op.result.shape) * slots(op, chip)


def _move(op: Op, chip: Chip) -> float:
    return sum(registers(value.shape) * _words(value) for value in op.results)


def _vector_loop(op: Op, chip: Chip) -> float:
    packing = Count(sum(dtypes.is_narrow(value.dtype) for value in op.operands + op.results))
    return registers(op["shape"]) * instructions.slots([packing, *_counts(op.regions[0])], chip)


def _dot_general(op: Op, chip: Chip) -> float:
    return 0 if mxu.uses_mxu(op) else 2 * max(registers(x.shape) for x in op.operands + op.results)


def _bitonic(shape: Shape, axis: int, key_words: int, words: int, chip: Chip) -> float:
    """Batcher's network has log n (log n + 1) / 2 rounds, and each exchanges every array."""
    stages = math.log2(max(shape[axis], 1))
    each_round = key_words + words * chip.exchange_slots
    return registers(shape) * each_round * stages * (stages + 1) / 2


def _sort(op: Op, chip: Chip) -> float:
    read = {value for inner in op.walk() for value in inner.operands}
    compared = [value for comparator in op.regions for value in comparator.parameters[::2]]
    key_words = sum(_words(value) for value in compared if value in read)
    words = sum(map(_words, op.operands))
    # A network is not stable, so XLA's StableSortExpander breaks ties by position. Integers that
    # only ride along are taken to be the positions, as they are in an argsort.
    riders = (value for value in compared if value not in read)
    if op.get("is_stable") and not any(dtypes.kind(value.dtype) in "iu" for value in riders):
        words += 1
    return _bitonic(op.operands[0].shape, op.get("dimension", -1), key_words, words, chip)


def _top_k(op: Op, chip: Chip) -> float:
    """Whole rows are sorted along with their positions, however few are wanted, unless one is."""
    (x,) = op.operands
    if op["k"] == 1:
        return _best_of_each(op, chip)
    return _bitonic(x.shape, -1, _words(x), _words(x) + 1, chip)


def _best_of_each(op: Op, chip: Chip) -> float:
    # A comparison and two selections for each element (Chern et al., arXiv 2206.14286).
    return 3 * registers(op.operands[0].shape)


def _reduce_window(op: Op, chip: Chip) -> float:
    """Each window is combined afresh, except in a running total."""
    sides, shape = op["window_dimensions"], op.operands[0].shape
    size = math.prod(sides)
    spans_one_axis = any(size == side == whole for side, whole in zip(sides, shape, strict=True))
    steps = _running_steps(size) if spans_one_axis and op.results[0].shape == shape else size
    return registers(op.results[0].shape) * steps * _region_slots(op, chip)


def _running_steps(length: float) -> float:
    """XLA's ReduceWindowRewriter totals each piece, then the pieces' totals, and adds those on."""
    if length <= _BASE_LENGTH:
        return length
    return _BASE_LENGTH + _running_steps(length / _BASE_LENGTH) / _BASE_LENGTH + 1


def _select_and_scatter(op: Op, chip: Chip) -> float:
    steps: int = math.prod(op["window_dimensions"])
    return registers(op.operands[1].shape) * steps * _region_slots(op, chip)


def _window_of(op: Op) -> tuple[Value, Shape]:
    """What a gather or a scatter moves, and the shape of it that goes with one index."""
    if op.name == "gather":
        moved, axes = op.results[0], op["offset_dims"]
    else:
        moved, axes = op.operands[-1], op["update_window_dims"]
    return moved, tuple(moved.shape[axis] for axis in axes)


def _indexed(op: Op, chip: Chip) -> float:
    """However small a window is, moving it takes a whole register."""
    moved, _ = _window_of(op)
    return max(serial_indices(op), registers(moved.shape)) * (2 + _region_slots(op, chip))


def _addressing_cycles(op: Op, chip: Chip) -> float:
    """The scalar unit makes an address of each index, and waits for the access.

    Whole tiles take one such step, and so does each register's width of a row, since a long row
    lies in many tiles. It takes a second to pick lanes out of a row, or to write one back. A
    device's cores share a gather, but not a scatter, whose indices may collide.
    """
    is_gather, (moved, window) = op.name == "gather", _window_of(op)
    steps = 1 if is_gather and math.prod(window) >= layouts.LANES else 2
    if len(op.operands[0].shape) > 1 and window[-1:] == (math.prod(window),):
        steps *= -(-window[-1] * moved.dtype.itemsize // ROW_BYTES)
    indices = serial_indices(op) / (chip.cores_per_device if is_gather else 1)
    return indices * steps * chip.index_nanoseconds * chip.clock_ghz


def _fft_stages(op: Op) -> int:
    """Cooley and Tukey's method makes a long transform of short ones, a stage for each factor."""
    bits = (_BASE_LENGTH - 1).bit_length()
    return sum(math.ceil((length - 1).bit_length() / bits) for length in op["fft_length"])


def _fft(op: Op, chip: Chip) -> float:
    # After each stage, a complex product with the twiddle factors and a transposition.
    return max(registers(x.shape) for x in op.operands + op.results) * 8 * _fft_stages(op)


def _fft_matmul_cycles(op: Op, chip: Chip) -> float:
    """A stage streams the data through the transform's matrix, in full complex precision.

    Transforms that are shorter than the matrix lie side by side in it.
    """
    rows = max(x.size for x in op.operands + op.results) / _BASE_LENGTH * _fft_stages(op)
    at_once = chip.mxus_per_core * chip.cores_per_device * chip.mxu_products_per_cell
    return rows * mxu.EXACT_COMPLEX_PASSES / at_once / chip.mxu_share


def _lu(op: Op, chip: Chip) -> float:
    # 2 n^3 / 3 operations for n^2 elements (Golub and Van Loan, section 3.2).
    return 2 / 3 * registers(op.operands[0].shape) * min(op.operands[0].shape[-2:])


_MOVES = """broadcast_in_dim concatenate copy dynamic_slice iota pad reinterpret reverse slice"""

Rule = Callable[[Op, Chip], float]

# ALU slots for a whole op. Those of elementwise ops follow from `instructions`.
RULES: dict[str, Rule] = {
    **dict.fromkeys(_MOVES.split(), _move),
    "convolution": lambda op, chip: 0,
    "dot_general": _dot_general,
    "dynamic_update_slice": lambda op, chip: registers(op.operands[1].shape),
    "fft": _fft,
    "vector_loop": _vector_loop,
    "gather": _indexed,
    "lu": _lu,
    "partial_reduce": _best_of_each,
    "ragged_dot": lambda op, chip: 0,
    "reduce": lambda op, chip: registers(op.operands[0].shape) * _region_slots(op, chip),
    "reduce_window": _reduce_window,
    "scatter": _indexed,
    "select_and_scatter": _select_and_scatter,
    "sort": _sort,
    "topk": _top_k,
}

# Cycles of another unit, which works beside the ALUs.
_BESIDE: dict[str, Rule] = {
    "fft": _fft_matmul_cycles,
    "gather": _addressing_cycles,
    "scatter": _addressing_cycles,
}
