"""Where in the scratchpad each of a kernel's buffers lies, and in which type it is kept."""

import math

import numpy as np

from chip_worker.ir import dtypes, layouts
from chip_worker.ir.dtypes import Array, DType
from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.mosaic import dataflow, refs, words
from chip_worker.mosaic.dataflow import Dataflow
from chip_worker.mosaic.refs import Ref
from chip_worker.mosaic.signature import Signature
from chip_worker.scratchpad import Scratchpad

_ALIGNMENT = 64


class Placement:
    def __init__(self, call: Op, signature: Signature, flow: Dataflow) -> None:
        self._parts: dict[Value, DType] = {}
        for op in dataflow.inner_ops(call):
            if op.name == "ref_bitcast":
                for root in flow.roots[op.result]:
                    self._parts[root] = min(self._part(root), op.result.dtype, key=dtypes.bits)
        self._offsets: dict[Value, int] = {}
        blocks = [window.block for window in signature.windows]
        end = 0
        for root in (*blocks, *signature.scratch):
            end = self._place(root, end)
        self._core_bytes = self._place_allocations(call.body, end)
        roots = dict.fromkeys((*signature.refs, *self._offsets))
        self._numbers = {root: number for number, root in enumerate(roots)}

    def _part(self, root: Value) -> DType:
        return self._parts.get(root, root.dtype)

    def _place(self, root: Value, offset: int) -> int:
        self._offsets[root] = offset
        if root.space is not Space.VMEM:
            return offset
        size = math.prod(refs.stored_shape(root, self._part(root))) * self._part(root).itemsize
        return offset + layouts.round_up(size, _ALIGNMENT)

    def _place_allocations(self, block: Block, offset: int) -> int:
        """Each lasts as long as its block, so they form a stack. Returns its greatest height."""
        highest = offset
        for op in block.ops:
            if op.name == "allocate":
                offset = self._place(op.result, offset)
            inside = (self._place_allocations(region, offset) for region in op.regions)
            highest = max(highest, offset, *inside)
        return highest

    def own_roots(self, core: int, scratchpad: Scratchpad) -> dict[Value, Ref]:
        """What each core has to itself."""
        roots = {}
        for root, offset in self._offsets.items():
            part = self._part(root)
            shape = refs.stored_shape(root, part)
            if root.space is Space.VMEM:
                stored = scratchpad.buffer(core * self._core_bytes + offset, part, shape)
            else:
                stored = np.empty(shape, part)
            roots[root] = refs.root_ref(self._numbers[root], root, stored)
        return roots

    def in_place(self, root: Value, array: Array) -> Ref:
        """A ref to a contiguous array, or to a copy if the kernel views it as a narrower type."""
        if dtypes.bits(self._part(root)) < dtypes.bits(root.dtype):
            array = np.ascontiguousarray(words.bitcast(array, self._part(root)))
        return refs.root_ref(self._numbers[root], root, array)
