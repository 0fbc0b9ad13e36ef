"""Counts the parts of a program that run, as a chip does, and assumes the rest."""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from chip_worker.ir.program import Block, Op
from chip_worker.ir.traits import Kind
from chip_worker.ops import is_steered, kind
from pod_controller.compiler.analysis.buffers import is_invariant
from pod_controller.compiler.small_values.values import Copies, Evaluator, Known, Unknown, entering
from pod_controller.compiler.timing import pallas, steered
from pod_proto.compiler_pb2 import Part


@dataclasses.dataclass
class Tally:
    """How often each part runs, by its number, and what had to be assumed for that."""

    counts: dict[int, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    assumptions: dict[str, None] = dataclasses.field(default_factory=dict)
    # Of steered ops: the part, those of its deciding operands that are known, and how often.
    kernel_calls: list[tuple[int, pallas.Tables, float]] = dataclasses.field(default_factory=list)

    def add(self, other: "Tally", times: float = 1) -> None:
        for part, count in other.counts.items():
            self.counts[part] += times * count
        self.assumptions |= other.assumptions
        self.kernel_calls += [(part, x, times * count) for part, x, count in other.kernel_calls]


def follow(main: Block, known: Known, evaluator: Evaluator, parts: Sequence[Part]) -> Tally:
    return _Follower(evaluator, parts).block(main, known) if len(parts) > 1 else Tally()


def _depends_on_data(op: Op) -> bool:
    return any("parts" in each.attributes for each in op.walk())


class _Follower:
    def __init__(self, evaluator: Evaluator, parts: Sequence[Part]) -> None:
        self._evaluator = evaluator
        self._needs = evaluator.needs
        self._parts = parts
        self._controls: dict[Block, list[Op]] = {}

    def block(self, block: Block, known: Known) -> Tally:
        tally = Tally()
        for op in self._controls_of(block):
            rules = {Kind.BRANCH: self._case, Kind.LOOP: self._loop}
            tally.add(rules.get(kind(op), self._steered)(op, block, known))
        return tally

    def _steered(self, call: Op, block: Block, known: Known) -> Tally:
        (part,), wanted = call["parts"], {at: call.operands[at] for at in call["deciding"]}
        found = self._evaluator.those_known(block, known, wanted)
        tally = Tally()
        tally.counts[part] = 1
        tally.kernel_calls.append((part, {**steered.tables_of(call), **found}, 1))
        if len(tally.kernel_calls[0][1]) < len(wanted) or call["reports_scalars"]:
            tally.assumptions[self._parts[part].assumption] = None
        return tally

    def _case(self, case: Op, block: Block, known: Known) -> Tally:
        shares = None
        with contextlib.suppress(Unknown):
            taken = self._evaluator.branch(case, block, known)
            shares = [float(at == taken) for at in range(len(case.regions))]
        wanted = {at: case.operands[1 + at] for at in self._deciding_within(case)}
        return self._repeated(case, self._evaluator.those_known(block, known, wanted), shares)

    def _loop(self, loop: Op, block: Block, known: Known) -> Tally:
        deciding = self._deciding_within(loop)
        wanted = {at: loop.operands[at] for at in self._deciding_operands(loop)}
        state = self._evaluator.those_known(block, known, wanted)
        constant = {at: copies for at, copies in state.items() if is_invariant(loop, at)}
        are_turns_alike = all(at in constant for at in deciding & state.keys())
        shares = None
        if "counting" in loop.attributes:
            with contextlib.suppress(Unknown):
                start, bound = (
                    self._evaluator.scalar(block, known, loop.operands[at])
                    for at in loop["counting"]
                )
                trips = max(0, bound - start)
                shares = [trips + 1.0, float(trips)]
        if not (are_turns_alike and (shares or "shares" in loop.attributes)):
            with contextlib.suppress(Unknown):
                return self._turn_by_turn(loop, state)
        return self._repeated(loop, constant, shares)

    def _turn_by_turn(self, loop: Op, first: dict[int, Copies]) -> Tally:
        carried = {}
        for at, copies in first.items():
            places = self._needs.carried(loop, frozenset([at]))
            if places is not None and places.issubset(first):
                carried[at] = copies
        tally, before = Tally(), None
        for state in self._evaluator.states(loop, carried):
            tally.add(self._region(loop, 0, state))
            if before is not None:
                tally.add(self._region(loop, 1, before))
            before = state
        return tally

    def _repeated(
        self, op: Op, arguments: dict[int, Copies], shares: Sequence[float] | None
    ) -> Tally:
        """Each region so many times, or else as often as the compiler found or assumed."""
        tally = Tally()
        if shares is None and "shares" in op.attributes:
            shares = op["shares"].tolist()
        elif shares is None:
            shares = [self._parts[number].assumed_share for number in op["parts"]]
            tally.assumptions[self._parts[op["parts"][0]].assumption] = None
        for at, share in enumerate(shares):
            if share:
                tally.add(self._region(op, at, arguments), share)
        return tally

    def _region(self, op: Op, at: int, arguments: dict[int, Copies]) -> Tally:
        tally = self.block(op.regions[at], entering(op.regions[at], arguments))
        if "parts" in op.attributes:
            tally.counts[op["parts"][at]] += 1
        return tally

    def _controls_of(self, block: Block) -> list[Op]:
        if block not in self._controls:
            self._controls[block] = list(filter(_depends_on_data, block.ops))
        return self._controls[block]

    def _deciding_within(self, op: Op) -> set[int]:
        """The parameters of an op's regions that may decide the loops and branches in those."""
        found = []
        for region in op.regions:
            parameters = self._needs.parameters(region)
            for inner in self._controls_of(region):
                found += [parameters[inner.operands[x]] for x in self._deciding_operands(inner)]
        return _joined(found)

    def _deciding_operands(self, op: Op) -> set[int]:
        if is_steered(op):
            return set(op["deciding"])
        within = self._deciding_within(op)
        if kind(op) is Kind.BRANCH:
            return {0, *(1 + at for at in within)}
        carried = (self._needs.carried(op, frozenset([at])) for at in within)
        return _joined(itertools.chain([self._needs.ending(op)], carried))


def _joined(sets: Iterable[frozenset[int] | None]) -> set[int]:
    """What can never be known is left out."""
    return {at for places in sets for at in places or ()}
