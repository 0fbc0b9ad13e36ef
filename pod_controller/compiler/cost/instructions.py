"""The instructions that an elementwise op becomes, for one register, on a 32-bit vector unit.

No vendor publishes these. Each is assumed, as the length of the usual algorithm for its op.
"""

from collections.abc import Iterable
from typing import NamedTuple

from chip_worker.hardware import Chip
from chip_worker.ir import dtypes, layouts
from chip_worker.ir.program import Op


class Count(NamedTuple):
    plain: float  # For the ALUs.
    special: float = 0  # For the unit that does 2^x, log2, tanh, 1/x and 1/sqrt(x) beside them.
    sines: float = 0  # Each reduces its angle exactly, in integers, however large that is.


def _table(rows: dict[Count, str]) -> dict[str, Count]:
    return {name: count for count, names in rows.items() for name in names.split()}


# Every op, on floats of up to 32 bits. The other tables have only what differs.
COUNTS = _table({
    Count(0): "bitcast_convert complex imag real",
    Count(1): """abs add and ceil clamp compare convert count_leading_zeros draw floor is_finite
        maximum minimum multiply negate not or popcnt reduce_precision round_nearest_afz
        round_nearest_even select shift_left shift_right_arithmetic shift_right_logical sign
        subtract xor""",
    Count(0, 1): "rsqrt tanh",
    Count(1, 1): "divide exp2 exponential log log2 sqrt",
    Count(3, 2): "logistic",
    Count(8, 1): "exponential_minus_one log_plus_one remainder",
    Count(8, 2): "cbrt cosh sinh",
    Count(16, 2): "acosh asinh atanh power",
    Count(24, 1): "acos asin atan2 erf",
    Count(0, sines=1): "cosine sine",
    Count(1, 1, sines=1): "tan",
})  # fmt: skip

# A multiplier that is built for 24-bit significands takes an integer in four products of halves.
_PRODUCT = 4
_QUOTIENT_BIT = 5  # There is no divider. Shift, compare, subtract, select, and note the bit.
_SQUARING = 2 * _PRODUCT + 3  # One bit of an exponent. XLA looks at six, as more would overflow.

_INTEGER = _table({
    Count(_PRODUCT): "multiply",
    Count(32 * _QUOTIENT_BIT): "divide remainder",
    Count(6 * _SQUARING): "power",
})  # fmt: skip

# A 64-bit integer is two registers, so other ops are done twice.
_LONG_INTEGER = _table({
    Count(4): """abs add compare negate shift_left shift_right_arithmetic shift_right_logical
        subtract""",
    Count(6): "maximum minimum",
    Count(3 * _PRODUCT + 2): "multiply",
    Count(64 * 3 * _QUOTIENT_BIT): "divide remainder",
    Count(6 * 4 * _SQUARING): "power",
})  # fmt: skip

# An f64 is the sum of two f32 (Dekker 1971). Its functions are polynomials in that arithmetic.
_DOUBLE_SUM, _DOUBLE_PRODUCT = 20, 24
_DOUBLE_FUNCTION = Count(12 * (_DOUBLE_SUM + _DOUBLE_PRODUCT))
_DOUBLE = _table({
    Count(4): "compare maximum minimum",
    Count(_DOUBLE_SUM): "add subtract",
    Count(_DOUBLE_PRODUCT): "multiply",
    Count(2 * (_DOUBLE_SUM + _DOUBLE_PRODUCT), 1): "divide rsqrt sqrt",
})  # fmt: skip

# A complex number is two registers as well. Its functions go through its modulus and its angle.
_COMPLEX_FUNCTION = Count(16, 2, sines=2)
_COMPLEX = _table({
    Count(6): "multiply",
    Count(8, 2): "abs sign",
    Count(20, 2): "divide rsqrt sqrt",
    Count(36, 4): "log log_plus_one",
})  # fmt: skip


def count(op: Op, *, has_widened_operand: bool = False) -> Count:
    """`has_widened_operand` says that the upper half of a 64-bit operand holds nothing."""
    if op.name == "draw":  # A core has a generator of its own, which needs none of the operands.
        return COUNTS[op.name]
    dtype = max((x.dtype for x in (*op.results, *op.operands)), key=dtypes.bits)
    kind, bits, usual = dtypes.kind(dtype), dtypes.bits(dtype), COUNTS[op.name]
    if kind in "biu":
        return _integer(op, bits, has_widened_operand)
    if bits <= 32:
        return usual
    table, function = (_COMPLEX, _COMPLEX_FUNCTION) if kind == "c" else (_DOUBLE, _DOUBLE_FUNCTION)
    is_function = usual.special or usual.sines
    return table.get(op.name, function if is_function else Count(2 * usual.plain))


def _integer(op: Op, bits: int, has_widened_operand: bool) -> Count:
    product = Count(1) if bits <= 16 else (_LONG_INTEGER if bits > 32 else _INTEGER)["multiply"]
    if op.name == "multiply":
        return Count(_PRODUCT) if has_widened_operand else product
    if op.get("divides_by_scalar"):
        # The upper half of a product with the reciprocal, and shifts (Granlund and Montgomery).
        return Count(product.plain * (2 if op.name == "remainder" else 1) + 4)
    if bits <= 32:
        return _INTEGER.get(op.name, COUNTS[op.name])
    if op.name == "convert":  # It names one of the two registers.
        return Count(0)
    return _LONG_INTEGER.get(op.name, Count(2 * COUNTS[op.name].plain))


def is_widening(op: Op) -> bool:
    """Whether it makes a 64-bit value of a shorter one."""
    return op.name == "convert" and op.operands[0].dtype.itemsize < 8 <= op.result.dtype.itemsize


def slots(counts: Iterable[Count], chip: Chip) -> float:
    """The ALU slots that go by while they all issue. The busier of the two units decides."""
    plain = special = 0.0
    for each in counts:
        plain += each.plain + each.sines * chip.sine_slots
        special += each.special
    return max(plain, special * chip.special_function_slots)


def lanes(chip: Chip) -> float:
    """The elements that a core's vector units work on in each cycle."""
    return layouts.LANES * layouts.SUBLANES * chip.vector_alus
