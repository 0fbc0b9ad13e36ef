"""Mosaic's elementwise ops. Its integers have no sign: each op says which it means."""

from typing import Any

import numpy as np
from jax.extend.mlir import ir

from chip_worker.ir import dtypes
from chip_worker.ir.program import Value
from chip_worker.mosaic import words
from pod_controller.compiler.frontend.pallas.builder import Builder, Rule, setting, vector

_BOOL = np.dtype(bool)

_RENAMED = {
    "abs": "math.absf math.absi",
    "add": "arith.addf arith.addi",
    "and": "arith.andi",
    "atan2": "math.atan2",
    "ceil": "math.ceil",
    "convert": """arith.extf arith.fptosi arith.sitofp arith.truncf tpu.extf tpu.fptosi tpu.sitofp
        tpu.truncf""",
    "cosine": "math.cos",
    "count_leading_zeros": "math.ctlz",
    "divide": "arith.divf arith.divsi",
    "erf": "math.erf",
    "exp2": "math.exp2",
    "exponential": "math.exp",
    "exponential_minus_one": "math.expm1",
    "floor": "math.floor",
    "log": "math.log",
    "log2": "math.log2",
    "log_plus_one": "math.log1p",
    "logistic": "tpu.logistic",
    "maximum": "arith.maximumf arith.maxsi",
    "minimum": "arith.minimumf arith.minsi",
    "multiply": "arith.mulf arith.muli",
    "negate": "arith.negf",
    "or": "arith.ori",
    "popcnt": "math.ctpop",
    "power": "math.powf",
    "reinterpret": "arith.bitcast",
    "remainder": "arith.remf arith.remsi",
    "round_nearest_afz": "math.round",
    "round_nearest_even": "math.roundeven",
    "rsqrt": "math.rsqrt",
    "shift_left": "arith.shli",
    "shift_right_arithmetic": "arith.shrsi",
    "shift_right_logical": "arith.shrui",
    "sine": "math.sin",
    "sqrt": "math.sqrt",
    "stochastic_round": "tpu.stochastic_convert",
    "subtract": "arith.subf arith.subi",
    "tan": "math.tan",
    "tanh": "math.tanh",
    "xor": "arith.xori",
}

# By the numbers of their predicates.
_SIGNED_COMPARISONS = {0: "EQ", 1: "NE", 2: "LT", 3: "LE", 4: "GT", 5: "GE"}
_UNSIGNED_COMPARISONS = {6: "LT", 7: "LE", 8: "GT", 9: "GE"}
_FLOAT_COMPARISONS = {1: "EQ", 2: "GT", 3: "GE", 4: "LT", 5: "LE", 6: "NE", 13: "NE"}
_NEGATED_COMPARISONS = {9: "LE", 10: "LT", 11: "GE", 12: "GT"}  # These hold for a NaN.


def _renamed(name: str) -> Rule:
    return lambda b, view, *operands: b.emit(name, operands, b.like(view.results[0]))


def unsigned(b: Builder, x: Value) -> Value:
    if x.dtype == _BOOL:
        return x
    return b.emit("reinterpret", [x], vector(words.unsigned(dtypes.bits(x.dtype)), x.shape))


def converted(b: Builder, x: Value, dtype: dtypes.DType) -> Value:
    return x if x.dtype == dtype else b.emit("convert", [x], vector(dtype, x.shape))


def _on_unsigned(name: str) -> Rule:
    def rule(b: Builder, view: Any, *operands: Value) -> Value:
        given = [unsigned(b, x) for x in operands]
        return b.emit("reinterpret", [b.emit(name, given, given[0].like())], operands[0].like())

    return rule


def _convert(b: Builder, view: Any, x: Value) -> Value:
    return converted(b, x, b.like(view.result).dtype)


def _from_unsigned(b: Builder, view: Any, x: Value) -> Value:
    return _convert(b, view, unsigned(b, x))


def _to_unsigned(b: Builder, view: Any, x: Value) -> Value:
    result = b.like(view.result)
    whole = converted(b, x, words.unsigned(dtypes.bits(result.dtype)))
    return b.emit("reinterpret", [whole], result)


def _extend_sign(b: Builder, view: Any, x: Value) -> Value:
    wide = _convert(b, view, x)
    return b.emit("negate", [wide], wide.like()) if x.dtype == _BOOL else wide


def _truncate(b: Builder, view: Any, x: Value) -> Value:
    if b.like(view.result).dtype == _BOOL:
        x = b.emit("and", [x, b.constant(1, x.dtype, x.shape)], x.like())
    return _convert(b, view, x)


