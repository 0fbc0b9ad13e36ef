"""Drops ops that do nothing, and joins chains of views, as XLA's algebraic simplifier does.

XLA's own cannot be had here: it runs only in a pipeline that also rewrites reductions and gathers
for the CPU. These rules are those of its rules that decide what fuses. None changes a value.
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.cost.target import Target

Producers = Mapping[Value, Op]

# A rule gives the value that an op merely passes on, ops to take its place, or None.
Rule = Callable[[Op, Producers], Value | list[Op] | None]


def simplify(block: Block, target: Target) -> Block:
    producer: dict[Value, Op] = {}
    renamed: dict[Value, Value] = {}
    ops = []
    pending = list(reversed(block.ops))
    while pending:
        op = pending.pop()
        if any(value in renamed for value in op.operands):
            op = dataclasses.replace(op, operands=tuple(renamed.get(x, x) for x in op.operands))
        if "layout" in op.attributes:  # The user's constraint stays, and no rule sees through it.
            ops.append(op)
            continue
        simpler = _RULES[op.name](op, producer) if op.name in _RULES else None
        if isinstance(simpler, list):
            pending += reversed(simpler)
        elif simpler and (simpler.layout, simpler.space) == (op.result.layout, op.result.space):
            renamed[op.result] = simpler
        else:
            ops.append(op)
            producer |= dict.fromkeys(op.results, op)
    results = tuple(renamed.get(value, value) for value in block.results)
    return Block(block.parameters, tuple(ops), results, block.borrowed)


def slice_early(block: Block, target: Target) -> Block:
    """Elementwise work is done only for the part that a slice keeps, as in a kernel on a TPU."""
    producer, uses = graph.producers(block.ops), graph.use_counts(block)
    ops: list[Op] = []
    pending = list(reversed(block.ops))
    while pending:
        op = pending.pop()
        before = producer.get(op.operands[0]) if op.name in ("dynamic_slice", "slice") else None
        if not before or kind(before) is not Kind.ELEMENTWISE or uses[before.result] > 1:
            ops.append(op)
            continue
        pieces = {value: Value(value.dtype, op.result.shape) for value in before.operands}
        operands = tuple(pieces[value] for value in before.operands)
        pending.append(dataclasses.replace(before, operands=operands, results=op.results))
        for value, piece in pieces.items():
            pending.append(
                dataclasses.replace(op, operands=(value, *op.operands[1:]), results=(piece,))
            )
    return block.with_ops(ops)


def _as(name: str, op: Op, operand: Value, **attributes: object) -> list[Op]:
    return [Op(name, (operand,), op.results, attributes, (), op.source)]


def _reshape(op: Op, producer: Producers) -> Value | list[Op] | None:
    (operand,) = op.operands
    if operand.shape == op.result.shape:
        return operand
    before = producer.get(operand)
    if before and before.name == "reshape":
        return _as("reshape", op, before.operands[0])
    if before and graph.repeats(before) and not before.operands[0].shape:
        return _as(before.name, op, before.operands[0], broadcast_dimensions=())
    return None


def _transpose(op: Op, producer: Producers) -> list[Op] | None:
    (operand,) = op.operands
    moved = [axis for axis in op["permutation"] if operand.shape[axis] != 1]
    if moved == sorted(moved):
        return _as("reshape", op, operand)
    before = producer.get(operand)
    if before and before.name == "transpose":
        both = tuple(before["permutation"][axis] for axis in op["permutation"])
        return _as("transpose", op, before.operands[0], permutation=both)
    return None


def _broadcast(op: Op, producer: Producers) -> list[Op] | None:
    (operand,), dimensions = op.operands, op["broadcast_dimensions"]
    if not graph.repeats(op):
        order = tuple(np.argsort(dimensions).tolist())
        if order == tuple(range(len(order))):
            return _as("reshape", op, operand)
        turned = Value(operand.dtype, tuple(operand.shape[axis] for axis in order))
        transpose = Op("transpose", (operand,), (turned,), {"permutation": order}, (), op.source)
        return [transpose, *_as("reshape", op, turned)]
    before = producer.get(operand)
    if before and before.name == "broadcast_in_dim":
        both = tuple(dimensions[axis] for axis in before["broadcast_dimensions"])
        return _as(op.name, op, before.operands[0], broadcast_dimensions=both)
    return None


def _reduce(op: Op, producer: Producers) -> list[Op] | None:
    """Over axes of length 1, it only combines each element with the initial value."""
    if "combiner" not in op.attributes or op.operands[0].size != op.result.size:
        return None
    if not op.result.size:
        return None
    (operand, initial), flat, spread = op.operands, op.result.like(), op.result.like()
    return [
        Op("reshape", (operand,), (flat,), {}, (), op.source),
        Op("broadcast_in_dim", (initial,), (spread,), {"broadcast_dimensions": ()}, (), op.source),
        Op(op["combiner"], (spread, flat), op.results, {}, (), op.source),
    ]


def _whole_window(op: Op, producer: Producers) -> Value | None:
    return op.operands[0] if op.operands[0].shape == op.result.shape else None


def _pad(op: Op, producer: Producers) -> Value | None:
    amounts = op["edge_padding_low"] + op["edge_padding_high"] + op["interior_padding"]
    return None if any(amounts) else op.operands[0]


def _concatenate(op: Op, producer: Producers) -> Value | None:
    return next((value for value in op.operands if value.shape == op.result.shape), None)


def _alone(op: Op, producer: Producers) -> Value | None:
    """A collective over a mesh axis of size 1."""
    if op["groups"].shape[1] > 1 or len(op.operands) > 1:
        return None
    return op.operands[0] if op.operands[0].dtype == op.result.dtype else None


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("all_gather", "all_reduce", "all_to_all", "reduce_scatter"), _alone),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dynamic_slice": _whole_window,
    "pad": _pad,
    "reduce": _reduce,
    "reshape": _reshape,
    "slice": _whole_window,
    "transpose": _transpose,
}
