"""Makes one program of those that replicas run, if they differ and have the same collectives.

Under torch_xla each replica traces its own program, so one that uses its rank gets another than the
rest. Ops that the variants share are kept once, and read whichever operand is the device's own. Any
other op runs on every device, and those that did not ask for it ignore its result.
"""

import collections
import dataclasses
import difflib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chip_worker.errors import Code, PodError, used_at
from chip_worker.ir import encoding
from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Effects
from chip_worker.ops import traits
from pod_controller.compiler import rewriting
from pod_proto.compiler_pb2 import Compiled, Places, Port

_BOOL, _ID = np.dtype(bool), np.dtype(np.uint32)


class Variant(NamedTuple):
    compiled: Compiled
    block: Block
    replicas: Sequence[int]


def merge(compiled: Compiled, main: Block, others: Sequence[Variant]) -> Block:
    """Gives `compiled`, which describes `main`, the ports of them all."""
    compiled.places.add(parameters=range(len(main.parameters)), results=range(len(main.results)))
    for other in others:
        main, places = _Merger(main, other.replicas).merge(other.block)
        compiled.places.append(places)
        _add_ports(compiled.parameters, other.compiled.parameters, places.parameters)
        _add_ports(compiled.results, other.compiled.results, places.results)
    compiled.assumptions.append(
        f"The replicas run {1 + len(others)} different programs with the same collectives. Each "
        "device is assumed to do what any of them does."
    )
    return main


def _add_ports(ours: Any, theirs: Sequence[Port], places: Sequence[int]) -> None:
    for at, port in sorted(zip(places, theirs, strict=True), key=lambda pair: pair[0]):
        if at < len(ours):
            ours[at].donated &= port.donated
        else:
            ours.append(port)


class _Merger:
    """Adds one variant to the program of those before it."""

    def __init__(self, main: Block, replicas: Sequence[int]) -> None:
        self._main = main
        self._parameters = list(main.parameters)
        self._unshared = set(main.parameters)
        self._values: dict[Value, Value] = {}  # The variant's, but for parameters not yet read.
        self._ops: list[Op] = []
        self._is_variant = self._is_among(replicas)

    def merge(self, variant: Block) -> tuple[Block, Places]:
        for ours, theirs in _aligned(self._main.ops, variant.ops):
            if ours and theirs:
                operands = itertools.starmap(
                    self._either, zip(ours.operands, theirs.operands, strict=True)
                )
                self._ops.append(dataclasses.replace(ours, operands=tuple(operands)))
                self._values.update(zip(theirs.results, ours.results, strict=True))
            elif theirs:
                operands_alone = tuple(map(self._find, theirs.operands))
                self._ops.append(dataclasses.replace(theirs, operands=operands_alone))
                self._values.update(zip(theirs.results, theirs.results, strict=True))
            elif ours:
                self._ops.append(ours)
        parameters = list(map(self._find, variant.parameters))
        results, result_places = self._results(list(map(self._find, variant.results)))
        numbers = {value: at for at, value in enumerate(self._parameters)}
        places = Places(parameters=[numbers[x] for x in parameters], results=result_places)
        return Block(tuple(self._parameters), tuple(self._ops), tuple(results)), places

    def _results(self, wanted: Sequence[Value]) -> tuple[list[Value], list[int]]:
        results, places = list(self._main.results), []
        unshared = collections.defaultdict(list)
        for at, value in enumerate(results):
            unshared[value].append(at)
        for value in wanted:
            if unshared[value]:
                places.append(unshared[value].pop(0))
            else:
                places.append(len(results))
                results.append(value)
        return results, places

    def _find(self, theirs: Value) -> Value:
        if theirs not in self._values:
            self._values[theirs] = theirs
            self._parameters.append(theirs)
        return self._values[theirs]

    def _either(self, ours: Value, theirs: Value) -> Value:
        if theirs not in self._values and ours in self._unshared:
            self._unshared.remove(ours)  # Each device passes its own argument there.
            self._values[theirs] = ours
        if (found := self._find(theirs)) is ours:
            return ours
        spread = Value(_BOOL, ours.shape)
        self._emit("broadcast_in_dim", [self._is_variant], spread, broadcast_dimensions=())
        return self._emit("select", [spread, found, ours], ours.like())

    def _is_among(self, replicas: Sequence[int]) -> Value:
        own = self._emit("partition_id", [], Value(_ID, ()))
        found = self._emit("constant", [], Value(_BOOL, ()), value=np.array(False))
        for replica in replicas:
            number = self._emit("constant", [], own.like(), value=np.array(replica, _ID))
            is_it = self._emit("compare", [own, number], found.like(), comparison_direction="EQ")
            found = self._emit("or", [found, is_it], found.like())
        return found

    def _emit(self, name: str, operands: Sequence[Value], result: Value, **given: object) -> Value:
        self._ops.append(Op(name, tuple(operands), (result,), given))
        return result


def _aligned(ours: Sequence[Op], theirs: Sequence[Op]) -> Iterator[tuple[Op | None, Op | None]]:
    """All ops in their order, with those that are alike in pairs. Collectives have to be."""
    stretches = itertools.zip_longest(_stretches(ours), _stretches(theirs))
    for (left, our_collective), (right, their_collective) in stretches:
        matcher = difflib.SequenceMatcher(None, _keys(left), _keys(right), autojunk=False)
        for tag, start, end, their_start, their_end in matcher.get_opcodes():
            some, others = left[start:end], right[their_start:their_end]
            if tag == "equal":
                yield from zip(some, others, strict=True)
            else:
                yield from ((op, None) for op in some)
                yield from ((None, op) for op in others)
        if _keys(filter(None, [our_collective])) != _keys(filter(None, [their_collective])):
            raise PodError(
                Code.FAILED_PRECONDITION,
                f"Their collectives differ: where one has {_describe(our_collective)}, another "
                f"has {_describe(their_collective)}. Every replica has to make the same ones, in "
                "the same order.",
            )
        yield our_collective, their_collective


def _stretches(ops: Sequence[Op]) -> Iterator[tuple[list[Op], Op | None]]:
    """Each collective with the ops before it, and then the rest."""
    before: list[Op] = []
    for op in ops:
        if any(traits(inner).effects is Effects.COMMUNICATES for inner in op.walk()):
            yield before, op
            before = []
        else:
            before.append(op)
    yield before, None


def _keys(ops: Iterable[Op]) -> list[bytes]:
    return list(map(_key, ops))


def _key(op: Op) -> bytes:
    """The same for ops that compute the same function of their operands."""
    operands = tuple(value.like() for value in op.operands)
    alone = Block(operands, (dataclasses.replace(op, operands=operands),), op.results)
    return encoding.encode(rewriting.everywhere(alone, _without_sources))


def _without_sources(block: Block) -> Block:
    return block.with_ops(dataclasses.replace(op, source="") for op in block.ops)


def _describe(collective: Op | None) -> str:
    if not collective:
        return "no more"
    return f"`{collective.name}` of {collective.operands[0]}{used_at(collective.source)}"
