"""Writes a step's sharding into its module.

Shardings on the arguments alone are not enough. A weight's split would spread to the activations,
and the links would carry those in place of the weights: tens of times as much.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from chip_worker.errors import Code, PodError
from pod_controller.compiler.sharding import choose
from pod_controller.compiler.sharding.graph import MATMULS, Graph, shape
from pod_proto.compiler_pb2 import Split, Step, StepLayout

_MESH = "podsim_mesh"


def shard_step(module: Any, step: Step, mesh: Mapping[str, int]) -> StepLayout:
    """Makes `module` a program for the whole mesh, which donates its state."""
    _require_one_device(module)
    with ir.Location.unknown():
        graph = Graph(module, len(step.state_paths))
        layout = choose.choose_layout(graph, step, mesh)
        _declare_mesh(module, mesh)
        _mark_ports(graph, layout.arguments)
        if choose.batch_axes(mesh):
            rereads = _rereads(graph) if mesh["fsdp"] > 1 else []
            _pin_activations(graph, mesh)
            for op, at in rereads:
                _gather_again(op, at)
    return layout


def _require_one_device(module: Any) -> None:
    attributes = module.operation.attributes
    if "mhlo.num_partitions" in attributes and attributes["mhlo.num_partitions"].value > 1:
        raise PodError(
            Code.INVALID_ARGUMENT,
            "The step has shardings of its own, and a job's step must be for a single device. "
            "Remove them and use `strategy` and `rules`, or run the script with `podsim run`.",
        )


def _declare_mesh(module: Any, mesh: Mapping[str, int]) -> None:
    count = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), math.prod(mesh.values()))
    module.operation.attributes["mhlo.num_partitions"] = count
    axes = ", ".join(f'"{name}"={size}' for name, size in mesh.items())
    with ir.InsertionPoint.at_block_begin(module.body):
        sdy.MeshOp(_MESH, ir.Attribute.parse(f"#sdy.mesh<[{axes}]>"))


def _mark_ports(graph: Graph, splits: Sequence[Split]) -> None:
    marks = [
        {"sdy.sharding": _sharding([_closed(each.axes) for each in split.dimensions])}
        for split in splits
    ]
    state, batch = marks[: len(graph.state)], marks[len(graph.state) :]
    donated = [mark | {"jax.buffer_donor": ir.BoolAttr.get(True)} for mark in state]
    metrics = [{"sdy.sharding": _sharding([])}] * (len(graph.main.type.results) - len(state))
    for key, ports in (("arg_attrs", donated + batch), ("res_attrs", state + metrics)):
        graph.main.attributes[key] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, ports)))


def _pin_activations(graph: Graph, mesh: Mapping[str, int]) -> None:
    """Keeps whatever has the batch's dimension split along it. The other dimensions stay open."""
    axes = choose.batch_axes(mesh)
    classes = graph.classes(math.prod(mesh[name] for name in axes))
    batch = {classes.of(value)[0] for value in graph.batch}
    for op in graph.ops:
        for result in filter(graph.depends_on_batch, op.results):
            places = [at for at, each in enumerate(classes.of(result)) if each in batch]
            if len(places) == 1:
                dimensions = ["{?}"] * len(shape(result))
                dimensions[places[0]] = _closed(axes)
                with ir.InsertionPoint.after(op), op.location:
                    pin: Any = sdy.ShardingConstraintOp(result, _sharding(dimensions))
                result.replace_all_uses_except(pin.result, pin.operation)


def _rereads(graph: Graph) -> list[tuple[Any, int]]:
    """The matmuls that read a weight the other way round from an earlier one, and where."""
    first: dict[frozenset[int], str] = {}
    found = []
    for op in graph.ops:
        if op.name in MATMULS and any(map(graph.depends_on_batch, op.operands)):
            for at, operand in enumerate(op.operands):
                if weights := graph.weights_in(operand):
                    use = str(op.attributes[MATMULS[op.name]])
                    found += [(op, at)] * (first.setdefault(weights, use) != use)
    return found


def _gather_again(matmul: Any, at: int) -> None:
    """Or XLA would keep every gathered weight from the forward pass until the backward one."""
    with ir.InsertionPoint(matmul), matmul.location:
        barrier: Any = stablehlo.OptimizationBarrierOp([matmul.operands[at]])
    matmul.operands[at] = barrier.results[0]


def _closed(axes: Sequence[str]) -> str:
    return "{" + ", ".join(f'"{name}"' for name in axes) + "}"


def _sharding(dimensions: Sequence[str]) -> Any:
    return ir.Attribute.parse(f"#sdy.sharding<@{_MESH}, [{', '.join(dimensions)}]>")
