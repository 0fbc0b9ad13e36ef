"""Turns a per-device StableHLO module into a program.

Calls are inlined, tuples dissolved, and values that a region reads from outside made parameters.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from chip_worker import ops
from chip_worker.errors import unsupported
from chip_worker.hardware import Chip
from chip_worker.ir.program import Block, Op, Value
from pod_controller.compiler.frontend import (
    clamps,
    compute_on,
    custom_calls,
    embeddings,
    offload,
    pallas,
    psums,
    random_bits,
    zeros,
)
from pod_controller.compiler.frontend.attributes import read_attributes, read_type
from pod_controller.compiler.frontend.canonical import Grid, canonicalize
from pod_controller.compiler.frontend.sources import user_line


def import_module(module: Any, grid: Grid, chip: Chip) -> Block:
    symbols = ir.SymbolTable(module.operation)
    return _Builder(symbols, grid, chip, None, "").build(symbols["main"].regions[0])


class _Builder:
    """Builds one block."""

    def __init__(self, symbols: Any, grid: Grid, chip: Chip, outer: "_Builder | None", source: str):
        self.captured: dict[Value, Value] = {}  # From a value outside to its stand-in here.
        self._symbols = symbols
        self._grid = grid
        self._chip = chip
        self._outer = outer
        self._is_offloading: bool = bool(outer and outer._is_offloading)  # Within such a call.
        self._source = source  # For ops that have lost their own.
        self._ops: list[Op] = []
        self._constants: dict[Value, Op] = {}
        self._values: dict[Any, Any] = {}  # A tuple's entry is a list.

    def build(self, region: Any) -> Block:
        parameters = [read_type(argument.type) for argument in region.blocks[0].arguments]
        results = self._inline(region, parameters)
        if results and isinstance(results[0], list):  # An embedding's optimizer returns a tuple.
            (results,) = results
        block = Block(tuple(parameters), tuple(self._ops), tuple(results))
        return zeros.fill_with_negative_zero(clamps.drop_needless_clamps(block))

    def _inline(self, region: Any, arguments: Sequence[Any]) -> list[Any]:
        (block,) = region.blocks
        self._values.update(zip(block.arguments, arguments, strict=True))
        *body, terminator = (view.operation for view in block.operations)
        for operation in body:
            results = self._import(operation, [self._find(x) for x in operation.operands])
            self._values.update(zip(operation.results, results, strict=True))
        return [self._find(x) for x in terminator.operands]

    def _find(self, mlir_value: Any) -> Any:
        if mlir_value not in self._values:
            assert self._outer
            self._values[mlir_value] = self._capture(self._outer, self._outer._find(mlir_value))
        return self._values[mlir_value]

    def _capture(self, outer: "_Builder", value: Any) -> Any:
        if isinstance(value, list):
            return [self._capture(outer, element) for element in value]
        if constant := outer._constants.get(value):
            return self._emit(dataclasses.replace(constant, results=(value.like(),)))[0]
        return self.captured.setdefault(value, value.like())

    def _import(self, operation: Any, operands: list[Any]) -> Sequence[Any]:
        name = operation.name.partition(".")[2]
        if name in _STRUCTURAL:
            return _STRUCTURAL[name](self, operation, operands)
        source = user_line(operation.location) or self._source
        if name == "custom_call":
            return self._custom_call(operation, operands, source)
        if name == "optimization_barrier" and (space := offload.destination(operation)):
            moved = operands[0].in_space(space)
            return self._emit(Op("copy", (operands[0],), (moved,), source=source))
        results = tuple(read_type(result.type, source) for result in operation.results)
        if name == "map" and (sides := random_bits.whole_shape(operation)):
            return self._emit(Op("draw", tuple(operands), results, {"sides": sides}, (), source))
        op = Op(
            name, tuple(operands), results, read_attributes(operation, self._symbols), (), source
        )
        if name == "all_reduce" and psums.is_explicit(operation):
            op = op.with_attributes(is_explicit=1)
        if self._is_offloading or compute_on.is_marked(operation):
            op = op.with_attributes(compute_on="sparse_cores")
        if operation.regions:
            op = self._with_regions(op, operation.regions)
        for part in canonicalize(op, self._grid):
            if part.name not in ops.OPS:
                raise unsupported(f"the op `{operation.name}`", source)
            self._emit(part)
        return results

    def _custom_call(self, call: Any, operands: list[Any], source: str) -> Sequence[Any]:
        target = call.attributes["call_target_name"].value
        if target in custom_calls.ANNOTATIONS:
            return operands
        if target == "AllocateBuffer":  # jnp.empty
            return self._zero(call, operands)
        types = [result.type for result in call.results]
        is_tuple = len(types) == 1 and isinstance(types[0], ir.TupleType)
        if is_tuple:
            types = [types[0].get_type(at) for at in range(types[0].num_types)]
        results = tuple(read_type(each, source) for each in types)
        if target == pallas.TARGET:
            self._emit(pallas.import_call(call, tuple(operands), results, source))
        elif target in embeddings.RULES:
            self._embedding(call, Op(target, tuple(operands), results, source=source))
        else:
            name, attributes = custom_calls.describe(call, self._symbols, source)
            op = Op(name, tuple(operands), results, attributes, (), source)
            for part in canonicalize(op, self._grid):
                self._emit(part)
        return [list(results)] if is_tuple else results

    def _embedding(self, call: Any, op: Op) -> None:
        called = (self._symbols[x.value] for x in call.attributes.get("called_computations", ()))
        regions = tuple(self._inner(op.source).build(each.regions[0]) for each in called)
        config = call.attributes.get("backend_config")
        op = dataclasses.replace(op, regions=regions)
        given = embeddings.Call(op, config.value if config else "", self._chip, self._grid.size)
        for part in embeddings.import_call(given):
            self._emit(part)

    def _emit(self, op: Op) -> tuple[Value, ...]:
        self._ops.append(op)
        if op.name == "constant":
            self._constants[op.result] = op
        return op.results

    def _inner(self, source: str) -> "_Builder":
        return _Builder(self._symbols, self._grid, self._chip, self, source)

    def _with_regions(self, op: Op, regions: Any) -> Op:
        builders = [self._inner(op.source) for _ in regions]
        blocks = [builder.build(region) for builder, region in zip(builders, regions, strict=True)]
        outside = tuple(dict.fromkeys(value for builder in builders for value in builder.captured))
        if outside and op.name not in ("case", "if", "while"):
            raise unsupported(f"a `{op.name}` whose function reads outside arrays", op.source)
        for at, (builder, block) in enumerate(zip(builders, blocks, strict=True)):
            added = tuple(builder.captured.get(value) or value.like() for value in outside)
            # A body passes them on to the next iteration.
            is_loop_body = op.name == "while" and at == 1
            results = block.results + (added if is_loop_body else ())
            blocks[at] = Block(block.parameters + added, block.ops, results)
        carried = tuple(value.like() for value in outside if op.name == "while")
        return dataclasses.replace(
            op, operands=op.operands + outside, results=op.results + carried, regions=tuple(blocks)
        )

    def _call(self, operation: Any, operands: list[Any]) -> list[Any]:
        name = "callee" if "callee" in operation.attributes else "decomposition"
        callee, was_offloading = (
            self._symbols[operation.attributes[name].value],
            self._is_offloading,
        )
        self._is_offloading |= compute_on.is_marked(operation)
        results = self._inline(callee.regions[0], operands)
        self._is_offloading = was_offloading
        return results

    def _after_all(self, operation: Any, tokens: list[Any]) -> tuple[Value, ...]:
        """A token that waits for all of these, so that no pass moves one effect before another."""
        if not tokens:
            return self._zero(operation, tokens)
        results = tuple(token.like() for token in tokens)
        return self._emit(Op("optimization_barrier", tuple(tokens), results))[:1]

    def _replica_id(self, operation: Any, operands: list[Any]) -> tuple[Value, ...]:
        if not self._grid.is_replicated:
            return self._zero(operation, operands)
        return self._emit(Op("partition_id", (), (read_type(operation.results[0].type),)))

    def _zero(self, operation: Any, operands: list[Any]) -> tuple[Value, ...]:
        value = read_type(operation.results[0].type)
        zero = Op("constant", (), (value,), {"value": np.zeros((), value.dtype)})
        return [self._emit(op) for op in canonicalize(zero, self._grid)][-1]


# Ops that leave no op of their own name behind.
_STRUCTURAL: dict[str, Callable[[_Builder, Any, list[Any]], Sequence[Any]]] = {
    "after_all": _Builder._after_all,
    "call": _Builder._call,
    "composite": _Builder._call,
    "copy": lambda builder, operation, operands: operands,
    "create_token": _Builder._zero,
    "get_tuple_element": lambda builder, operation, operands: [
        operands[0][operation.attributes["index"].value]
    ],
    "replica_id": _Builder._replica_id,
    "tuple": lambda builder, operation, operands: [operands],
}
