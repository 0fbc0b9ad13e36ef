"""Swaps the operands of a matmul whose result is only scattered along its columns.

JAX computes a weight's gradient transposed. Each member's piece of it would be a few elements of
every row, and NumPy copies such short runs several times more slowly than whole rows.
"""

import collections
import dataclasses

from chip_worker.ir.program import Block, Op, Shape, Value
from chip_worker.ops.mxu import dot_axes


def flip_scattered_dots(block: Block) -> Block:
    readings = collections.Counter(value for op in block.ops for value in op.operands)
    readings.update(block.results)
    scattered = {
        value: axis
        for op in block.ops
        if op.name == "reduce_scatter"
        for value, axis in zip(op.operands, op["axes"], strict=True)
        if readings[value] == 1
    }
    flipped: dict[Value, Value] = {}
    ops: list[Op] = []
    for op in block.ops:
        if op.name == "dot_general" and _is_first_column_axis(op, scattered.get(op.result)):
            flipped[op.result] = _rolled(op.result, scattered[op.result])
            ops.append(_swapped(op, flipped[op.result]))
        elif op.name == "reduce_scatter":
            ops += _scatter_rows(op, flipped)
        else:
            ops.append(op)
    return block.with_ops(ops)


def _is_first_column_axis(dot: Op, axis: int | None) -> bool:
    batch, rows, _ = dot_axes(dot, "lhs")
    return not batch and 0 < len(rows) == axis


def _roll(axes: Shape, first: int) -> Shape:
    return axes[first:] + axes[:first]


def _rolled(value: Value, first: int) -> Value:
    return Value(value.dtype, _roll(value.shape, first))


def _swapped(dot: Op, result: Value) -> Op:
    return dataclasses.replace(dot, operands=dot.operands[::-1], results=(result,)).with_attributes(
        lhs_contracting_dimensions=dot["rhs_contracting_dimensions"],
        rhs_contracting_dimensions=dot["lhs_contracting_dimensions"],
        precision_config=dot.get("precision_config", ())[::-1],
    )


def _scatter_rows(op: Op, flipped: dict[Value, Value]) -> list[Op]:
    """The collective, and the views that turn its results back."""
    operands, results, axes = list(op.operands), list(op.results), list(op["axes"])
    views = []
    for at, (operand, result, axis) in enumerate(zip(operands, results, axes, strict=True)):
        if operand in flipped:
            operands[at], results[at], axes[at] = flipped[operand], _rolled(result, axis), 0
            back = {"permutation": _roll(tuple(range(len(result.shape))), -axis)}
            views.append(Op("transpose", (results[at],), (result,), back, source=op.source))
    scatter = dataclasses.replace(op, operands=tuple(operands), results=tuple(results))
    return [scatter.with_attributes(axes=tuple(axes)), *views]
