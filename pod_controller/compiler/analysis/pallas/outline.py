"""The scalar ops that decide a kernel's course: its branches, its loops, and what it moves.

They are few, so following them alone tells what a kernel does without computing a vector.
"""

import collections
import math
from collections.abc import Iterable, Iterator

from chip_worker.ir.program import Op, Shape, Space, Value
from chip_worker.mosaic import dataflow
from chip_worker.mosaic.dataflow import Dataflow
from chip_worker.mosaic.signature import Signature, by_role

# The core starts or awaits something in these, and so their order matters to its time.
EVENTS = ("delay", "dma_start", "dma_wait", "signal", "wait")


def has_address(ref: Value) -> bool:
    """A ref to scalars or semaphores is followed as its address, and any other as its size."""
    return ref.space in (Space.SMEM, Space.SEMAPHORE)


def sized_end(start: Op) -> Value:
    """Of a DMA's source and target, one whose size is followed."""
    given = by_role(start, start.operands)
    return min(given["target"], given["source"], key=has_address)  # type: ignore[no-any-return]


class Outline:
    """Attributes:
    needed: The scalars and refs that the course depends on.
    ops: Those that make them, and the stores to tables that they read.
    deciding: The call's operands among those, by their places, with the body's parameter for each.
    addresses: Where each table and semaphore starts, in one memory of `words`.
    """

    def __init__(self, call: Op) -> None:
        self.call = call
        self.signature = signature = Signature(call)
        self.flow = Dataflow(call, signature)
        self.all_ops = list(dataflow.inner_ops(call))
        self.producer = {x: op for op in self.all_ops if not op.regions for x in op.results}
        self.passed: dict[Value, list[Value]] = collections.defaultdict(list)
        for op in self.all_ops:
            for taken, given in dataflow.passed_on(op):
                self.passed[taken].append(given)
        self.needed: set[Value] = set()
        self.ops: set[Op] = set()
        self._read: set[Value] = set()
        self._mark(x for window in signature.windows for x in window.index_map.results)
        self._mark(x for op in self.all_ops for x in _steering(op))
        self.needs_data = not self.ops.isdisjoint(self.flow.from_data)
        self.needs_device = any(op.name == "device_id" for op in self.ops)
        self.tables = {
            signature.dynamic_sides + at: ref
            for at, ref in enumerate(signature.refs[: signature.inputs])
            if ref in self._read
        }
        self.deciding = (*range(signature.dynamic_sides), *self.tables)
        self.addresses: dict[Value, int] = {}
        self.words = 0
        for ref, roots in self.flow.roots.items():
            if ref in roots and (ref in self._read or ref.space is Space.SEMAPHORE):
                self.addresses[ref], self.words = self.words, self.words + ref.size
        for window in signature.windows:
            tables = window.index_map.parameters[len(signature.grid) :]
            pairs = zip(tables, signature.refs, strict=False)
            self.addresses |= {x: self.addresses[y] for x, y in pairs if y in self.addresses}

    def _mark(self, values: Iterable[Value]) -> None:
        waiting = list(values)
        while waiting:
            if (value := waiting.pop()) in self.needed:
                continue
            self.needed.add(value)
            waiting += self.passed.get(value, ())
            if op := self.producer.get(value):
                self.ops.add(op)
                waiting += self._needs(op)

    def _needs(self, op: Op) -> Iterator[Value]:
        if op in self.flow.from_data:
            return
        if op.name in dataflow.REF_VIEWS and not has_address(op.result):
            ref, sizes = op.operands[0], op.operands[1 + len(op.operands[0].shape) :]
            yield from sizes if op.name == "ref_slice" else _if_dynamic(ref)
            return
        yield from op.operands
        if op.name == "load" and (roots := self.flow.roots[op.operands[0]] - self._read):
            self._read |= roots
            for store in (each for each in self.all_ops if each.name == "store"):
                if roots & self.flow.roots[store.operands[1]]:
                    self.ops.add(store)
                    yield from store.operands

    def strides(self, ref: Value) -> Shape:
        """Of a ref that has an address."""
        op = self.producer.get(ref)
        if op and op.name in ("ref_slice", "ref_select"):
            return self.strides(op.operands[op.name == "ref_select"])
        if op and op.name == "ref_squeeze":
            before = enumerate(self.strides(op.operands[0]))
            return tuple(stride for axis, stride in before if axis not in op["axes"])
        if ref in self.passed:
            return self.strides(self.passed[ref][0])
        return tuple(math.prod(ref.shape[axis + 1 :]) for axis in range(len(ref.shape)))

    def address_terms(self, op: Op) -> list[tuple[Value, int]]:
        """For a slice, a load or a store: the values whose weighted sum is its address."""
        ref, *starts = op.operands[op.name == "store" :]
        return [(ref, 1), *zip(starts, self.strides(ref), strict=False)]


def _if_dynamic(ref: Value) -> tuple[Value, ...]:
    return () if ref.size or has_address(ref) else (ref,)


def _steering(op: Op) -> Iterable[Value]:
    if op.name == "while":
        return op.condition.results[:1]
    if op.name == "dma_wait":
        return (op.operands[0], *_if_dynamic(op.operands[1]))
    if op.name == "dma_start":
        return (*op.operands[2:], *_if_dynamic(sized_end(op)))
    if op.name in ("for", "if"):
        return op.operands[:3]
    return op.operands if op.name in EVENTS else ()
