"""Gives each op the one spelling that passes and chips understand."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.program import Op, Value
from chip_worker.ops import collectives
from chip_worker.ops.combiners import COMBINERS


class Grid(NamedTuple):
    """A program's devices. They are all partitions, as under JAX, or else all replicas."""

    size: int
    is_replicated: bool = False


def canonicalize(op: Op, grid: Grid) -> list[Op]:
    if op.name in _REDUCERS:
        op = _name_combiner(op)
    if op.name in collectives.OPS:
        op = _collective(op, grid)
    return _RULES[op.name](op) if op.name in _RULES else [op]


def _name_combiner(op: Op) -> Op:
    """Replaces a reducer that NumPy has a function for with that function's name."""
    *others, reducer = op.regions
    if len(reducer.ops) != 1 or len(reducer.parameters) != 2:
        return op
    (inner,) = reducer.ops
    is_plain = set(inner.operands) == set(reducer.parameters) and inner.results == reducer.results
    if not is_plain or inner.name not in COMBINERS:
        return op
    return dataclasses.replace(op, regions=tuple(others)).with_attributes(combiner=inner.name)


def _collective(op: Op, grid: Grid) -> Op:
    attributes = dict(op.attributes)
    has_channel = attributes.pop("channel_handle", None) is not None
    has_global_ids = attributes.pop("use_global_device_ids", None) is not None
    if "replica_groups" in attributes:
        # Which ids the groups hold depends on these two (StableHLO, "Parallel execution").
        groups = attributes.pop("replica_groups")
        everyone = np.arange(grid.size)[None]
        if grid.is_replicated:
            groups = groups if groups.size else everyone
        elif not has_channel:
            groups = everyone.T
        elif groups.size == 0 or not (has_global_ids or op.name == "all_to_all"):
            groups = everyone
        attributes["groups"] = groups
    for name in ("all_gather_dim", "scatter_dimension"):
        if name in attributes:
            attributes["axes"] = (attributes.pop(name),) * len(op.operands)
    return dataclasses.replace(op, attributes=attributes)


def _one_operand_each(op: Op) -> list[Op]:
    """Collectives start out separate. A later pass combines those that can travel together."""
    single = op.with_attributes(axes=op["axes"][:1]) if "axes" in op.attributes else op
    return [
        dataclasses.replace(single, operands=(operand,), results=(result,))
        for operand, result in zip(op.operands, op.results, strict=True)
    ]


def _broadcast(scalar: Value, result: Value, source: str) -> Op:
    return Op("broadcast_in_dim", (scalar,), (result,), {"broadcast_dimensions": ()}, (), source)


def _spread_scalars(op: Op) -> list[Op]:
    """`select` and `clamp` may mix scalars with arrays, which kernels do not."""
    shape = op.result.shape
    spread = {x: Value(x.dtype, shape) for x in op.operands if x.shape != shape}
    operands = tuple(spread.get(x, x) for x in op.operands)
    broadcasts = [_broadcast(scalar, array, op.source) for scalar, array in spread.items()]
    return [*broadcasts, dataclasses.replace(op, operands=operands)]


def _constant(op: Op) -> list[Op]:
    """A constant that repeats one number takes no memory."""
    if op["value"].shape == op.result.shape:
        return [op]
    scalar = Value(op.result.dtype, ())
    return [dataclasses.replace(op, results=(scalar,)), _broadcast(scalar, op.result, op.source)]


def _if(op: Op) -> list[Op]:
    index = Value(np.dtype(np.int32), ())
    case = Op("case", (index, *op.operands[1:]), op.results, {}, op.regions[::-1], op.source)
    return [Op("convert", op.operands[:1], (index,), source=op.source), case]


def _bitcast_convert(op: Op) -> list[Op]:
    source, target = op.operands[0].dtype, op.result.dtype
    is_elementwise = source.itemsize == target.itemsize and not (
        dtypes.is_narrow(source) or dtypes.is_narrow(target)
    )
    return [op if is_elementwise else dataclasses.replace(op, name="reinterpret")]


def _dot(op: Op) -> list[Op]:
    general = op.with_attributes(
        lhs_batching_dimensions=(),
        rhs_batching_dimensions=(),
        lhs_contracting_dimensions=(len(op.operands[0].shape) - 1,),
        rhs_contracting_dimensions=(0,),
    )
    return _dot_general(dataclasses.replace(general, name="dot_general"))


def _dot_general(op: Op) -> list[Op]:
    precision = op.get("algorithm_precision")
    return [op.with_attributes(precision_config=(precision, precision)) if precision else op]


def _ragged_all_to_all(op: Op) -> list[Op]:
    """The array that it updates comes first, as for any other update."""
    rows, output, *tables = op.operands
    return [dataclasses.replace(op, operands=(output, rows, *tables))]


_REDUCERS = (
    "all_reduce",
    "reduce",
    "reduce_scatter",
    "reduce_window",
    "scatter",
    "select_and_scatter",
)

_RULES: dict[str, Callable[[Op], list[Op]]] = {
    "all_gather": _one_operand_each,
    "all_reduce": _one_operand_each,
    "bitcast_convert": _bitcast_convert,
    "clamp": _spread_scalars,
    "constant": _constant,
    "dot": _dot,
    "dot_general": _dot_general,
    "if": _if,
    "ragged_all_to_all": _ragged_all_to_all,
    "rng": lambda op: [op.with_attributes(has_side_effect=1)],  # No two draws are the same.
    "select": _spread_scalars,
}
