"""How XLA's partitioner will find some ops split, learnt by running Shardy on a copy."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy

from pod_controller.compiler.frontend import modules

_SDY: Any = sdy  # Its stubs lack most of its classes' members.
_SHARDING = "sdy.sharding"
_TAG = "podsim.site"


class Axis(NamedTuple):
    """An axis of a mesh, or a part of one."""

    text: str
    size: int
    is_whole: bool = True


Axes = tuple[Axis, ...]


def parts(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def dividing(axes: Axes, side: int) -> Axes:
    """As many of the major axes as split `side` evenly."""
    while side % parts(axes):
        axes = axes[:-1]
    return axes


@dataclasses.dataclass(frozen=True)
class Split:
    shape: tuple[int, ...]
    axes: tuple[Axes, ...]  # For each dimension.
    mesh: str = ""  # The text of its attribute, if there is a sharding at all.

    def is_uneven(self, dimension: int) -> bool:
        return self.shape[dimension] % parts(self.axes[dimension]) != 0

    def attribute(self) -> Any:
        dimensions = ", ".join("{" + ", ".join(x.text for x in axes) + "}" for axes in self.axes)
        mesh = self.mesh.removeprefix("#sdy.")
        return ir.Attribute.parse(f"#sdy.sharding<{mesh}, [{dimensions}]>")


def propagate(module: Any, ops: Sequence[Any]) -> list[tuple[int, list[Split]]]:
    """Each op's place in `ops`, with the splits of its operands and then its results.

    An op comes more than once if its function is called with different shardings.
    """
    for at, op in enumerate(ops):
        op.attributes[_TAG] = ir.StringAttr.get(str(at))
    copy = module.operation.clone(ip=False).operation
    for op in ops:
        del op.attributes[_TAG]
    _join_reshapes(copy)
    passes = passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
    passes.enable_verifier(False)  # It would run after every pass.
    passes.run(copy)
    symbols = ir.SymbolTable(copy)
    return [
        (
            int(twin.attributes[_TAG].value),
            [
                _split(value, symbols, manual_axes(twin))
                for value in (*twin.operands, *twin.results)
            ],
        )
        for twin in modules.find_ops(copy, {op.name for op in ops})
        if _TAG in twin.attributes
    ]


def _join_reshapes(operation: Any) -> None:
    """As XLA does before it propagates. A split may pass one reshape where two would stop it."""
    for op in modules.find_ops(operation, ["stablehlo.reshape"]):
        before = op.operands[0].owner
        if not isinstance(before, ir.Block) and before.name == "stablehlo.reshape":
            op.operands[0] = before.operands[0]
            if not list(before.results[0].uses):
                before.operation.erase()


def manual_axes(op: Any) -> set[str]:
    """Those of the `shard_map`s around the op. Its arrays are already cut along them."""
    names: set[str] = set()
    while (op := op.parent) is not None:
        if op.name == "sdy.manual_computation":
            manual = _SDY.ManualAxesAttr(op.attributes["manual_axes"])
            names.update(manual[at] for at in range(len(manual)))
    return names


def any_mesh(module: Any) -> str:
    """The text of one of the module's meshes that has axes, if there is one."""
    meshes = (str(op.attributes["mesh"]) for op in modules.find_ops(module.operation, ["sdy.mesh"]))
    return next(filter(mesh_sizes, meshes), "")


def mesh_sizes(mesh: str) -> dict[str, int]:
    axes = _SDY.MeshAttr(ir.Attribute.parse(mesh)).axes
    return {axis.name: axis.size for axis in map(_SDY.MeshAxisAttr, axes)}


def _split(value: Any, symbols: Any, manual: set[str]) -> Split:
    shape, attribute = tuple(value.type.shape), _sharding(value)
    if attribute is None or not _SDY.TensorShardingAttr(attribute).dimension_shardings:
        return Split(shape, ((),) * len(shape))
    sharding = _SDY.TensorShardingAttr(attribute)
    mesh = sharding.mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        mesh = symbols[mesh.value].attributes["mesh"]
    sizes = mesh_sizes(str(mesh))

    def read(axis: Any) -> Axis:
        if axis.sub_axis_info is None:
            return Axis(f'"{axis.name}"', sizes[axis.name])
        part = _SDY.SubAxisInfoAttr(axis.sub_axis_info)
        return Axis(f'"{axis.name}":({part.pre_size}){part.size}', part.size, is_whole=False)

    def read_all(dimension: Any) -> Axes:
        axes = map(_SDY.AxisRefAttr, _SDY.DimensionShardingAttr(dimension).axes)
        return tuple(read(x) for x in axes if x.name not in manual and sizes[x.name] > 1)

    return Split(shape, tuple(map(read_all, sharding.dimension_shardings)), str(mesh))


def _sharding(value: Any) -> Any:
    """Each kind of op keeps those of its results, and of its regions' arguments, in its own way."""
    attributes: Any
    if isinstance(value.owner, ir.Block):
        attributes, at = value.owner.owner.attributes, ir.BlockArgument(value).arg_number
        if "arg_attrs" in attributes:
            marks = attributes["arg_attrs"][at]
            return marks[_SHARDING] if _SHARDING in marks else None  # noqa: SIM401
        names = ("in_shardings", _SHARDING)
    else:
        attributes, at = value.owner.attributes, ir.OpResult(value).result_number
        if "sharding" in attributes:
            return attributes["sharding"]
        names = ("out_shardings", _SHARDING)
    lists = (_SDY.TensorShardingPerValueAttr(attributes[x]) for x in names if x in attributes)
    return next((each.shardings[at] for each in lists), None)
