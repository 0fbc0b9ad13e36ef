"""Mosaic's ops on whole vectors: rearrangements, reductions and products."""

import json
import math
from typing import Any

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.program import Shape, Value
from pod_controller.compiler.frontend.pallas.builder import (
    Builder,
    Rule,
    enum_name,
    integer_lists,
    setting,
    vector,
)

_COMBINERS = {
    **dict.fromkeys(("add", "sum"), "add"),
    **dict.fromkeys(("max", "maximumf", "maxsi"), "maximum"),
    **dict.fromkeys(("min", "minimumf", "minsi"), "minimum"),
    "and": "and",
    "mul": "multiply",
    "or": "or",
    "xor": "xor",
}
_IDENTITIES = {"add": 0, "maximum": -math.inf, "minimum": math.inf}
_PRECISIONS = {"bf16x3": "HIGH", "fp32": "HIGHEST"}

_CONVOLUTION_DIMENSIONS = """input_batch_dimension input_feature_dimension input_spatial_dimensions
    kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions
    output_batch_dimension output_feature_dimension output_spatial_dimensions"""


def _reshaped(b: Builder, x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else b.emit("reshape", [x], vector(x.dtype, shape))


def _reshape(b: Builder, view: Any, x: Value) -> Value:
    return _reshaped(b, x, b.like(view.result).shape)


def _broadcast(b: Builder, view: Any, x: Value) -> Value:
    result = b.like(view.result)
    last = tuple(range(len(result.shape) - len(x.shape), len(result.shape)))
    return b.emit("broadcast_in_dim", [x], result, broadcast_dimensions=last)


def _transposed(b: Builder, x: Value, order: Shape) -> Value:
    if order == tuple(range(len(order))):
        return x
    result = vector(x.dtype, tuple(x.shape[axis] for axis in order))
    return b.emit("transpose", [x], result, permutation=order)


def _transpose(b: Builder, view: Any, x: Value) -> Value:
    return _transposed(b, x, setting(view, "permutation"))


def _sliced(b: Builder, x: Value, starts: Shape, sizes: Shape) -> Value:
    """Axes past those that are given stay whole."""
    starts, sizes = starts + (0,) * len(x.shape[len(starts) :]), sizes + x.shape[len(sizes) :]
    return b.emit(
        "slice",
        [x],
        vector(x.dtype, sizes),
        start_indices=starts,
        limit_indices=tuple(start + size for start, size in zip(starts, sizes, strict=True)),
        strides=(1,) * len(sizes),
    )


def _extract(b: Builder, view: Any, x: Value, *dynamic: Value) -> Value:
    if dynamic:
        raise b.unsupported("`vector.extract` at a position that is not constant")
    place = setting(view, "static_position")
    return _reshape(b, view, _sliced(b, x, place, (1,) * len(place)))


def _extract_slice(b: Builder, view: Any, x: Value) -> Value:
    return _sliced(b, x, setting(view, "offsets"), setting(view, "sizes"))


def _concatenate(b: Builder, view: Any, *pieces: Value) -> Value:
    pieces *= setting(view, "times", 1)
    return b.emit("concatenate", pieces, b.like(view.result), dimension=setting(view, "dimension"))


def _from_elements(b: Builder, view: Any, *elements: Value) -> Value:
    pieces, flat = [_reshaped(b, x, (1,)) for x in elements], (len(elements),)
    joined = b.emit("concatenate", pieces, vector(pieces[0].dtype, flat), dimension=0)
    return _reshape(b, view, joined)


def _iota(b: Builder, view: Any) -> Value:
    if len(axes := setting(view, "dimensions")) != 1:
        raise b.unsupported("`tpu.iota` along several axes")
    return b.emit("iota", (), b.like(view.result), iota_dimension=axes[0])


def _bitcast(b: Builder, view: Any, x: Value) -> Value:
    result = b.like(view.result)
    is_as_wide = dtypes.bits(x.dtype) == dtypes.bits(result.dtype)
    return b.emit("reinterpret" if is_as_wide else "repack", [x], result)


def _rotate(b: Builder, view: Any, x: Value, amount: Value) -> Value:
    names = "dimension", "stride", "stride_dimension"
    return b.emit("rotate", [x, amount], x.like(), **{n: setting(view, n, 0) for n in names})


def _gather(b: Builder, view: Any, x: Value, indices: Value) -> Value:
    if len(axes := setting(view, "dimensions")) != 1:
        raise b.unsupported("`tpu.dynamic_gather` along several axes")
    return b.emit("take_along", [x, indices], b.like(view.result), axis=axes[0])


def _accumulated(b: Builder, combiner: str, x: Value, initial: Value) -> Value:
    if initial in b.splats and b.splats[initial] == _IDENTITIES.get(combiner):
        return x
    return b.emit(combiner, [initial, x], x.like())


def _reduce(b: Builder, view: Any, x: Value, *initial: Value) -> Value:
    if (kind := enum_name(view.attributes["kind"])) not in _COMBINERS:
        raise b.unsupported(f"a reduction of the kind `{kind}`")
    axes = setting(view, "reduction_dims") or setting(view, "dimensions", ())
    total = b.emit("reduce", [x], b.like(view.result), dimensions=axes, combiner=_COMBINERS[kind])
    return _accumulated(b, _COMBINERS[kind], total, *initial) if initial else total


def _reduce_index(b: Builder, view: Any, x: Value) -> Value:
    largest = int(enum_name(view.attributes["kind"]) == "arg_max")
    return b.emit(
        "arg_reduce", [x], b.like(view.result), axis=setting(view, "axis"), largest=largest
    )


def _precision(view: Any) -> tuple[str, str]:
    return (_PRECISIONS.get(enum_name(view.attributes.get("precision")), "DEFAULT"),) * 2


def _matmul(b: Builder, view: Any, lhs: Value, rhs: Value, initial: Value) -> Value:
    lists = integer_lists(view.attributes["dimension_numbers"])
    lhs_contracted, rhs_contracted, lhs_free, rhs_free, order, lhs_batch, rhs_batch = lists
    # The result's axes, as (operand, axis): in the order of a `dot_general`, and as asked for.
    made = [(0, axis) for axis in lhs_batch + lhs_free] + [(1, axis) for axis in rhs_free]
    asked = zip(order[::2], order[1::2], strict=True)
    product = b.emit(
        "dot_general",
        [lhs, rhs],
        vector(initial.dtype, tuple((lhs, rhs)[side].shape[axis] for side, axis in made)),
        lhs_batching_dimensions=lhs_batch,
        lhs_contracting_dimensions=lhs_contracted,
        rhs_batching_dimensions=rhs_batch,
        rhs_contracting_dimensions=rhs_contracted,
        precision_config=_precision(view),
    )
    return _accumulated(b, "add", _transposed(b, product, tuple(map(made.index, asked))), initial)


def _convolution(b: Builder, view: Any, lhs: Value, rhs: Value, initial: Value) -> Value:
    numbers = json.loads(f"[{str(view.attributes['dimension_numbers']).partition('<')[2][:-1]}]")
    axes = (tuple(each) if isinstance(each, list) else each for each in numbers)
    windows = "window_strides", "lhs_dilation", "rhs_dilation", "window_reversal"
    product = b.emit(
        "convolution",
        [lhs, rhs],
        initial.like(),
        **dict(zip(_CONVOLUTION_DIMENSIONS.split(), axes, strict=True)),
        **{name: setting(view, name) for name in windows},
        **{name: setting(view, name, 1) for name in ("feature_group_count", "batch_group_count")},
        padding=np.array(setting(view, "padding"), np.int64),
        precision_config=_precision(view),
    )
    return _accumulated(b, "add", product, initial)


def _push_weights(b: Builder, view: Any, weights: Value) -> Any:
    if setting(view, "transpose"):
        weights = _transposed(b, weights, (1, 0))
    register = setting(view, "staging_register", 0)
    return b.add("mxu_stage", [weights], mxu=setting(view, "mxu_index"), register=register)


def _place_on_mxu(view: Any) -> dict[str, Any]:
    return {"mxu": setting(view, "mxu_index"), "accumulator": setting(view, "acc", -1)}


def _stream_rows(b: Builder, view: Any, rows: Value) -> Any:
    register = setting(view, "load_staged_rhs", -1)
    return b.add("mxu_multiply", [rows], register=register, **_place_on_mxu(view))


def _pop_results(b: Builder, view: Any) -> Value:
    return b.emit("mxu_pop", (), b.like(view.result), **_place_on_mxu(view))


RULES: dict[str, Rule] = {
    "tpu.bitcast": _bitcast,
    "tpu.concatenate": _concatenate,
    "tpu.conv": _convolution,
    "tpu.dynamic_gather": _gather,
    "tpu.dynamic_rotate": _rotate,
    "tpu.iota": _iota,
    "tpu.matmul": _matmul,
    "tpu.matmul_acc_lhs": _stream_rows,
    "tpu.matmul_lhs_fifo": _stream_rows,
    "tpu.matmul_pop": _pop_results,
    "tpu.matmul_pop_fifo": _pop_results,
    "tpu.matmul_push_rhs": _push_weights,
    "tpu.reduce": _reduce,
    "tpu.reduce_index": _reduce_index,
    "tpu.repeat": _concatenate,
    "tpu.reshape": _reshape,
    "tpu.transpose": _transpose,
    "vector.broadcast": _broadcast,
    "vector.extract": _extract,
    "vector.extract_strided_slice": _extract_slice,
    "vector.from_elements": _from_elements,
    "vector.multi_reduction": _reduce,
    "vector.shape_cast": _reshape,
    "vector.transpose": _transpose,
}
