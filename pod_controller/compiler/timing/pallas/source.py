"""Writes a kernel's outline as a Python function, which runs ten times as fast as a table of rules.

The function is one step of the grid. It calls `core` (see `in_order`) for all that takes time. Only
numbers go into its text, and nothing of the user's.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.program import Block, Op, Value
from chip_worker.mosaic import dataflow, vectors
from chip_worker.mosaic.signature import by_role
from pod_controller.compiler.analysis.pallas.guesses import Guesses
from pod_controller.compiler.analysis.pallas.outline import EVENTS, Outline, has_address, sized_end
from pod_controller.compiler.timing.pallas.stretches import Stretches

_EVENT_EFFORT = 20  # In scalar ops.
ROUTE_EFFORT = 2000

# For integers and booleans. Any other op calls the chip's own function.
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "and": "{0} & {1}",
    "convert": "+{0}",
    "divide": "int({0} / {1}) if {1} else -1",
    "maximum": "{0} if {0} > {1} else {1}",
    "minimum": "{0} if {0} < {1} else {1}",
    "multiply": "{0} * {1}",
    "or": "{0} | {1}",
    "reinterpret": "{0}",
    "remainder": "{0} - {1} * int({0} / {1}) if {1} else {0}",
    "subtract": "{0} - {1}",
    "xor": "{0} ^ {1}",
}
_WRAPPING = ("convert", "multiply", "reinterpret")
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def effort(block: Block, outline: Outline) -> int:
    """Of following it once."""
    return 1 + sum(_EVENT_EFFORT if x.name in EVENTS else x in outline.ops for x in block.walk())


def step_function(outline: Outline, stretches: Stretches, guesses: Guesses | None) -> Any:
    """Without `guesses`, it asks the core for each scalar that is made from data."""
    writer = _Writer(outline, stretches, guesses)
    ids = ", ".join(map(writer.name, outline.signature.ids))
    lines = [f"def step(core, memory, {ids}):", *_indented(writer.block(outline.call.body))]
    exec("\n".join(lines), writer.objects)
    return writer.objects["step"]


def _indented(lines: Iterator[str]) -> list[str]:
    return [f" {line}" for line in lines] or [" pass"]


class _Writer:
    def __init__(self, outline: Outline, stretches: Stretches, guesses: Guesses | None) -> None:
        self.objects: dict[str, Any] = {}
        self._outline = outline
        self._stretches = stretches
        self._guesses = guesses
        self._arbitrary = guesses.arbitrary if guesses else set()
        numbers = itertools.count()
        self._names: dict[Value, str] = collections.defaultdict(lambda: f"v{next(numbers)}")
        self._names |= {ref: str(address) for ref, address in outline.addresses.items()}

    def name(self, value: Value) -> str:
        return self._names[value]

    def _object(self, thing: object) -> str:
        name = f"object{len(self.objects)}"
        self.objects[name] = thing
        return name

    def block(self, block: Block) -> Iterator[str]:
        for op in block.ops:
            yield from self._work(op)
            yield from self._op(op)
        yield from self._work(block)

    def _work(self, end: Op | Block) -> Iterator[str]:
        if end in self._stretches.ending_at:
            yield f"core.work({self._stretches.ending_at[end]})"

    def _op(self, op: Op) -> Iterator[str]:
        if op.name in _CONTROL_FLOW:
            yield from _CONTROL_FLOW[op.name](self, op)
        elif op.name in EVENTS:
            yield self._event(op)
        elif op in self._outline.flow.from_data:
            if self._outline.needs_data:
                yield f"{self.name(op.result)} = {self._from_data(op)}"
        elif op not in self._outline.ops or op.name in ("allocate", "barrier"):
            return
        elif op.name == "store":
            yield f"memory[{self._address(op)}] = {self.name(op.operands[0])}"
        else:
            yield f"{self.name(op.result)} = {self._expression(op)}"

    def _from_data(self, op: Op) -> str:
        if self._guesses:
            return str(self._guesses.scalars[op])
        return f"{'float' if dtypes.kind(op.result.dtype) == 'f' else 'int'}(next(core.scalars))"

    def _assign(self, taken: Sequence[Value], given: Sequence[Value]) -> Iterator[str]:
        pairs = [(x, y) for x, y in zip(taken, given, strict=True) if x in self._outline.needed]
        if pairs:
            left, right = (", ".join(map(self.name, side)) for side in zip(*pairs, strict=True))
            yield f"{left} = {right}"

    def _region(self, block: Block, results: Sequence[Value]) -> Iterator[str]:
        yield from self.block(block)
        yield from self._assign(results, block.results)

    def _if(self, op: Op) -> Iterator[str]:
        chosen = self.name(op.operands[0])
        if op.operands[0] in self._arbitrary:
            then, otherwise = map(self._stretches.seconds_within, op.regions)
            chosen = str(then >= otherwise)
        for header, region in zip((f"if {chosen}:", "else:"), op.regions, strict=True):
            yield header
            yield from _indented(self._region(region, op.results))

    def _for(self, op: Op) -> Iterator[str]:
        counter, *carried = op.body.parameters
        start, stop, step = map(self.name, op.operands[:3])
        yield from self._assign(carried, op.operands[3:])
        counters = f"range({start}, {stop}, max({step}, 1))"
        each = effort(op.body, self._outline)
        yield f"for {self.name(counter)} in core.repeat({counters}, {each}):"
        yield from _indented(self._region(op.body, carried))
        yield from self._assign(op.results, carried)

    def _while(self, op: Op) -> Iterator[str]:
        goes_on, *passed = op.condition.results
        turn = self._object(None)
        test = f"{turn} == 0" if goes_on in self._arbitrary else self.name(goes_on)

        def iteration() -> Iterator[str]:
            yield from self.block(op.condition)
            yield from self._assign(op.results, passed)
            yield f"if not {test}: break"
            yield from self._assign(op.body.parameters, passed)
            yield from self._region(op.body, op.condition.parameters)

        yield from self._assign(op.condition.parameters, op.operands)
        each = sum(effort(region, self._outline) for region in op.regions)
        yield f"for {turn} in core.endlessly({each}):"
        yield from _indented(iteration())

    def _scope(self, op: Op) -> Iterator[str]:
        return self._region(op.body, op.results)

    def _event(self, op: Op) -> str:
        if op.name == "dma_wait":
            return f"core.wait({self.name(op.operands[0])}, {self._bytes(op.operands[1])})"
        if op.name in ("delay", "wait"):
            return f"core.{op.name}({', '.join(map(self.name, op.operands))})"
        given = {role: self.name(value) for role, value in by_role(op, op.operands).items()}
        semaphore, device = given["semaphore"], given.get("device")
        if op.name == "signal":
            return f"core.signal({semaphore}, {given['amount']}, {device})"
        size = self._bytes(sized_end(op))
        return f"core.start({self._object(op)}, {size}, {semaphore}, {given.get('sent')}, {device})"

    def _bytes(self, ref: Value) -> str:
        if ref.size or has_address(ref):
            return str(ref.packed_bytes)
        return f"{self.name(ref)} * {dtypes.bits(ref.dtype)} // 8"

    def _address(self, op: Op) -> str:
        """One that is out of range wraps round. A run reports it."""
        terms = " + ".join(f"{self.name(x)} * {n}" for x, n in self._outline.address_terms(op))
        return terms if op.name == "ref_slice" else f"({terms}) % {self._outline.words + 1}"

    def _expression(self, op: Op) -> str:
        names = list(map(self.name, op.operands))
        if op.name == "constant":
            number = dtypes.widen(op["value"]).item()
            return str(number) if isinstance(number, int) else self._object(number)
        if op.name == "load":
            return f"memory[{self._address(op)}]"
        if op.name in ("ref_select", "select"):
            return "{1} if {0} else {2}".format(*names)
        if op.name in dataflow.REF_VIEWS:
            return self._view(op, names)
        if op.name == "grid_side":
            return f"core.sides[{op['axis']}]"
        if op.name in ("core_id", "device_id"):
            return "core.number" if op.name == "core_id" else "core.partition"
        if op.name == "compare":
            return f" {_COMPARISONS[op['comparison_direction']]} ".join(names)
        kinds = {dtypes.kind(value.dtype) for value in op.operands + op.results}
        is_to_boolean = op.name == "convert" and op.result.dtype == bool
        if op.name not in _EXPRESSIONS or "f" in kinds or is_to_boolean:
            return f"{self._object(_on_numbers(op))}({', '.join(names)})"
        text = _EXPRESSIONS[op.name].format(*names)
        return _wrapped(text, op.result) if op.name in _WRAPPING else text

    def _view(self, op: Op, names: list[str]) -> str:
        ref = op.result
        if has_address(ref):
            return self._address(op) if op.name == "ref_slice" else names[0]
        if ref.size:
            return str(ref.size)
        if op.name != "ref_slice":
            return f"{names[0]} * {dtypes.bits(op.operands[0].dtype)} // {dtypes.bits(ref.dtype)}"
        sizes = [f"max({name}, 0)" for name in names[1 + len(ref.shape) :]]
        return " * ".join([str(math.prod(filter(None, ref.shape))), *sizes])


_CONTROL_FLOW: dict[str, Callable[[_Writer, Op], Iterator[str]]] = {
    "for": _Writer._for,
    "if": _Writer._if,
    "scope": _Writer._scope,
    "while": _Writer._while,
}


def _wrapped(text: str, value: Value) -> str:
    count = 1 << dtypes.bits(value.dtype)
    least = -count // 2 if dtypes.kind(value.dtype) == "i" else 0
    return f"({text} - {least}) % {count} + {least}"


def _on_numbers(op: Op) -> Callable[..., Any]:
    function, types = vectors.prepare(op), [value.dtype for value in op.operands]

    def call(*numbers: Any) -> Any:
        arrays = (np.array(x).astype(dtype) for x, dtype in zip(numbers, types, strict=True))
        return dtypes.widen(np.asarray(function(*arrays))).item()

    return call
