"""The vector unit's arithmetic. Functions here take and return widened arrays (see `dtypes`).

Where StableHLO leaves a result open, as for division by zero, they give XLA's.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind, Traits
from chip_worker.native import Instruction, Loop, Recipe
from chip_worker.ops import arithmetic, random
from chip_worker.ops.combiners import COMBINERS

Function = Callable[..., Any]

_BRANCHLESS_ELEMENTS = 4096  # Below this, more calls of NumPy cost more than they save.
_SELECTING = Loop(Recipe(3, (Instruction("select", (0, 1, 2), "u"),), (3,)))

# These jump, so that the least excess in an operand's precision could change all of the result.
_OBSERVERS = (
    "ceil",
    "compare",
    "convert",
    "floor",
    "is_finite",
    "reduce_precision",
    "remainder",
    "round_nearest_afz",
    "round_nearest_even",
    "sign",
)

# Given operands that are rounded, these need no rounding.
_EXACT = ("clamp", "maximum", "minimum", "select")

# These may work on a float's bits, which the processor's mode does not govern (see `arithmetic`).
# Some make much of a subnormal operand. The others could only return it, or make another.
_FLUSH_OPERANDS = (
    "atan2",
    "cbrt",
    "ceil",
    "floor",
    "log",
    "log2",
    "power",
    "reduce_precision",
    "remainder",
)
_FLUSH_RESULT = (
    "abs",
    "asin",
    "asinh",
    "atanh",
    "erf",
    "exp2",
    "exponential",
    "exponential_minus_one",
    "log_plus_one",
    "negate",
    "sign",
    "sine",
    "sinh",
    "tan",
    "tanh",
)


def prepare(op: Op, *, is_observed: bool = False) -> Function:
    """Narrow types round or wrap after each op, as if they were not computed in wider ones.

    Only bf16, which has f32's range, keeps the excess precision until it `is_observed`.
    """
    function, dtype = _RULES[op.name](op), op.result.dtype
    if dtypes.kind(dtype) == "f" and op.name in _FLUSH_OPERANDS + _FLUSH_RESULT:
        function = arithmetic.Flushing(function, operands=op.name in _FLUSH_OPERANDS)
    if not dtypes.is_narrow(dtype) or op.name == "convert":
        return function
    needs_rounding = is_observed if dtype == dtypes.BFLOAT16 else op.name not in _EXACT
    if needs_rounding:
        return lambda *operands: dtypes.round_to(function(*operands), dtype)
    return function


def observed_values(block: Block) -> set[Value]:
    """What must have the same value for all its readers, inside the block and outside."""
    results = set(block.results)
    return {x for op in block.ops for x in op.operands if op.name in _OBSERVERS or x in results}


def _always(function: Function) -> Callable[[Op], Function]:
    return lambda op: function


def _by_kind(integer: Function, other: Function) -> Callable[[Op], Function]:
    return lambda op: integer if dtypes.kind(op.result.dtype) in "iu" else other


def _special(name: str) -> Callable[[Op], Function]:
    def rule(op: Op) -> Function:
        import scipy.special  # Here, because it would add a third to every chip's start-up.

        function: Function = getattr(scipy.special, name)
        return function

    return rule


def _divide_integers(x: Array, y: Array) -> Array:
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _integer_power(x: Array, y: Array) -> Array:
    # With a negative exponent, only 1 and -1 give a whole number other than 0.
    whole = (y >= 0) | (np.abs(x) == 1)
    return np.where(whole, np.power(x, np.where(y < 0, y & 1, y)), 0)


def select(chosen: Array, x: Array, y: Array) -> Any:
    if x.itemsize != 4 or np.size(chosen) < _BRANCHLESS_ELEMENTS:
        return np.where(chosen, x, y)
    first, second = np.asarray(x).view(np.uint32), np.asarray(y).view(np.uint32)
    out = np.empty(np.broadcast(chosen, x, y).shape, np.uint32)
    if not _SELECTING(chosen, first, second, out):
        # np.where branches on each element, which takes three to ten times as long as this.
        np.bitwise_xor((first ^ second) * chosen, second, out=out)
    return out.view(x.dtype)


def _sign(x: Array) -> Array:
    return np.where(x == 0, x, np.sign(x))  # NumPy's would lose the sign of -0.


def _round_half_away(x: Array) -> Any:
    # Adding a whole half would carry 0.49999997 up to 1.
    almost_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    return np.trunc(x + np.copysign(almost_half, x))


def _as_unsigned(x: Array, bits: int) -> Array:
    unsigned = np.asarray(x).view(f"u{x.dtype.itemsize}")
    return unsigned if bits >= 8 else unsigned & ((1 << bits) - 1)


def _shift_right_logical(op: Op) -> Function:
    bits = dtypes.bits(op.result.dtype)
    if dtypes.kind(op.result.dtype) == "u":
        return np.right_shift
    return lambda x, y: (_as_unsigned(x, bits) >> _as_unsigned(y, bits)).astype(x.dtype)


def _shift_right_arithmetic(op: Op) -> Function:
    if dtypes.kind(op.result.dtype) == "i":
        return np.right_shift
    signed = dtypes.BY_NAME[op.result.dtype.name.removeprefix("u")].dtype
    return lambda x, y: (dtypes.round_to(x, signed) >> dtypes.round_to(y, signed)).astype(x.dtype)


def _population_count(op: Op) -> Function:
    bits = dtypes.bits(op.result.dtype)
    return lambda x: np.bitwise_count(_as_unsigned(x, bits)).astype(x.dtype)


def _count_leading_zeros(op: Op) -> Function:
    bits = dtypes.bits(op.result.dtype)

    def count(x: Array) -> Any:
        smeared = _as_unsigned(x, bits)
        for distance in (1, 2, 4, 8, 16, 32):
            smeared = smeared | (smeared >> distance)
        return (bits - np.bitwise_count(smeared)).astype(x.dtype)

    return count


def total_order(x: Array) -> Array:
    """Integers that sort as IEEE 754's total order does: -NaN, -inf, -0, +0, +inf, +NaN."""
    signed = np.asarray(x).view(f"i{x.dtype.itemsize}")
    return np.where(signed < 0, signed ^ np.iinfo(signed.dtype).max, signed)


