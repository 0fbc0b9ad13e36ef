"""Which operands each result is made from. That tells a counter from the data beside it."""

from collections.abc import Iterable, Sequence

from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind, traits
from pod_controller.compiler.small_values import collectives

# Places among an op's operands or a block's parameters. None stands for what is never known.
Places = frozenset[int] | None

_MOST_ELEMENTS = 1 << 20  # Of what is made on the way, such as the indices behind a mask.


def _union(sets: Iterable[Places]) -> Places:
    found: set[int] = set()
    for each in sets:
        if each is None:
            return None
        found |= each
    return frozenset(found)


def _has_value(op: Op) -> bool:
    if kind(op) is Kind.COLLECTIVE:
        return op.name in collectives.KNOWN
    return traits(op).rule is not None and kind(op) not in (Kind.EXCHANGE, Kind.OPAQUE)


class Needs:
    """It remembers its answers, which are the same for every execution."""

    def __init__(self) -> None:
        self._operands: dict[Op, Sequence[Places]] = {}
        self._parameters: dict[Block, dict[Value, Places]] = {}

    def operands(self, op: Op) -> Sequence[Places]:
        """For each of the op's results."""
        if op not in self._operands:
            pairs = zip(op.results, self._by_kind(op), strict=True)
            self._operands[op] = [x if y.size <= _MOST_ELEMENTS else None for y, x in pairs]
        return self._operands[op]

    def parameters(self, block: Block) -> dict[Value, Places]:
        """For each of the block's values."""
        if block not in self._parameters:
            found: dict[Value, Places] = {
                value: frozenset([at]) if value.size <= _MOST_ELEMENTS else None
                for at, value in enumerate(block.parameters)
            }
            for op in block.ops:
                for result, places in zip(op.results, self.operands(op), strict=True):
                    before = [None] if places is None else (found[op.operands[x]] for x in places)
                    found[result] = _union(before)
            self._parameters[block] = found
        return self._parameters[block]

    def carried(self, loop: Op, places: Places) -> Places:
        """What each iteration has to pass on for a loop to have these places of its state."""
        following = self._results(loop.body)
        while places is not None:
            wider = _union([places, *(following[at] for at in places)])
            if wider == places:
                break
            places = wider
        return places

    def ending(self, loop: Op) -> Places:
        """What a loop has to carry to know when it ends."""
        return self.carried(loop, self._results(loop.condition)[0])

    def _results(self, block: Block) -> list[Places]:
        found = self.parameters(block)
        return [found[value] for value in block.results]

    def _by_kind(self, op: Op) -> Sequence[Places]:
        places = range(len(op.results))
        if not _has_value(op) or all(value.size > _MOST_ELEMENTS for value in op.results):
            return [None for _ in places]
        if kind(op) is Kind.COLLECTIVE and op.name != "all_to_all":
            return [frozenset([at]) for at in places]
        if kind(op) is Kind.KERNEL:
            return self._results(op.body)
        if kind(op) is Kind.LOOP:
            ending = self.ending(op)
            return [_union([ending, self.carried(op, frozenset([at]))]) for at in places]
        if kind(op) is Kind.BRANCH:
            inside = map(_union, zip(*map(self._results, op.regions), strict=True))
            # The first operand is the branch's number, and the rest are its parameters.
            return [x if x is None else frozenset([0, *(1 + at for at in x)]) for x in inside]
        return [frozenset(range(len(op.operands))) for _ in places]
