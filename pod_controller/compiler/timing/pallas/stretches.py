"""A kernel's regions, cut at each branch, loop and event into stretches of a fixed cost."""

from chip_worker.hardware import Chip
from chip_worker.ir.program import Block, Op
from pod_controller.compiler.analysis.pallas.outline import EVENTS, Outline
from pod_controller.compiler.cost import pallas
from pod_controller.compiler.cost.work import Work


class Stretches:
    """Attributes:
    work: Of each, by its number.
    ending_at: The number of the one that ends with an op, or with its block.
    """

    def __init__(self, outline: Outline, chip: Chip) -> None:
        self.work: list[Work] = []
        self.ending_at: dict[Op | Block, int] = {}
        self._chip = chip
        self._weights = pallas.transposed_by_mxu(outline.all_ops)
        self._cut(outline.call.body)

    def _cut(self, block: Block) -> None:
        ops: list[Op] = []
        for op in block.ops:
            if not op.regions:
                ops.append(op)
            if op.regions or op.name in EVENTS:
                self._end(op, ops)
                ops = []
            for region in op.regions:
                self._cut(region)
        self._end(block, ops)

    def _end(self, end: Op | Block, ops: list[Op]) -> None:
        if (work := pallas.stretch_work(ops, self._weights, self._chip)).seconds:
            self.ending_at[end] = len(self.work)
            self.work.append(work)

    def seconds_within(self, block: Block) -> float:
        """Of all that it holds, once each."""
        ends = [block, *block.walk(), *(region for op in block.walk() for region in op.regions)]
        return sum(self.work[self.ending_at[end]].seconds for end in ends if end in self.ending_at)
