"""Rewrites the ops that XLA's partitioner would get wrong, before it sees them.

Whether it would depends on how an op ends up split. So a rule is given that, and leaves an op
that is safe as it is. Only windows' starts are always clamped, which `clamps` undoes where it can.
A rule returns whether it changed anything.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from pod_controller.compiler.frontend import (
    attributes,
    convolutions,
    gspmd,
    halos,
    modules,
    splits,
    widening,
)
from pod_controller.compiler.frontend.splits import Split

_SDY: Any = sdy  # Its stubs lack most of its classes' members.


def repair(module: Any, artifact: bytes, *, use_shardy: bool) -> bytes:
    """`artifact`, which is `module` serialized, with its ops repaired. It changes `module`."""
    ops = modules.find_ops(module.operation, {*widening.RULES, *_SLICES, *_RULES})
    changes = [widening.RULES[op.name](op) for op in ops if op.name in widening.RULES]
    changes += [_clamp_starts(op) for op in ops if op.name in _SLICES]
    if suspects := list(filter(_is_suspect, ops)):
        changes.append((_apply_rules if use_shardy else gspmd.repair)(module, suspects))
    if not any(changes):
        return artifact
    return modules.serialized(module)


def _apply_rules(module: Any, ops: list[Any]) -> bool:
    if not ops:
        return False
    left = dict(enumerate(ops))
    split = [(at, given) for at, given in splits.propagate(module, ops) if _is_split(given)]
    for at, given in split:
        if at in left and _RULES[ops[at].name](ops[at], given):
            del left[at]
    if len(left) == len(ops):
        whole = left.keys() - {at for at, _ in split}
        return _keep_whole(module, [ops[at] for at in sorted(whole) if ops[at].name in _WINDOWED])
    _apply_rules(module, list(left.values()))  # A repair can change how the others are split.
    return True


def _keep_whole(module: Any, ops: list[Any]) -> bool:
    """These seem not to be split. XLA simplifies before it propagates, and might yet split them."""
    if not (ops and (mesh := splits.any_mesh(module))):
        return False
    for op in ops:
        shapes = [tuple(value.type.shape) for value in (*op.operands, *op.results)]
        _pin(op, [Split(shape, ((),) * len(shape), mesh) for shape in shapes])
    return True


def _is_suspect(op: Any) -> bool:
    """Learning the splits takes time, which a program of plain slices and pads is spared."""
    return any(halos.RULES[op.name](op)) if op.name in halos.RULES else op.name in _RULES


def _is_split(given: Sequence[Split]) -> bool:
    return any(any(split.axes) for split in given)


def _pin(op: Any, wanted: Sequence[Split]) -> None:
    """Fixes how each operand and result is split."""
    mesh = next(split.mesh for split in wanted if split.mesh)
    shardings = [dataclasses.replace(x, mesh=x.mesh or mesh).attribute() for x in wanted]
    count = len(op.operands)
    with ir.InsertionPoint(op), op.location:
        for at in range(count):
            op.operands[at] = _SDY.ShardingConstraintOp(op.operands[at], shardings[at]).result
    with ir.InsertionPoint.after(op), op.location:
        for result, sharding in zip(op.results, shardings[count:], strict=True):
            pin = _SDY.ShardingConstraintOp(result, sharding)
            result.replace_all_uses_except(pin.result, pin.operation)


def _whole_along(split: Split, dimensions: set[int]) -> Split:
    axes = tuple(() if at in dimensions else own for at, own in enumerate(split.axes))
    return dataclasses.replace(split, axes=axes)


def _evenly(split: Split) -> Split:
    return dataclasses.replace(split, axes=tuple(map(splits.dividing, split.axes, split.shape)))


def _scatter(op: Any, given: Sequence[Split]) -> bool:
    """The padding of uneven shards of indices can end up as index 0."""
    wanted, indices = list(map(_evenly, given)), given[len(op.results)]
    # XLA may come to another split than the one given, so one that could be uneven is fixed too.
    sizes = splits.mesh_sizes(next(split.mesh for split in given if split.mesh)).values()
    could_be_uneven = any(side > 1 and side % size for side in indices.shape[:-1] for size in sizes)
    if wanted == list(given) and not could_be_uneven:
        return False
    _pin(op, wanted)
    return True


def _convolution(op: Any, given: Sequence[Split]) -> bool:
    """With groups, replicas are summed as if they were parts. Unusual halos are cut wrongly."""
    if not convolutions.is_grouped(op) and convolutions.has_plain_halos(op, given):
        return False
    convolutions.split_by_hand(op, given)
    return True


def _gather(op: Any, given: Sequence[Split]) -> bool:
    """The partitioner fails on slices that it is to split unevenly."""
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    *operands, result = given
    if uneven := set(filter(result.is_uneven, numbers.offset_dims)):
        _pin(op, [*operands, _whole_along(result, uneven)])
    return bool(uneven)


def _windows(op: Any, given: Sequence[Split]) -> bool:
    if wrong := halos.wrong_dimensions(op, given):
        _pin(op, [_whole_along(split, wrong) for split in given])
    return bool(wrong)


def _clamp_starts(op: Any) -> bool:
    """A start outside a split dimension is in no shard, where it should be moved inside.

    Every start is clamped, however the op seems to be split: `clamps` takes out the needless ones.
    """
    is_changed = False
    with ir.InsertionPoint(op), op.location:
        for at, last in enumerate(_last_starts(op), _SLICES[op.name]):
            known = attributes.constant_integer(op.operands[at])
            if known is None or not 0 <= known <= last:
                op.operands[at], is_changed = _clamped(op.operands[at], last), True
    return is_changed


def _last_starts(op: Any) -> list[int]:
    window = op.results[0] if op.name == "stablehlo.dynamic_slice" else op.operands[1]
    sides = zip(op.operands[0].type.shape, window.type.shape, strict=True)
    return [side - size for side, size in sides]


def _clamped(start: Any, last: int) -> Any:
    """A constant stays one, because XLA has cheaper ways to move a window that it knows."""
    last = min(last, int(np.iinfo(attributes.read_type(start.type).dtype).max))

    def constant(value: int) -> Any:
        return stablehlo.constant(ir.Attribute.parse(f"dense<{value}> : {start.type}"))

    known = 0 if last == 0 else attributes.constant_integer(start)
    if known is None:
        return stablehlo.clamp(constant(0), start, constant(last))
    return constant(min(max(known, 0), last))


# With how many operands come before the starts.
_SLICES = {"stablehlo.dynamic_slice": 1, "stablehlo.dynamic_update_slice": 2}
_WINDOWED = {*halos.RULES, "stablehlo.convolution"}

_RULES: dict[str, Callable[[Any, Sequence[Split]], bool]] = {
    **dict.fromkeys(halos.RULES, _windows),
    "stablehlo.convolution": _convolution,
    "stablehlo.gather": _gather,
    "stablehlo.scatter": _scatter,
}
