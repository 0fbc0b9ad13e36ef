"""Overlaps a large collective with the matmuls beside it, by cutting both into windows.

Each window is multiplied while the next is gathered, or while the last is summed, as in XLA's
windowed einsum (Wang et al., ASPLOS 2023). A window spans every member's part, so that it uses all
the links that the whole would. It is cut from an axis that no matmul sums over.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from chip_worker.ir import dtypes, layouts
from chip_worker.ir.program import Block, Op, Shape, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import collectives, is_control_flow, kind
from chip_worker.ops.mxu import dot_axes
from pod_controller.compiler import rewriting
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.cost import mxu, work
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.passes import pipelining

_MOST_MEMBERS = 32  # XLA's max_windowed_einsum_iteration.
_COUNTS = (8, 4, 2)
_INDEX = np.dtype(np.int32)


def window_collectives(main: Block, target: Target) -> Block:
    return _windowed(main, set(), target)


def _windowed(block: Block, known_ahead: set[Value], target: Target) -> Block:
    """What a loop knows an iteration ahead is gathered during another iteration instead."""
    readers = collections.defaultdict(list)
    for op in block.ops:
        for value in op.operands:
            readers[value].append(op)
    replacements: dict[Op, list[Op]] = {}
    producer = graph.producers(block.ops)
    for op in block.ops:
        if is_control_flow(op):
            early = pipelining.known_ahead(op) if kind(op) is Kind.LOOP else set()
            regions = tuple(_windowed(region, early, target) for region in op.regions)
            replacements[op] = [dataclasses.replace(op, regions=regions)]
        elif op.name == "all_gather" and _is_worth_cutting(op, target):
            dots = readers[op.result]
            is_private = op.result not in block.results and op.result not in known_ahead
            if is_private and replacements.keys().isdisjoint(dots):
                replacements |= _cut(op, dots, target)
        elif op.name == "reduce_scatter" and _is_worth_cutting(op, target):
            (partial,), dot = op.operands, producer.get(op.operands[0])
            is_private = readers[partial] == [op] and partial not in block.results
            if dot and dot.name == "dot_general" and is_private and dot not in replacements:
                replacements |= _cut_sum(dot, op, target)
    return block.with_ops(new for op in block.ops for new in replacements.get(op, [op]))


def _is_worth_cutting(op: Op, target: Target) -> bool:
    is_large = collectives.payload_bytes(op) >= target.options.least_windowed_bytes
    return is_large and op["groups"].shape[1] <= _MOST_MEMBERS


def _counts(value: Value, axes: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Into how many windows of whole tiles it can be cut, the most first, and along which axis."""
    for count, axis in itertools.product(_COUNTS, axes):
        multiple = layouts.LANES if axis >= len(value.shape) - 2 else 1
        if value.shape[axis] % (count * multiple) == 0:
            yield count, axis


def _cut(gather: Op, dots: list[Op], target: Target) -> dict[Op, list[Op]]:
    (shard,), whole = gather.operands, gather.result
    if not all(op.name == "dot_general" and op.operands.count(whole) == 1 for op in dots):
        return {}
    free = [x for x in range(len(whole.shape)) if all(x in _free_axes(op, whole) for op in dots)]
    for count, axis in _counts(shard, free):
        if _pays(gather, dots, count, target):
            windows = [_window(gather, axis, at, count) for at in range(count)]
            pieces = [ops[-1].result for ops in windows]
            replacements = {dot: _products(dot, gather, axis, pieces) for dot in dots}
            return replacements | {gather: [op for ops in windows for op in ops]}
    return {}


def _cut_sum(dot: Op, total: Op, target: Target) -> dict[Op, list[Op]]:
    """Along one of the product's rows or columns, other than that which is scattered."""
    batch, rows, _ = dot_axes(dot, "lhs")
    origins = [(0, x) for x in rows] + [(1, x) for x in dot_axes(dot, "rhs")[1]]
    axes = [at for at in range(len(batch), len(dot.result.shape)) if at != total["axes"][0]]
    for count, axis in _counts(total.result, axes):
        if not _pays(total, [dot], count, target):
            continue
        (side, along), ops, sums = origins[axis - len(batch)], [], []
        length = total.result.shape[axis] // count
        for at in range(count):
            cut = _slice(dot.operands[side], along, at, count, dot.source)
            operands = (cut.result, dot.operands[1]) if side == 0 else (dot.operands[0], cut.result)
            product = _resized(dot.result, axis, length)
            sums.append(_resized(total.result, axis, length))
            summing = dataclasses.replace(total, operands=(product,), results=(sums[-1],))
            ops += [cut, dataclasses.replace(dot, operands=operands, results=(product,))]
            ops.append(summing.with_attributes(is_window=1))
        joining = Op("concatenate", tuple(sums), total.results, {"dimension": axis}, (), dot.source)
        return {dot: [], total: [*ops, joining]}
    return {}


