"""Finds the batch dimensions of gathers and scatters, as in `x[jnp.arange(n)[:, None], choices]`.

An index that only counts along an axis pairs each row with its own. A TPU's compiler simplifies
such indices to iotas, which its partitioner recognises. Left as they are, every device would be
sent all indices, and would go through them all.
"""

import collections
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from pod_controller.compiler.frontend import attributes, modules

# For each op: the attribute with its dimensions, its class, and the fields that change in it.
_FORMS: dict[str, tuple[str, Any, tuple[str, str, str, str]]] = {
    "stablehlo.gather": (
        "dimension_numbers",
        stablehlo.GatherDimensionNumbers,
        (
            "start_index_map",
            "collapsed_slice_dims",
            "operand_batching_dims",
            "start_indices_batching_dims",
        ),
    ),
    "stablehlo.scatter": (
        "scatter_dimension_numbers",
        stablehlo.ScatterDimensionNumbers,
        (
            "scattered_dims_to_operand_dims",
            "inserted_window_dims",
            "input_batching_dims",
            "scatter_indices_batching_dims",
        ),
    ),
}

_UNCHANGED = ("sdy.sharding_constraint", "stablehlo.optimization_barrier")


def find_batch_dimensions(module: Any, artifact: bytes) -> bytes:
    """`artifact`, which is `module` serialized, with those made explicit. It changes `module`."""
    if not (b"concatenate" in artifact and (ops := modules.find_ops(module.operation, _FORMS))):
        return artifact
    iotas = _Iotas(module)
    if not any([_batch(op, iotas) for op in ops]):  # noqa: C419 (All of them have to run.)
        return artifact
    return modules.serialized(module)


def _batch(op: Any, iotas: "_Iotas") -> bool:
    name, cls, (targets, collapsed, in_operand, in_indices) = _FORMS[op.name]
    fields = attributes.read_fields(cls, op.attributes[name])
    indices, vector_axis = op.operands[len(op.results)], fields["index_vector_dim"]
    joined = indices.owner
    if isinstance(joined, ir.Block) or joined.name != "stablehlo.concatenate":
        return False
    columns = list(joined.operands)
    if joined.attributes["dimension"].value != vector_axis or len(columns) != len(fields[targets]):
        return False
    kept = dict(zip(fields[targets], columns, strict=True))
    for target, column in list(kept.items()):
        axis = iotas.axis(column)
        is_free = axis is not None and axis not in fields[in_indices] and len(kept) > 1
        is_whole = is_free and column.type.shape[axis] == op.operands[0].type.shape[target]
        if is_whole and target in fields[collapsed]:
            del kept[target]
            pairs = [*zip(fields[in_operand], fields[in_indices], strict=True), (target, axis)]
            fields[in_operand], fields[in_indices] = zip(*sorted(pairs), strict=True)
            fields[collapsed] = tuple(x for x in fields[collapsed] if x != target)
    if len(kept) == len(columns):
        return False
    with ir.InsertionPoint(op), op.location:
        op.operands[len(op.results)] = stablehlo.concatenate(list(kept.values()), vector_axis)
    op.attributes[name] = cls.get(**fields | {targets: tuple(kept)})
    op.attributes["indices_are_sorted"] = ir.BoolAttr.get(False)
    return True


class _Iotas:
    """Follows values back to iotas, through the loops and calls that JAX hoists them out of."""

    def __init__(self, module: Any) -> None:
        self._symbols: Any = ir.SymbolTable(module.operation)
        self._calls = collections.defaultdict(list)
        for call in modules.find_ops(module.operation, ["func.call"]):
            self._calls[call.attributes["callee"].value].append(call)

    def axis(self, value: Any) -> int | None:
        """The one along which it counts from 0, if it is alike along all others."""
        if isinstance(value.owner, ir.Block):
            return self._of_argument(ir.BlockArgument(value))
        op, at = value.owner.operation, ir.OpResult(value).result_number
        if op.name == "stablehlo.iota":
            return int(op.attributes["iota_dimension"].value)
        if op.name in _UNCHANGED:
            return self.axis(op.operands[at])
        if op.name == "func.call":
            *_, end = self._symbols[op.attributes["callee"].value].entry_block.operations
            return self.axis(end.operands[at])
        if op.name == "stablehlo.broadcast_in_dim":
            (operand,), places = op.operands, list(op.attributes["broadcast_dimensions"])
            axis = self.axis(operand)
            if axis is not None and operand.type.shape[axis] == value.type.shape[places[axis]]:
                return int(places[axis])
        if op.name == "stablehlo.select" and _tests_for_negative(op.operands[0], op.operands[2]):
            return self.axis(op.operands[2])  # As `jnp` wraps negative indices round.
        return None

    def _of_argument(self, argument: Any) -> int | None:
        owner, at = argument.owner.owner.operation, argument.arg_number
        if owner.name == "stablehlo.while":
            body = owner.regions[1].blocks[0]
            *_, end = body.operations
            return self.axis(owner.operands[at]) if end.operands[at] == body.arguments[at] else None
        if owner.name != "func.func":
            return None
        axes = {self.axis(x.operands[at]) for x in self._calls[owner.attributes["sym_name"].value]}
        return axes.pop() if len(axes) == 1 else None


def _tests_for_negative(test: Any, value: Any) -> bool:
    op = test.owner
    if isinstance(op, ir.Block) or op.name != "stablehlo.compare" or op.operands[0] != value:
        return False
    bound = op.operands[1]
    while not isinstance(bound.owner, ir.Block) and bound.owner.name.endswith("broadcast_in_dim"):
        bound = bound.owner.operands[0]
    is_less = attributes.read_attributes(op.operation, None)["comparison_direction"] == "LT"
    return is_less and attributes.constant_integer(bound) == 0
