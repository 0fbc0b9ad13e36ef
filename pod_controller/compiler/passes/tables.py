"""Gives each steered op the values of its tables, and each Pallas kernel its VMEM.

Tables that follow from constants are computed now. An op that has others becomes a part of its own,
as a branch that depends on data does, and chips report what decided its course. If those follow
from a histogram, as a mixture of experts' do, they are also computed for a balanced one.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.ir.traits import Kind
from chip_worker.mosaic import dataflow
from chip_worker.mosaic.signature import Signature
from chip_worker.ops import inlining, is_control_flow, is_offloaded, is_steered, kind
from pod_controller.compiler.analysis import buffers, graph
from pod_controller.compiler.analysis.pallas import footprint
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.small_values.values import Evaluator, Known, entering
from pod_controller.compiler.timing import steered

_WORK = 1 << 31  # In the units of `Evaluator`: about two seconds.
_KEEPING = ("broadcast_in_dim", "convert", "optimization_barrier", "reshape")


def mark_histograms(main: Block, target: Target) -> Block:
    """The scatters that only count their indices, as that of `jnp.bincount` does."""
    return _marked(main, {})


def _marked(block: Block, filled: dict[Value, int | None]) -> Block:
    """`filled` has the one integer in each of some parameters. JAX hoists those out of scans."""
    producer = graph.producers(block.ops)

    def filling(value: Value) -> int | None:
        while (op := producer.get(value)) and op.name in _KEEPING:
            value = op.operands[op.results.index(value)]
        return filled.get(
            value, graph.integer_constant(value, producer) if value.size == 1 else None
        )

    def marked(op: Op) -> Op:
        if kind(op) is Kind.LOOP:
            state = enumerate(zip(op.body.parameters, op.operands, strict=True))
            fixed = {x: filling(y) for at, (x, y) in state if buffers.is_invariant(op, at)}
            return op.with_body(_marked(op.body, fixed))
        if kind(op) is Kind.BRANCH:
            return dataclasses.replace(op, regions=tuple(_marked(x, {}) for x in op.regions))
        adds = op.name == "scatter" and op.get("combiner") == "add" and len(op.result.shape) == 1
        counts = adds and (filling(op.operands[0]), filling(op.operands[2])) == (0, 1)
        return op.with_attributes(is_histogram=1) if counts and op.result.size else op

    return block.with_ops(map(marked, block.ops))


def find_tables(main: Block, target: Target) -> Block:
    if not any(map(_holds_steered, main.ops)):
        return main
    taken = [number for op in main.walk() for number in op.get("parts", ())]
    finder = _Finder(target, itertools.count(1 + max(taken, default=0)))
    with np.errstate(all="ignore"):  # Dividing by zero gives a value on a TPU.
        return finder.block(main, inlining.inline(main), {})


def _holds_steered(op: Op) -> bool:
    return any(map(is_steered, op.walk()))


class _Scope(NamedTuple):
    """An inlined block, and those of its values that have been computed."""

    block: Block
    known: Known


class _Finder:
    def __init__(self, target: Target, numbers: Iterator[int]) -> None:
        self._target = target
        self._numbers = numbers
        self._evaluator = Evaluator(target.partitions, target.chip.vmem_bytes)
        self._evaluator.work_left = _WORK
        self._vmem: dict[tuple[Block, ...], int] = {}

    def block(self, block: Block, inlined: Block, known: Known) -> Block:
        """Values are computed in `inlined`, which has the same steered ops in the same order."""
        twins = filter(_holds_steered, inlined.ops)
        exact = _Scope(inlined, known)
        balanced = _Scope(_with_balanced_histograms(inlined, known), known.copy())
        ops = []
        for op in block.ops:
            if is_steered(op):
                op = self._steered(op, next(twins), exact, balanced)
            elif is_control_flow(op) and _holds_steered(op):
                op = self._control_flow(op, next(twins), exact)
            ops.append(op)
        return block.with_ops(ops)

    def _control_flow(self, op: Op, twin: Op, exact: _Scope) -> Op:
        given = dict(enumerate(twin.operands[kind(op) is Kind.BRANCH :]))
        if kind(op) is Kind.LOOP:
            given = {at: x for at, x in given.items() if buffers.is_invariant(twin, at)}
        integers = {at: value for at, value in given.items() if value.dtype.kind in "biu"}
        arguments = self._evaluator.those_known(*exact, integers)
        regions = tuple(
            self.block(region, flat, entering(flat, arguments))
            for region, flat in zip(op.regions, twin.regions, strict=True)
        )
        return dataclasses.replace(op, regions=regions)

    def _steered(self, op: Op, twin: Op, exact: _Scope, balanced: _Scope) -> Op:
        if kind(op) is Kind.PALLAS:
            op = _on_each_core(op, self._target.chip.cores_per_device)
            if op.regions not in self._vmem:
                self._vmem[op.regions] = footprint.total(footprint.vmem(op))
            op = op.with_attributes(vmem_bytes=self._vmem[op.regions])
        timer = steered.timer_of(op, self._target)
        wanted = {at: twin.operands[at] for at in timer.deciding}
        found = self._evaluator.those_known(*exact, wanted)
        missing = {at: value for at, value in wanted.items() if at not in found}
        assumed = self._evaluator.those_known(*balanced, missing)
        if len(assumed) < len(missing):  # Then the histogram is not where the unknown comes in.
            assumed = {}
        tables = {steered.KNOWN.format(at): np.stack(x) for at, x in found.items()}
        tables |= {steered.ASSUMED.format(at): np.stack(x) for at, x in assumed.items()}
        op = op.with_attributes(deciding=timer.deciding, **tables)
        if not missing and not timer.needs_data and not is_offloaded(op):
            return op
        return op.with_attributes(
            parts=(next(self._numbers),), reports_scalars=int(timer.needs_data)
        )


def _with_balanced_histograms(block: Block, known: Known) -> Block:
    """Each histogram of unknown indices is replaced with one of uniformly random ones.

    Exactly equal counts would not do: they would end on tiles' edges, which real ones never do.
    """
    knowable, ops = set(known), []
    for op in block.ops:
        if op.get("is_histogram") and op.operands[1] not in knowable:
            bins = op.result.size
            counts = np.random.default_rng(0).multinomial(op.operands[2].size, [1 / bins] * bins)
            op = Op("constant", (), op.results, {"value": counts.astype(op.result.dtype)})
        ops.append(op)
        if knowable.issuperset(op.operands):
            knowable.update(op.results)
    return block.with_ops(ops)


def _on_each_core(call: Op, cores: int) -> Op:
    """A kernel that keeps state in its tables counts on each core having its own copy of them.

    Paged attention does, in its megacore modes. Its parallel axis has one step for each core.
    """
    axes = list(zip(call["semantics"], call["grid"], strict=False))
    if cores == 1 or "core_parallel" in call["semantics"] or ("parallel", cores) not in axes:
        return call
    signature = Signature(call)
    roots = dataflow.Dataflow(call, signature).roots
    stored = {x for op in call.body.walk() if op.name == "store" for x in roots[op.operands[1]]}
    if not any(x.space is Space.SMEM for x in stored & set(signature.refs[: signature.inputs])):
        return call
    semantics = list(call["semantics"])
    semantics[axes.index(("parallel", cores))] = "core_parallel"
    return call.with_attributes(semantics=tuple(semantics))
