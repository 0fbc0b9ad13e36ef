"""Checks that a program is well formed. A failure is a fault in the pass that wrote it."""

from collections.abc import Callable, Iterator, Sequence

from chip_worker.errors import used_at
from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import OPS, kind


class MalformedProgram(ValueError):
    pass


def verify(block: Block) -> None:
    defined = set(block.parameters)
    if len(defined) < len(block.parameters):
        raise MalformedProgram("A block has the same parameter twice.")
    for op in block.ops:
        for problem in _problems(op, defined):
            raise MalformedProgram(f"`{op.name}`{used_at(op.source)} {problem}.")
        if kind(op) is not Kind.PALLAS:  # No pass rewrites those regions.
            for region in op.regions:
                verify(region)
        defined.update(op.results)
    _verify_transfers(block)
    for value in block.results:
        if value not in defined:
            raise MalformedProgram(f"A block returns a {value} that it does not define.")


def _verify_transfers(block: Block) -> None:
    """Only its one `done` may read what a transfer writes."""
    in_flight: dict[Value, Op] = {}
    for op in block.ops:
        arriving = op.operands[: len(op.results)] if kind(op) is Kind.DONE else ()
        for value in arriving:
            if not in_flight.pop(value, None):
                raise MalformedProgram(f"`done`{used_at(op.source)} ends no transfer.")
        if not in_flight.keys().isdisjoint(op.operands):
            raise MalformedProgram(f"`{op.name}`{used_at(op.source)} reads a transfer under way.")
        if kind(op) is Kind.START:
            in_flight |= dict.fromkeys(op.results, op)
    for start in in_flight.values():
        raise MalformedProgram(f"`start`{used_at(start.source)} has no `done`.")


def _problems(op: Op, defined: set[Value]) -> Iterator[str]:
    if op.name not in OPS:
        yield "is no op"
    for value in op.operands:
        if value not in defined:
            yield f"reads a {value} that its block has not defined before it"
    for value in op.results:
        if value in defined:
            yield f"defines a {value} a second time"
        if len(value.layout) != len(value.shape) or len(set(value.layout)) != len(value.shape):
            yield f"gives a {value} the layout {value.layout}"
    if kind(op) in _RULES:
        yield from _RULES[kind(op)](op)


def _same_types(what: str, found: Sequence[Value], expected: Sequence[Value]) -> Iterator[str]:
    types = [[(x.dtype, x.shape) for x in values] for values in (found, expected)]
    if types[0] != types[1]:
        has, needs = (", ".join(map(str, values)) for values in (found, expected))
        yield f"has {what} ({has}), where ({needs}) are needed"


def _elementwise(op: Op) -> Iterator[str]:
    for value in op.operands:
        if value.shape != op.result.shape:
            yield f"makes a {op.result} of a {value}"


def _forwarding(op: Op) -> Iterator[str]:
    yield from _same_types("results", op.results, op.operands[: len(op.results)])


def _calling(op: Op) -> Iterator[str]:
    arguments = op.operands[1:] if kind(op) is Kind.BRANCH else op.operands
    if not op.regions:
        yield "has no region"
    for region in op.regions:
        yield from _same_types("a region with parameters", region.parameters, arguments)
        yield from _same_types("a region with results", region.results, op.results)


def _loop(op: Op) -> Iterator[str]:
    if len(op.regions) != 2:
        yield "needs a condition and a body"
    yield from _same_types("results", op.results, op.operands)
    yield from _same_types("a condition with parameters", op.condition.parameters, op.operands)
    yield from _same_types("a body with parameters", op.body.parameters, op.operands)
    yield from _same_types("a body with results", op.body.results, op.operands)


_RULES: dict[Kind, Callable[[Op], Iterator[str]]] = {
    Kind.BARRIER: _forwarding,
    Kind.BRANCH: _calling,
    Kind.COPY: _forwarding,
    Kind.DONE: _forwarding,
    Kind.ELEMENTWISE: _elementwise,
    Kind.KERNEL: _calling,
    Kind.LOOP: _loop,
    Kind.START: _calling,
}