_COMPARISONS: dict[str, Function] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def _compare(op: Op) -> Function:
    compare = _COMPARISONS[op["comparison_direction"]]
    if op.get("compare_type") == "TOTALORDER" and dtypes.kind(op.operands[0].dtype) == "f":
        return lambda x, y: compare(total_order(x), total_order(y))
    return compare


def _convert(op: Op) -> Function:
    source, target = op.operands[0].dtype, op.result.dtype
    # ml_dtypes converts with integers. A type with a shorter range rounds f32's subnormals to zero
    # as it is, and its own are normal numbers once they are widened.
    if dtypes.kind(source) == "f" and target == dtypes.BFLOAT16:
        return arithmetic.Flushing(arithmetic.round_to_bfloat16)
    if source == dtypes.BFLOAT16 and target == np.float32:
        return arithmetic.Flushing(np.asarray)
    return lambda x: convert(x, target)


def convert(x: Array, target: dtypes.DType) -> Array:
    if x.dtype.kind == "c" and dtypes.kind(target) not in "bc":
        x = x.real
    if x.dtype.kind == "f" and dtypes.kind(target) in "iu":
        return _saturate(x, target)
    return dtypes.round_to(x, target)


def _saturate(x: Array, target: dtypes.DType) -> Array:
    """Floats to integers: toward zero, stopping at the type's ends."""
    is_signed = dtypes.kind(target) == "i"
    limit = 2 ** (dtypes.bits(target) - is_signed)
    wide = dtypes.compute_dtype(target)
    x = np.where(np.isnan(x), arithmetic.nan_as_number(), x)
    inside = np.maximum(x, -float(limit) * is_signed).astype(wide)
    return np.where(x >= float(limit), np.array(limit - 1, wide), inside)


def _clamp(low: Array, x: Array, high: Array) -> Any:
    return COMBINERS["minimum"](COMBINERS["maximum"](x, low), high)


