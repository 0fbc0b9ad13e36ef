"""Turns Mosaic's regions into blocks, by a table of rules."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from chip_worker.errors import Code, PodError, used_at
from chip_worker.ir import dtypes, layouts
from chip_worker.ir.dtypes import DType
from chip_worker.ir.program import Block, Op, Shape, Space, Value
from pod_controller.compiler.frontend.pallas.decoding import kernel_line

# It takes the MLIR op and its operands, and returns its result or a sequence of them.
Rule = Callable[..., Value | Sequence[Value]]

SPACES = {
    "any": Space.HBM,
    "cmem": Space.VMEM,
    "hbm": Space.HBM,
    "host": Space.HOST,
    "semaphore_mem": Space.SEMAPHORE,
    "smem": Space.SMEM,
    "vmem": Space.VMEM,
}


class Builder:
    def __init__(self, rules: Mapping[str, Rule], kernel: str, source: str, barrier: int) -> None:
        self.barrier = barrier  # The kernel's `collective_id`.
        self.refs: set[Value] = set()
        self.splats: dict[Value, Any] = {}  # The one element of each constant that has no other.
        self._rules = rules
        self._kernel = kernel
        self._source = source
        self._values: dict[Any, Value] = {}
        self._ops: list[Op] = []

    def unsupported(self, what: str) -> PodError:
        return PodError(
            Code.UNIMPLEMENTED,
            f"podsim does not support {what}, which the Pallas kernel `{self._kernel}` uses"
            f"{used_at(self._source)}. Express it with other ops, or pass interpret=True.",
        )

    def region(self, region: Any) -> Block:
        if not region.blocks:  # An `if` without an `else`.
            return Block((), (), ())
        (block,) = region.blocks
        parameters = tuple(self.like(argument) for argument in block.arguments)
        self._values.update(zip(block.arguments, parameters, strict=True))
        *body, terminator = block.operations
        outer = self._source
        with self.collecting() as ops:
            for view in body:
                self._source = kernel_line(view.location) or outer
                self._import(view)
        self._source = outer
        return Block(parameters, tuple(ops), tuple(map(self.find, terminator.operands)))

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Op]]:
        outer, self._ops = self._ops, []
        yield self._ops
        self._ops = outer

    def _import(self, view: Any) -> None:
        if view.operation.name not in self._rules:
            raise self.unsupported(f"the op `{view.operation.name}`")
        made = self._rules[view.operation.name](self, view, *map(self.find, view.operands))
        results = [made] if isinstance(made, Value) else made
        self._values.update(zip(view.results, results, strict=True))

    def find(self, mlir_value: Any) -> Value:
        return self._values[mlir_value]

    def dtype(self, mlir_type: Any) -> DType:
        name = str(mlir_type)
        if name == "index" or "semaphore" in name:
            return np.dtype(np.int32)
        if name not in dtypes.BY_MLIR_NAME:
            raise self.unsupported(f"the element type {name}")
        return dtypes.BY_MLIR_NAME[name].dtype

    def like(self, mlir_value: Any) -> Value:
        """A side of a ref that is not known until the kernel runs is 0."""
        kind = mlir_value.type
        if not isinstance(kind, ir.ShapedType):
            return vector(self.dtype(kind), ())
        value = vector(self.dtype(kind.element_type), tuple(max(side, 0) for side in kind.shape))
        if isinstance(kind, ir.MemRefType):
            if (space := enum_name(kind.memory_space)) not in SPACES:
                raise self.unsupported(f"the memory space `{space}`")
            value = value.in_space(SPACES[space])
            self.refs.add(value)
        return value

    def emit(self, name: str, operands: Sequence[Value], result: Value, **attributes: Any) -> Value:
        self.add(name, operands, (result,), **attributes)
        return result

    def add(
        self,
        name: str,
        operands: Sequence[Value],
        results: Sequence[Value] = (),
        regions: Sequence[Block] = (),
        **attributes: Any,
    ) -> Sequence[Value]:
        op = Op(name, tuple(operands), tuple(results), attributes, tuple(regions), self._source)
        self._ops.append(op)
        return results

    def constant(self, element: Any, dtype: DType, shape: Shape = ()) -> Value:
        value = self.emit("constant", (), vector(dtype, ()), value=np.array(element).astype(dtype))
        if shape:
            value = self.emit(
                "broadcast_in_dim", [value], vector(dtype, shape), broadcast_dimensions=()
            )
        self.splats[value] = element
        return value


def vector(dtype: DType, shape: Shape) -> Value:
    """Mosaic always has the last axis in the lanes."""
    return Value(dtype, shape, layouts.row_major(len(shape)))


def enum_name(attribute: Any) -> str:
    """The first word in `#tpu.memory_space<vmem, tc>` and the like."""
    return re.split(r"\W", str(attribute).partition("<")[2])[0]


def integer_lists(attribute: Any) -> list[tuple[int, ...]]:
    """The bindings have no classes for Mosaic's structured attributes, so their text is read."""
    return [tuple(json.loads(each)) for each in re.findall(r"\[[^][]*\]", str(attribute))]


def setting(view: Any, name: str, default: Any = None) -> Any:
    """An attribute that is a number, a string, or a list of numbers."""
    if name not in view.attributes:
        return default
    attribute = view.attributes[name]
    if hasattr(attribute, "value"):
        return attribute.value
    return tuple(int(getattr(each, "value", each)) for each in attribute)