def _compared(b: Builder, direction: str, x: Value, y: Value) -> Value:
    return b.emit("compare", [x, y], vector(_BOOL, x.shape), comparison_direction=direction)


def _negated(b: Builder, x: Value) -> Value:
    return b.emit("not", [x], x.like())


def _compare_integers(b: Builder, view: Any, x: Value, y: Value) -> Value:
    predicate = setting(view, "predicate")
    if predicate in _SIGNED_COMPARISONS:
        return _compared(b, _SIGNED_COMPARISONS[predicate], x, y)
    return _compared(b, _UNSIGNED_COMPARISONS[predicate], unsigned(b, x), unsigned(b, y))


def _compare_floats(b: Builder, view: Any, x: Value, y: Value) -> Value:
    predicate = setting(view, "predicate")
    if predicate in _NEGATED_COMPARISONS:
        return _negated(b, _compared(b, _NEGATED_COMPARISONS[predicate], x, y))
    if predicate not in _FLOAT_COMPARISONS:
        raise b.unsupported(f"`arith.cmpf` with the predicate {predicate}")
    return _compared(b, _FLOAT_COMPARISONS[predicate], x, y)


def _constant(b: Builder, view: Any) -> Value:
    result, attribute = b.like(view.result), view.attributes["value"]
    if isinstance(attribute, ir.DenseElementsAttr):
        if not attribute.is_splat:
            return b.emit("constant", (), result, value=np.array(attribute).astype(result.dtype))
        attribute = attribute.get_splat_value()
    return b.constant(attribute.value, result.dtype, result.shape)


def _select(b: Builder, view: Any, *operands: Value) -> Value:
    result = b.like(view.result)
    return b.emit("ref_select" if result in b.refs else "select", operands, result)


def _multiply_signed(b: Builder, view: Any, x: Value, y: Value) -> list[Value]:
    return [b.emit(name, [x, y], x.like()) for name in ("multiply", "multiply_high")]


def _multiply_unsigned(b: Builder, view: Any, x: Value, y: Value) -> list[Any]:
    return [b.emit("multiply", [x, y], x.like()), _on_unsigned("multiply_high")(b, view, x, y)]


def _reciprocal(b: Builder, view: Any, x: Value) -> Value:
    return b.emit("divide", [b.constant(1, x.dtype, x.shape), x], x.like())


def _reduce_precision(b: Builder, view: Any, x: Value) -> Value:
    bits = {name: setting(view, name) for name in ("exponent_bits", "mantissa_bits")}
    return b.emit("reduce_precision", [x], x.like(), **bits)


def _is_not_finite(b: Builder, view: Any, x: Value) -> Value:
    return _negated(b, b.emit("is_finite", [x], vector(_BOOL, x.shape)))


def _pack(b: Builder, view: Any, *sources: Value) -> Value:
    narrow = b.dtype(view.attributes["target_type"].value)
    return b.emit("pack", [converted(b, x, narrow) for x in sources], b.like(view.result))


def _unpack(b: Builder, view: Any, x: Value) -> Value:
    narrow = vector(b.dtype(view.attributes["source_type"].value), x.shape)
    return _convert(b, view, b.emit("unpack", [x], narrow, index=setting(view, "index")))


RULES: dict[str, Rule] = {
    **{theirs: _renamed(ours) for ours, names in _RENAMED.items() for theirs in names.split()},
    "arith.cmpf": _compare_floats,
    "arith.cmpi": _compare_integers,
    "arith.constant": _constant,
    "arith.divui": _on_unsigned("divide"),
    "arith.extsi": _extend_sign,
    "arith.extui": _from_unsigned,
    "arith.fptoui": _to_unsigned,
    "arith.index_cast": _convert,
    "arith.index_castui": _from_unsigned,
    "arith.maxui": _on_unsigned("maximum"),
    "arith.minui": _on_unsigned("minimum"),
    "arith.mulsi_extended": _multiply_signed,
    "arith.mului_extended": _multiply_unsigned,
    "arith.remui": _on_unsigned("remainder"),
    "arith.select": _select,
    "arith.trunci": _truncate,
    "arith.uitofp": _from_unsigned,
    "tpu.fptoui": _to_unsigned,
    "tpu.pack_elementwise": _pack,
    "tpu.reciprocal": _reciprocal,
    "tpu.reduce_precision": _reduce_precision,
    "tpu.uitofp": _from_unsigned,
    "tpu.unpack_elementwise": _unpack,
    "tpu.weird": _is_not_finite,
}
