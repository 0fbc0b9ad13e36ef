"""Finds sharding constraints that do not divide their array, which the partitioner drops."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from chip_worker.hardware import format_bytes
from chip_worker.ir import layouts
from pod_controller.compiler.frontend import attributes, modules, sources
from pod_proto.compiler_pb2 import Finding, Port


def uneven(module: Any, artifact: bytes, ports: Sequence[Port]) -> Iterator[Finding]:
    """Constraints that do not divide an argument or a result, which is then whole."""
    whole = {tuple(port.whole.shape) for port in ports if port.whole == port.shard}
    if not whole or b"sharding_constraint" not in artifact:
        return
    for op in modules.find_ops(module.operation, {"sdy.sharding_constraint"}):
        value = attributes.read_type(op.results[0].type)
        for size, parts in zip(value.shape, _parts(op, module), strict=True):
            if size % parts and value.shape in whole:
                wasted = value.numpy_bytes * (parts - 1) // parts
                yield Finding(
                    code="replicated",
                    message=f"{value} is constrained over {parts} devices, which do not divide "
                    f"{size}, so it ends up whole on each and wastes {format_bytes(wasted)} there. "
                    f"Pad that dimension to {layouts.round_up(size, parts)}.",
                    source=sources.user_line(op.location),
                    bytes=wasted,
                )


def _parts(constraint: Any, module: Any) -> Iterator[int]:
    """How many ways it splits each dimension."""
    sharding: Any = sdy.TensorShardingAttr(constraint.attributes["sharding"])
    mesh = sharding.mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        mesh = ir.SymbolTable(module.operation)[mesh.value].attributes["mesh"]
    axes: Any = sdy.MeshAttr(mesh).axes
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, axes)}
    for dimension in sharding.dimension_shardings:
        used: Any = sdy.DimensionShardingAttr(dimension).axes
        yield math.prod(sizes[sdy.AxisRefAttr(axis).name] for axis in used)
