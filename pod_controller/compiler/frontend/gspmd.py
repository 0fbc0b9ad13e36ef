"""`repairs` for XLA's older propagation, which torch_xla uses.

It cannot be asked how it will split an op. So an op is kept whole along each dimension that could
go wrong, and the others are left to it.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from pod_controller.compiler.frontend import convolutions, custom_calls, halos

_SHARDING = "mhlo.sharding"
_INTO_MANUAL, _OUT_OF_MANUAL = "SPMDFullToShardShape", "SPMDShardToFullShape"

_Dimensions = list[set[int]]  # For each operand and then each result, those to keep whole.


class _Mesh(NamedTuple):
    size: int
    has_one_axis: bool


def repair(module: Any, ops: Iterable[Any]) -> bool:
    """Returns whether it changed anything."""
    mesh, manual = _mesh(module), _manual_ops(module)
    is_changed = False
    for op in ops:
        if op.name in _RULES and op not in manual and any(whole := _RULES[op.name](op, mesh)):
            _pin(op, whole)
            is_changed = True
    return is_changed


def _mesh(module: Any) -> _Mesh:
    text = module.operation.get_asm(large_elements_limit=0)
    tilings = [list(map(int, x.split(","))) for x in set(re.findall(r"devices=\[([\d,]+)\]", text))]
    size = max(map(math.prod, tilings), default=1)
    return _Mesh(size, all(max(sides) == size for sides in tilings))


def _manual_ops(module: Any) -> set[Any]:
    """Those that work on each device's own shard, as under `shard_map`."""
    symbols, found = ir.SymbolTable(module.operation), set()
    waiting = custom_calls.calls_of(module, _INTO_MANUAL)
    exits = set(custom_calls.calls_of(module, _OUT_OF_MANUAL))
    while waiting:
        if (op := waiting.pop()) in found or op in exits:
            continue
        found.add(op)
        waiting += [use.owner.operation for result in op.results for use in result.uses]
        regions = symbols[op.attributes["callee"].value].regions if op.name == "func.call" else []
        blocks = [block for region in (*op.regions, *regions) for block in region]
        waiting += [inner.operation for block in blocks for inner in block]
    return found


def _pin(op: Any, whole: _Dimensions) -> None:
    count = len(op.operands)
    with ir.InsertionPoint(op), op.location:
        for at, dimensions in enumerate(whole[:count]):
            if dimensions:
                op.operands[at] = _constraint(op.operands[at], dimensions).results[0]
    with ir.InsertionPoint.after(op), op.location:
        for result, dimensions in zip(op.results, whole[count:], strict=True):
            if dimensions:
                pin = _constraint(result, dimensions)
                result.replace_all_uses_except(pin.results[0], pin.operation)


def _constraint(value: Any, whole: set[int]) -> Any:
    call = stablehlo.CustomCallOp([value.type], [value], "Sharding")
    call.attributes[_SHARDING] = ir.StringAttr.get("{replicated}")
    if free := ",".join(str(at) for at in range(value.type.rank) if at not in whole):
        call.attributes["backend_config"] = ir.StringAttr.get(f"unspecified_dims=[{free}]")
    return call


def _values(op: Any) -> list[Any]:
    return [*op.operands, *op.results]


def _windows(op: Any, mesh: _Mesh) -> _Dimensions:
    risks, arrays = halos.RULES[op.name](op), [x for x in _values(op) if x.type.rank]
    uneven = {at for at in risks.if_uneven if any(x.type.shape[at] % mesh.size for x in arrays)}
    return [risks.if_split | uneven if value.type.rank else set() for value in _values(op)]


def _convolution(op: Any, mesh: _Mesh) -> _Dimensions:
    if convolutions.is_grouped(op) and not mesh.has_one_axis:
        return [set(range(value.type.rank)) for value in _values(op)]
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    return [set(getattr(numbers, f"{x}_spatial_dimensions")) for x in ("input", "kernel", "output")]


def _scatter(op: Any, mesh: _Mesh) -> _Dimensions:
    """Indices and updates, along whatever the devices could not share evenly."""
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    count, whole = len(op.results), [set[int]() for _ in _values(op)]
    indices, *updates = (value.type.shape for value in list(op.operands)[count:])
    of_indices = [at for at in range(len(indices)) if at != numbers.index_vector_dim]
    of_updates = [at for at in range(len(updates[0])) if at not in numbers.update_window_dims]
    for index_axis, update_axis in zip(of_indices, of_updates, strict=True):
        if indices[index_axis] > 1 and indices[index_axis] % mesh.size:
            whole[count].add(index_axis)
            for dimensions in whole[count + 1 : 2 * count + 1]:
                dimensions.add(update_axis)
    return whole


_RULES: dict[str, Callable[[Any, _Mesh], _Dimensions]] = {
    **dict.fromkeys(halos.RULES, _windows),
    "stablehlo.convolution": _convolution,
    "stablehlo.scatter": _scatter,
}
