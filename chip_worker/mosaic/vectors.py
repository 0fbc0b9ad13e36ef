"""What a kernel computes from values alone. Most of these ops are the rest of the program's too."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from chip_worker import ops
from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from chip_worker.ir.traits import Kind
from chip_worker.mosaic import words
from chip_worker.ops import elementwise, mxu
from chip_worker.ops.combiners import COMBINERS
from chip_worker.ops.elementwise import Function


def prepare(op: Op) -> Function:
    """The function takes and returns arrays in their stored types."""
    if op.name in RULES:
        return RULES[op.name](op)
    function = ops.prepare(op)
    if ops.kind(op) is not Kind.ELEMENTWISE:
        return function
    if not any(dtypes.is_narrow(value.dtype) for value in op.operands + op.results):
        return function
    dtype = op.result.dtype
    return lambda *operands: dtypes.narrow(function(*map(dtypes.widen, operands)), dtype)


def _reduce(op: Op) -> Function:
    combine, result = COMBINERS[op["combiner"]], op.result

    def reduce(x: Array) -> Array:
        total = combine.reduce(dtypes.widen(x), op["dimensions"])
        return dtypes.narrow(total, result.dtype).reshape(result.shape)

    return reduce


def _arg_reduce(op: Op) -> Function:
    find, result = np.argmax if op["largest"] else np.argmin, op.result
    return lambda x: find(dtypes.widen(x), op["axis"]).astype(result.dtype).reshape(result.shape)


def _rotate(op: Op) -> Function:
    """With a stride, each row along another axis turns so much further than the one before."""
    axis, shape = op["dimension"], op.result.shape
    places = np.indices(shape, sparse=True)
    sources = places[axis] - op["stride"] * places[op["stride_dimension"]]
    if not op["stride"]:
        return lambda x, amount: np.roll(x, int(amount), axis)
    return lambda x, amount: np.take_along_axis(x, (sources - int(amount)) % shape[axis], axis)


def _take_along(op: Op) -> Function:
    return lambda x, indices: np.take_along_axis(x, indices % x.shape[op["axis"]], op["axis"])


def _multiply_high(op: Op) -> Function:
    dtype = op.result.dtype
    wide = np.dtype(f"{dtype.kind}8")
    return lambda x, y: (x.astype(wide) * y.astype(wide) >> dtypes.bits(dtype)).astype(dtype)


def _pack(op: Op) -> Function:
    return lambda *parts: words.join(np.stack(parts, -1), op.result.dtype)


def _unpack(op: Op) -> Function:
    return lambda x: words.split(x, op.result.dtype)[..., op["index"]]


def _stochastic_round(op: Op) -> Function:
    """The random bits are added to those that the result has no room for, and then all are cut."""
    dtype = op.result.dtype

    def to_float(x: Array, random: Array) -> Array:
        info = ml_dtypes.finfo(dtype)
        dropped = 2 ** (np.finfo(np.float32).nmant - info.nmant)
        exponent = np.maximum(np.frexp(x)[1] - 1, info.minexp)
        step = np.ldexp(1.0, exponent - info.nmant)
        size = np.floor(np.abs(x) / step + (random & (dropped - 1)) / dropped) * step
        return dtypes.narrow(np.copysign(size, x), dtype)

    def to_integer(x: Array, random: Array) -> Array:
        whole: Any = np.floor(x + random.view(np.uint32) / 2**32)
        return dtypes.narrow(elementwise.convert(whole, dtype), dtype)

    return to_float if dtypes.kind(dtype) == "f" else to_integer


RULES: dict[str, Callable[[Op], Function]] = {
    "arg_reduce": _arg_reduce,
    "dot_general": functools.partial(mxu.dot_general, on_mxu=True),
    "multiply_high": _multiply_high,
    "pack": _pack,
    "reduce": _reduce,
    "repack": lambda op: lambda x: words.bitcast(x, op.result.dtype),
    "rotate": _rotate,
    "stochastic_round": _stochastic_round,
    "take_along": _take_along,
    "unpack": _unpack,
}
