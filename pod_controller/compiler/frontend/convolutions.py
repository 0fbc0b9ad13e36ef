"""Splits a convolution as `shard_map` would, for where XLA's partitioner cannot be trusted with it.

Each device convolves its own part of the batch, the groups or the features. Spatial dimensions are
gathered whole.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from pod_controller.compiler.frontend import halos, splits
from pod_controller.compiler.frontend.splits import Axes, Split

_SDY: Any = sdy  # Its stubs lack most of its classes' members.
_LHS, _RHS, _RESULT = range(3)
_COUNTS = ("feature_group_count", "batch_group_count")


class _Factor(NamedTuple):
    """Something that can be split, and its dimension in each array that has it."""

    size: int
    dimensions: dict[int, int]
    attribute: str = ""  # The count of groups, if it is those.


def is_grouped(op: Any) -> bool:
    return any(op.attributes[name].value > 1 for name in _COUNTS)


def has_plain_halos(op: Any, given: Sequence[Split]) -> bool:
    """Whether each spatial dimension is whole, or split evenly in the input and in one other array.

    That is the result, or for a kernel's gradient the other operand. XLA sums such a gradient over
    all devices, which is right only if its spatial dimensions are split over them all.
    """
    numbers = _numbers(op)
    spatial = [getattr(numbers, f"{x}_spatial_dimensions") for x in ("input", "kernel", "output")]
    cropped = {place for place, edges in enumerate(halos.padding(op)) if min(edges) < 0}
    for place, dimensions in enumerate(zip(*spatial, strict=True)):
        lhs, *others = (split.axes[at] for split, at in zip(given, dimensions, strict=True))
        if set(others) != {lhs, ()} or any(map(Split.is_uneven, given, dimensions)):
            return False
        if lhs and place in cropped:
            return False
    if not (summed := [axis for at in spatial[_RHS] for axis in given[_RHS].axes[at]]):
        return True
    return splits.parts(summed) == math.prod(splits.mesh_sizes(given[_RHS].mesh).values())


def split_by_hand(op: Any, given: Sequence[Split]) -> None:
    mesh = next(split.mesh for split in given if any(split.axes))
    factors = _factors(op, given)
    chosen = _choose_axes(factors, given, mesh)
    axes: list[list[Axes]] = [[()] * len(split.shape) for split in given]
    summed: Axes = ()
    for factor, own in zip(factors, chosen, strict=True):
        for array, dimension in factor.dimensions.items():
            axes[array][dimension] = own
        if factor.attribute:
            op.attributes[factor.attribute] = _integer(factor.size // splits.parts(own))
        if _RESULT not in factor.dimensions:
            summed = own
    lhs, rhs, result = (Split(x.shape, tuple(y), mesh) for x, y in zip(given, axes, strict=True))
    # The devices' partial results are stacked, and XLA makes an all-reduce of the sum over those.
    stacked = Split((splits.parts(summed), *result.shape), (summed, *result.axes), mesh)
    with ir.InsertionPoint(op), op.location:
        total = _sum_rows(_on_each_device(op, lhs, rhs, stacked))
    op.results[0].replace_all_uses_with(total)
    op.erase()


def _numbers(op: Any) -> Any:
    return stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])


def _factors(op: Any, given: Sequence[Split]) -> list[_Factor]:
    numbers = _numbers(op)
    batch = {_LHS: numbers.input_batch_dimension, _RESULT: numbers.output_batch_dimension}
    inputs = {_LHS: numbers.input_feature_dimension, _RHS: numbers.kernel_input_feature_dimension}
    outputs = {
        _RHS: numbers.kernel_output_feature_dimension,
        _RESULT: numbers.output_feature_dimension,
    }
    factors = []
    # Groups are the major part of the outputs, and of either the inputs or the batch.
    for count, dimensions in zip(_COUNTS, (inputs, batch), strict=True):
        if (groups := op.attributes[count].value) > 1:
            factors.append(_Factor(groups, {_LHS: dimensions[_LHS], **outputs}, count))
        else:
            factors.append(_Factor(given[_LHS].shape[dimensions[_LHS]], dimensions))
    if not is_grouped(op):
        factors.append(_Factor(given[_RHS].shape[outputs[_RHS]], outputs))
    return factors


def _choose_axes(factors: list[_Factor], given: Sequence[Split], mesh: str) -> list[Axes]:
    """Each factor keeps the axes that it has. Where arrays disagree, the first one stays put."""
    chosen: list[Axes] = [()] * len(factors)
    for array, split in enumerate(given):
        for at, factor in enumerate(factors):
            if split.mesh == mesh and array in factor.dimensions and not chosen[at]:
                taken = {axis for axes in chosen for axis in axes}
                wanted = split.axes[factor.dimensions[array]]
                free = tuple(axis for axis in wanted if axis.is_whole and axis not in taken)
                chosen[at] = splits.dividing(free, factor.size)
    return chosen


def _on_each_device(op: Any, lhs: Split, rhs: Split, stacked: Split) -> Any:
    names = [x for x in splits.mesh_sizes(lhs.mesh) if x not in splits.manual_axes(op)]
    element = op.results[0].type.element_type
    manual = _SDY.ManualComputationOp(
        [ir.RankedTensorType.get(stacked.shape, element)],
        list(op.operands),
        _SDY.TensorShardingPerValueAttr.get([lhs.attribute(), rhs.attribute()]),
        _SDY.TensorShardingPerValueAttr.get([stacked.attribute()]),
        _SDY.ManualAxesAttr.get([ir.StringAttr.get(name) for name in names]),
    )
    operands = zip((lhs, rhs), op.operands, strict=True)
    types = [ir.RankedTensorType.get(_local(split), x.type.element_type) for split, x in operands]
    body = ir.Block.create_at_start(manual.body, types)
    with ir.InsertionPoint(body):
        local = ir.Operation.create(
            op.name,
            [ir.RankedTensorType.get(_local(stacked)[1:], element)],
            list(body.arguments),
            {name: op.attributes[name] for name in op.attributes if name != "sdy.sharding"},
        )
        row = stablehlo.reshape(ir.RankedTensorType.get(_local(stacked), element), local.result)
        _SDY.ReturnOp([row])
    return manual.results[0]


def _local(split: Split) -> list[int]:
    return [side // splits.parts(axes) for side, axes in zip(split.shape, split.axes, strict=True)]


def _sum_rows(stacked: Any) -> Any:
    (rows, *shape), element = stacked.type.shape, stacked.type.element_type
    scalar, whole = ir.RankedTensorType.get([], element), ir.RankedTensorType.get(shape, element)
    if rows == 1:
        return stablehlo.reshape(whole, stacked)
    zero = stablehlo.convert(
        scalar, stablehlo.constant(ir.Attribute.parse("dense<0> : tensor<i8>"))
    )
    total = stablehlo.ReduceOp([whole], [stacked], [zero], [0])
    reducer = total.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(reducer):
        stablehlo.return_([stablehlo.add(*reducer.arguments)])
    return total.results[0]


def _integer(value: int) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