def _reduce_precision(op: Op) -> Function:
    info = np.finfo(dtypes.compute_dtype(op.result.dtype))
    dropped = info.nmant - op["mantissa_bits"]
    bias = 2 ** (op["exponent_bits"] - 1) - 1

    def reduce(x: Array) -> Array:
        rounded = x
        if dropped > 0:
            word = _as_unsigned(x, info.bits)
            # Just under half a step, and the rest of it when the last bit kept is odd.
            word = word + ((1 << (dropped - 1)) - 1) + ((word >> dropped) & 1)
            rounded = np.asarray(word >> dropped << dropped).view(x.dtype)
        if op["exponent_bits"] < info.nexp:
            size = np.abs(rounded)
            rounded = np.where(size >= 2.0 ** (bias + 1), np.copysign(np.inf, x), rounded)
            rounded = np.where(size < 2.0 ** (1 - bias), np.copysign(0, x), rounded)
        return np.where(np.isnan(x), x, rounded)

    return reduce


def complex_of(real: Array, imaginary: Array) -> Array:
    # Not real + 1j * imaginary, which turns an infinite part into NaNs.
    shape = np.broadcast_shapes(real.shape, imaginary.shape)
    result = np.empty(shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imaginary
    return result


def _atan2(op: Op) -> Function:
    if dtypes.kind(op.result.dtype) == "c":
        return lambda y, x: -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))
    return np.arctan2


_RULES: dict[str, Callable[[Op], Function]] = {
    "abs": _always(np.absolute),
    "acos": _always(np.arccos),
    "acosh": _always(np.arccosh),
    "add": _always(np.add),
    "and": _always(np.bitwise_and),
    "asin": _always(np.arcsin),
    "asinh": _always(np.arcsinh),
    "atan2": _atan2,
    "atanh": _always(np.arctanh),
    "bitcast_convert": lambda op: lambda x: np.asarray(x).view(op.result.dtype),
    "cbrt": _always(np.cbrt),
    "ceil": _always(np.ceil),
    "clamp": _always(_clamp),
    "compare": _compare,
    "complex": _always(complex_of),
    "convert": _convert,
    "cosh": _always(np.cosh),
    "cosine": _always(np.cos),
    "count_leading_zeros": _count_leading_zeros,
    "divide": _by_kind(_divide_integers, np.divide),
    "draw": random.draw,
    "erf": _special("erf"),
    "exp2": _always(np.exp2),
    "exponential": _always(np.exp),
    "exponential_minus_one": _always(np.expm1),
    "floor": _always(np.floor),
    "imag": _always(operator.attrgetter("imag")),
    "is_finite": _always(np.isfinite),
    "log": _always(np.log),
    "log2": _always(np.log2),
    "log_plus_one": _always(np.log1p),
    "logistic": _always(lambda x: 1 / (1 + np.exp(-x))),
    "maximum": _always(COMBINERS["maximum"]),
    "minimum": _always(COMBINERS["minimum"]),
    "multiply": _always(np.multiply),
    "negate": _always(np.negative),
    "not": _always(np.invert),
    "or": _always(np.bitwise_or),
    "popcnt": _population_count,
    "power": _by_kind(_integer_power, np.power),
    "real": _always(operator.attrgetter("real")),
    "reduce_precision": _reduce_precision,
    "remainder": _by_kind(lambda x, y: np.where(y == 0, x, np.fmod(x, y)), np.fmod),
    "round_nearest_afz": _always(_round_half_away),
    "round_nearest_even": _always(np.rint),
    "rsqrt": _always(lambda x: 1 / np.sqrt(x)),
    "select": _always(select),
    "shift_left": _always(np.left_shift),
    "shift_right_arithmetic": _shift_right_arithmetic,
    "shift_right_logical": _shift_right_logical,
    "sign": _always(_sign),
    "sine": _always(np.sin),
    "sinh": _always(np.sinh),
    "sqrt": _always(np.sqrt),
    "subtract": _always(np.subtract),
    "tan": _always(np.tan),
    "tanh": _always(np.tanh),
    "xor": _always(np.bitwise_xor),
}

OPS = dict.fromkeys(_RULES, Traits(prepare, Kind.ELEMENTWISE))
