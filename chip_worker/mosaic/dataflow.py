"""Facts about a kernel that both a chip and the cost model need."""

from collections.abc import Iterator

from chip_worker.ir.program import Op, Space, Value
from chip_worker.mosaic.signature import Signature, by_role

REF_VIEWS = ("ref_bitcast", "ref_pad", "ref_reshape", "ref_slice", "ref_squeeze")


def inner_ops(call: Op) -> Iterator[Op]:
    for region in call.regions:
        yield from region.walk()


def passed_on(op: Op) -> Iterator[tuple[Value, Value]]:
    """For control flow: each result or parameter, with each value that it may be."""
    if op.name == "for":
        carried = op.body.parameters[1:]
        for given in (op.operands[3:], op.body.results):
            yield from zip(carried, given, strict=True)
        yield from zip(op.results, carried, strict=True)
    elif op.name == "while":
        for given in (op.operands, op.body.results):
            yield from zip(op.condition.parameters, given, strict=True)
        for taken in (op.body.parameters, op.results):
            yield from zip(taken, op.condition.results[1:], strict=True)
    else:
        for region in op.regions:
            yield from zip(op.results, region.results, strict=True)


class Dataflow:
    """A root is a ref that is no view of another: a parameter of the body, or an allocation.

    Attributes:
        roots: Those that each ref may be a view of.
        tables: The roots in SMEM whose contents follow from whole operands and scalar ops alone.
        from_data: The ops that make a scalar out of anything else.
    """

    def __init__(self, call: Op, signature: Signature) -> None:
        self.roots = {ref: frozenset([ref]) for ref in signature.refs}
        for window in signature.windows:
            tables = window.index_map.parameters[len(signature.grid) :]
            self.roots |= zip(tables, map(self.roots.__getitem__, signature.refs), strict=False)
        for op in (op for region in call.regions for op in region.ops):
            self._follow(op)
        ops = list(inner_ops(call))
        starts = [by_role(op, op.operands) for op in ops if op.name == "dma_start"]
        self.dma_targets = {root for start in starts for root in self.roots[start["target"]]}
        moving = {window.block for window in signature.windows if not window.is_whole}
        on_scalars = {ref for ref in self.roots if ref.space is Space.SMEM}
        self.tables = {x for x in on_scalars if x in self.roots[x]} - moving - self.dma_targets
        self.from_data = set(filter(self._is_from_data, ops))

    def _follow(self, op: Op) -> None:
        if op.name in ("allocate", "barrier"):
            self.roots[op.result] = frozenset([op.result])
        elif op.name in REF_VIEWS:
            self.roots[op.result] = self.roots[op.operands[0]]
        elif op.name == "ref_select":
            self.roots[op.result] = self.roots[op.operands[1]] | self.roots[op.operands[2]]
        elif op.regions:
            for region in op.regions:
                self._pass_on(op)
                for inner in region.ops:
                    self._follow(inner)
            self._pass_on(op)

    def _pass_on(self, op: Op) -> None:
        for taken, given in passed_on(op):
            if given in self.roots:
                self.roots[taken] = self.roots.get(taken, frozenset()) | self.roots[given]

    def _is_from_data(self, op: Op) -> bool:
        if op.regions or len(op.results) != 1 or op.result.shape or op.result in self.roots:
            return False
        if op.name == "load":
            return not self.roots[op.operands[0]] <= self.tables
        return op.name == "semaphore_read" or any(value.shape for value in op.operands)
