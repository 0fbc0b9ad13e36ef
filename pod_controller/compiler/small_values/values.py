"""Computes small values on demand, with the chip's own ops, within a bound on the work."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from chip_worker import ops
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind
from chip_worker.ops.collectives import OPS as COLLECTIVES
from chip_worker.ops.elementwise import Function
from chip_worker.ops.kernel import Kernel
from chip_worker.scratchpad import Scratchpad
from pod_controller.compiler.cost.mxu import product_of
from pod_controller.compiler.small_values import collectives
from pod_controller.compiler.small_values.needs import Needs

# A value on each partition, or just once if all have the same.
Copies = tuple[Array, ...]
Known = dict[Value, Copies]

_CALL_WORK = 32_768  # Finding and starting an op takes as long as so many elements,
_STEP_WORK = 4096  # and each step of a kernel as long as so many.
_COPY_WORK = 2048  # For each partition, even if another has done its work.
_FLOPS_IN_A_UNIT = 16


class Unknown(Exception):
    """The value derives from a large array, or would take too much work."""


def copies_of(arrays: Sequence[Array]) -> Copies:
    """Those that are equal become one object, so that what follows from it is computed once."""
    distinct = {id(x): x for x in arrays}
    by_content: dict[bytes, Array] = {}
    shared = {key: by_content.setdefault(x.tobytes(), x) for key, x in distinct.items()}
    return (arrays[0],) if len(by_content) == 1 else tuple(shared[id(x)] for x in arrays)


class Evaluator:
    """Its unit of work is one op on one element."""

    def __init__(self, partitions: int, vmem_bytes: int) -> None:
        self.needs = Needs()
        self.work_left = 0
        self._partitions = partitions
        self._scratchpad = Scratchpad(max(vmem_bytes, 1))
        self._functions: dict[Op, tuple[Function, int]] = {}
        self._producers: dict[Block, dict[Value, tuple[Op, int]]] = {}

    def spend(self, work: int = _CALL_WORK) -> None:
        if work > self.work_left:
            raise Unknown
        self.work_left -= work

    def value(self, block: Block, known: Known, wanted: Value) -> Copies:
        """`known` has some of the block's parameters, and gains all that is computed."""
        if wanted in known:
            return known[wanted]
        places = self.needs.parameters(block)[wanted]
        if places is None or any(block.parameters[at] not in known for at in places):
            raise Unknown
        if block not in self._producers:
            made = {x: (op, at) for op in block.ops for at, x in enumerate(op.results)}
            self._producers[block] = made
        pending = [wanted]
        while pending:
            if pending[-1] in known:
                pending.pop()
                continue
            op, at = self._producers[block][pending[-1]]
            operands = (op.operands[x] for x in self.needs.operands(op)[at] or ())
            if missing := [value for value in operands if value not in known]:
                pending += missing
            else:
                known |= _RULES.get(op.name, Evaluator._plain)(self, op, at, known)
        return known[wanted]

    def scalar(self, block: Block, known: Known, wanted: Value) -> int:
        """One on which all partitions agree."""
        first, *others = self.value(block, known, wanted)
        if others:
            raise Unknown
        return int(first)

    def those_known(
        self, block: Block, known: Known, wanted: Mapping[int, Value]
    ) -> dict[int, Copies]:
        found = {}
        for at, value in wanted.items():
            with contextlib.suppress(Unknown):
                found[at] = self.value(block, known, value)
        return found

    def states(self, loop: Op, state: dict[int, Copies]) -> Iterator[dict[int, Copies]]:
        """Some places of a loop's state: before each iteration, and after the last."""
        condition, body = loop.regions
        while True:
            yield state
            self.spend()
            if not self.scalar(condition, entering(condition, state), condition.results[0]):
                return
            known = entering(body, state)
            state = {at: self.value(body, known, body.results[at]) for at in state}

    def branch(self, case: Op, block: Block, known: Known) -> int:
        return _branch_number(case, self.scalar(block, known, case.operands[0]))

    def _while(self, op: Op, at: int, known: Known) -> Known:
        first = {x: known[op.operands[x]] for x in self.needs.operands(op)[at] or ()}
        (last,) = collections.deque(self.states(op, first), maxlen=1)
        return {op.results[x]: copies for x, copies in last.items()}

    def _case(self, op: Op, at: int, known: Known) -> Known:
        number, *others = known[op.operands[0]]
        if others:
            raise Unknown
        branch = op.regions[_branch_number(op, int(number))]
        inside = entering(branch, _by_place(op.operands[1:], known))
        return {op.results[at]: self.value(branch, inside, branch.results[at])}

    def _partition_id(self, op: Op, at: int, known: Known) -> Known:
        numbers = np.arange(self._partitions, dtype=op.result.dtype)
        return {op.result: tuple(numbers[x, ...] for x in range(self._partitions))}

    def _collective(self, op: Op, at: int, known: Known) -> Known:
        self.spend(self._partitions * (_STEP_WORK + op.results[at].size))
        operands = [known.get(value, ()) for value in op.operands]
        return {op.results[at]: copies_of(collectives.result(op, at, operands, self._partitions))}

    def _plain(self, op: Op, at: int, known: Known) -> Known:
        """A kernel may mix what is known with what is not, for which zeros then stand in."""
        function, work = self._prepared(op)
        operands = [known.get(value) or (_zeros(value),) for value in op.operands]
        count = max(map(len, operands), default=1)
        cases = [[copies[at % len(copies)] for copies in operands] for at in range(count)]
        keys = [tuple(map(id, case)) for case in cases]
        distinct = dict(zip(keys, cases, strict=True))
        self.spend(len(distinct) * work + count * _COPY_WORK)
        computed = {}
        for key, case in distinct.items():
            results = function(*case)
            computed[key] = list(map(np.asarray, results if type(results) is list else [results]))
        made = [computed[key] for key in keys]
        given = _by_place(op.operands, known).keys()
        return {
            value: copies_of([results[place] for results in made])
            for place, value in enumerate(op.results)
            if _is_met(self.needs.operands(op)[place], given)
        }

    def _prepared(self, op: Op) -> tuple[Function, int]:
        if op not in self._functions:
            if kind(op) is Kind.KERNEL:
                function: Function = Kernel(op, self._scratchpad)
            else:  # An array that is known once may be asked for again, so none is overwritten.
                function = ops.prepare(op.with_attributes(in_place=0))
            self._functions[op] = function, _work(op)
        return self._functions[op]


_RULES: dict[str, Callable[[Evaluator, Op, int, Known], Known]] = {
    "case": Evaluator._case,
    "partition_id": Evaluator._partition_id,
    "while": Evaluator._while,
    **dict.fromkeys(COLLECTIVES, Evaluator._collective),
}


def entering(block: Block, arguments: Mapping[int, Copies]) -> Known:
    return {block.parameters[at]: copies for at, copies in arguments.items()}


def _by_place(values: Sequence[Value], known: Known) -> dict[int, Copies]:
    return {at: known[value] for at, value in enumerate(values) if value in known}


def _is_met(needed: frozenset[int] | None, given: Collection[int]) -> bool:
    return needed is not None and needed.issubset(given)


def _branch_number(case: Op, index: int) -> int:
    return index if 0 <= index < len(case.regions) else len(case.regions) - 1


def _zeros(value: Value) -> Array:
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _work(op: Op) -> int:
    elements = max(value.size for value in op.operands + op.results)
    steps = 1 + sum(len(region.ops) for region in op.regions)
    flops = product_of(op).flops if kind(op) is Kind.MATMUL else 0
    return _CALL_WORK + steps * (_STEP_WORK + elements) + flops // _FLOPS_IN_A_UNIT