def _free_axes(dot: Op, operand: Value) -> Shape:
    return dot_axes(dot, "lhs" if dot.operands[0] is operand else "rhs")[1]


def _pays(collective: Op, dots: list[Op], count: int, target: Target) -> bool:
    """Whether it hides more than it adds: the windows' starts, and joining the results."""
    chip = target.chip
    multiplying = sum(mxu.product_of(op).flops / mxu.speed(op, chip) for op in dots)
    shorter = min(multiplying / mxu.peak_flops(chip), target.network.transfer(collective).seconds)
    last = [collective] if graph.combines(collective) else dots
    joined = sum(op.result.padded_bytes for op in last)
    added = work.hbm_seconds(0, joined, chip) + count * chip.collective_microseconds * 1e-6
    return shorter * (1 - 1 / count) > added


def _resized(value: Value, axis: int, *sides: int) -> Value:
    return Value(value.dtype, (*value.shape[:axis], *sides, *value.shape[axis + 1 :]))


def _slice(value: Value, axis: int, at: int, count: int, source: str) -> Op:
    length, rank = value.shape[axis] // count, len(value.shape)
    bounds = {
        "start_indices": tuple(at * length if each == axis else 0 for each in range(rank)),
        "limit_indices": _resized(value, axis, (at + 1) * length).shape,
        "strides": (1,) * rank,
    }
    return Op("slice", (value,), (_resized(value, axis, length),), bounds, (), source)


def _window(gather: Op, axis: int, at: int, count: int) -> list[Op]:
    cut = _slice(gather.operands[0], axis, at, count, gather.source)
    gathered = _resized(gather.result, axis, gather.result.shape[axis] // count)
    window = dataclasses.replace(gather, operands=cut.results, results=(gathered,))
    return [cut, window.with_attributes(is_window=1)]


def _products(dot: Op, gather: Op, axis: int, pieces: list[Value]) -> list[Op]:
    """Ops that give the dot's result. Each window's product is written into its place there."""
    whole, result = gather.result, dot.result
    batch, rows, _ = dot_axes(dot, "lhs")
    before = len(batch) if dot.operands[0] is whole else len(batch) + len(rows)
    along = before + _free_axes(dot, whole).index(axis)
    # Along the gathered axis, a window has a part of each member's, and those interleave.
    members = gather["groups"].shape[1] if axis == gather["axes"][0] else 1
    joined = _resized(result, along, members, result.shape[along] // members)
    ops = [_scalar(0, result.dtype, dot), _scalar(0, _INDEX, dot)]
    zero, origin = (op.result for op in ops)
    ops.append(
        Op("broadcast_in_dim", (zero,), (joined,), {"broadcast_dimensions": ()}, (), dot.source)
    )
    for at, piece in enumerate(pieces):
        length = piece.shape[axis] // members
        product = _resized(result, along, piece.shape[axis])
        operands = tuple(piece if value is whole else value for value in dot.operands)
        part = rewriting.reshape(
            product, _resized(result, along, members, length).shape, dot.source
        )
        offset = _scalar(at * length, _INDEX, dot)
        starts = [offset.result if x == along + 1 else origin for x in range(len(joined.shape))]
        update = (ops[-1].result, part.result, *starts)
        ops += [dataclasses.replace(dot, operands=operands, results=(product,)), part, offset]
        ops.append(Op("dynamic_update_slice", update, (joined.like(),), source=dot.source))
    return [*ops, Op("reshape", (ops[-1].result,), (result,), source=dot.source)]


def _scalar(number: int, dtype: dtypes.DType, dot: Op) -> Op:
    return Op(
        "constant", (), (Value(dtype, ()),), {"value": np.array(number, dtype)}, (), dot.source
    )
