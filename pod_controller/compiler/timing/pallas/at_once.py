"""Follows all of a grid's steps at once: each scalar is an array, with an element for each step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Block, Op, Value
from chip_worker.mosaic import dataflow, vectors
from pod_controller.compiler.analysis.pallas.outline import EVENTS, Outline
from pod_controller.compiler.timing.pallas.course import Course
from pod_controller.compiler.timing.pallas.stretches import Stretches

_STEPS_FOR_AN_OP = 4  # NumPy follows about so many steps in the time of one of Python's own ops.


def can_follow(outline: Outline, block: Block) -> bool:
    """No step may depend on an earlier one, and no iteration of a loop differ from the others."""
    for op in block.walk():
        if op.name in (*EVENTS, "while") or (op.name == "store" and op in outline.ops):
            return False
        if op.name == "for" and not outline.needed.isdisjoint(op.body.parameters + op.results):
            return False
        if op in outline.ops and op in outline.flow.from_data:
            return False
    return True


class Steps:
    def __init__(
        self, outline: Outline, memory: Array, sides: Sequence[int], kept: Sequence[int], place: int
    ) -> None:
        """It follows the first `kept` places along each of the grid's `sides`, on one partition."""
        self._outline = outline
        self._memory = memory
        self._sides = sides
        self._kept = tuple(kept)
        self._partition = place
        self._ids = np.indices(kept, np.int32, sparse=True)
        self._values: dict[Value, Any] = dict(outline.addresses)

    def starts(self, index_map: Block) -> list[Array]:
        self._values.update(zip(index_map.parameters, self._ids, strict=False))
        self._follow(index_map, np.array(1), {})
        return [self._values[value] for value in index_map.results]

    def course(self, stretches: Stretches) -> Course:
        body = self._outline.call.body
        self._values.update(zip(body.parameters, self._ids, strict=False))
        times: dict[Op | Block, Array] = {}
        self._follow(body, np.array(1), times)
        steps = math.prod(self._kept)
        busy, counts = np.zeros(()), np.zeros(len(stretches.work))
        for end, number in stretches.ending_at.items():
            busy = busy + times[end] * stretches.work[number].seconds
            counts[number] = times[end].sum() * (steps // times[end].size)
        return Course(busy, counts, effort=steps / _STEPS_FOR_AN_OP)

    def _follow(self, block: Block, weight: Array, times: dict[Op | Block, Array]) -> None:
        """The block runs `weight` times in each step. `times` gains that for it and its ops."""
        times[block] = weight
        for op in block.ops:
            if op.regions:
                times[op] = weight
                self._control_flow(op, weight, times)
            elif op in self._outline.ops:
                self._values[op.result] = self._scalar(op)

    def _control_flow(self, op: Op, weight: Array, times: dict[Op | Block, Array]) -> None:
        shares: list[Any] = [1]
        if op.name == "for":
            start, stop, step = (self._values[x].astype(np.int64) for x in op.operands[:3])
            shares = [np.maximum(-((start - stop) // np.maximum(step, 1)), 0)]
        elif op.name == "if":
            shares = [self._values[op.operands[0]], ~self._values[op.operands[0]]]
        for region, share in zip(op.regions, shares, strict=True):
            self._follow(region, np.asarray(weight * share), times)
        for at, result in enumerate(op.results):
            if result in self._outline.needed:
                given = [self._values[region.results[at]] for region in op.regions]
                self._values[result] = np.where(shares[0], given[0], given[-1])

    def _scalar(self, op: Op) -> Any:
        if op.name in ("load", "ref_slice"):
            terms = self._outline.address_terms(op)
            address = sum(self._values[value] * stride for value, stride in terms)
            if op.name == "ref_slice":
                return address
            return np.asarray(self._memory.take(address, mode="clip")).astype(op.result.dtype)
        operands = [self._values[value] for value in op.operands]
        if op.name in dataflow.REF_VIEWS:
            return operands[0]
        if op.name == "ref_select":
            return np.where(*operands)
        if op.name == "allocate":
            return self._outline.addresses[op.result]
        if op.name == "grid_side":
            return np.int32(self._sides[op["axis"]])
        if op.name in ("core_id", "device_id"):
            return np.int32(self._partition if op.name == "device_id" else 0)
        return vectors.prepare(op)(*operands)
