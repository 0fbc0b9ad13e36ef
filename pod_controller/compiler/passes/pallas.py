"""Gives each Pallas kernel its VMEM, and the values of the tables that steer it.

Those that follow from constants are computed now. A kernel that has others becomes a part of its
own, as a branch that depends on data does, and chips report what decided its course.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from chip_worker.ir.program import Block, Op, Space
from chip_worker.ir.traits import Kind
from chip_worker.mosaic import dataflow
from chip_worker.mosaic.signature import Signature
from chip_worker.ops import inlining, is_control_flow, kind
from pod_controller.compiler.analysis import buffers
from pod_controller.compiler.analysis.pallas import footprint
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.small_values.values import Evaluator, Known, entering
from pod_controller.compiler.timing import pallas

_WORK = 1 << 30  # In the units of `Evaluator`: about a second.


def has_kernels(op: Op) -> bool:
    return any(kind(each) is Kind.PALLAS for each in op.walk())


def find_tables(main: Block, target: Target) -> Block:
    if not any(map(has_kernels, main.ops)):
        return main
    taken = [number for op in main.walk() for number in op.get("parts", ())]
    finder = _Finder(target, itertools.count(1 + max(taken, default=0)))
    return finder.block(main, inlining.inline(main), {})


class _Finder:
    def __init__(self, target: Target, numbers: Iterator[int]) -> None:
        self._target = target
        self._numbers = numbers
        self._evaluator = Evaluator(target.partitions, target.chip.vmem_bytes)
        self._evaluator.work_left = _WORK
        self._vmem: dict[tuple[Block, ...], int] = {}

    def block(self, block: Block, inlined: Block, known: Known) -> Block:
        """Values are computed in `inlined`, which has the same kernels in the same order."""
        twins = filter(has_kernels, inlined.ops)
        ops = []
        for op in block.ops:
            if kind(op) is Kind.PALLAS:
                op = self._kernel(op, next(twins), inlined, known)
            elif is_control_flow(op) and has_kernels(op):
                op = self._control_flow(op, next(twins), inlined, known)
            ops.append(op)
        return block.with_ops(ops)

    def _control_flow(self, op: Op, twin: Op, inlined: Block, known: Known) -> Op:
        given = dict(enumerate(twin.operands[kind(op) is Kind.BRANCH :]))
        if kind(op) is Kind.LOOP:
            given = {at: x for at, x in given.items() if buffers.is_invariant(twin, at)}
        integers = {at: value for at, value in given.items() if value.dtype.kind in "biu"}
        arguments = self._evaluator.those_known(inlined, known, integers)
        regions = tuple(
            self.block(region, flat, entering(flat, arguments))
            for region, flat in zip(op.regions, twin.regions, strict=True)
        )
        return dataclasses.replace(op, regions=regions)

    def _kernel(self, call: Op, twin: Op, inlined: Block, known: Known) -> Op:
        call = _on_each_core(call, self._target.chip.cores_per_device)
        outline = pallas.timer_of(call, self._target).outline
        wanted = {at: twin.operands[at] for at in outline.deciding}
        found = self._evaluator.those_known(inlined, known, wanted)
        if call.regions not in self._vmem:
            self._vmem[call.regions] = footprint.total(footprint.vmem(call))
        call = call.with_attributes(
            vmem_bytes=self._vmem[call.regions],
            deciding=outline.deciding,
            **{pallas.table_name(at): np.stack(copies) for at, copies in found.items()},
        )
        if len(found) == len(wanted) and not outline.needs_data:
            return call
        return call.with_attributes(
            parts=(next(self._numbers),), reports_scalars=int(outline.needs_data)
        )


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
