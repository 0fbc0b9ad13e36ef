"""One member's part in a collective: the plan, expanded into blocks to send and to receive.

All of them lie in one flat array. It has a share for each stream, and a share has a row for each
member, in an order that makes every block contiguous. The work is done in place: a block that has
been sent is written again only by a message that depends on its having been read.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.network.exchange import Exchange
from chip_worker.network.plan import Axis, Phase, Stream

Combine = Callable[..., object]  # It takes two arrays and `out`, as a ufunc does.

# The blocks that a member sends in a round of a phase, in a direction.
_Rule = Callable[[Phase, Axis, int, int, int], range]

_DIRECTIONS = (1, -1)

# A smaller block costs less than its message. Each link carries the same bytes either way.
_SWEPT_BYTES = 1 << 20


class Share(NamedTuple):
    columns: slice  # Its part of what each member owns.
    ranks: Array  # Of each row.
    own_row: int

    def rows(self, flat: Array) -> Array:
        start, stop, count = self.columns.start, self.columns.stop, len(self.ranks)
        return flat[count * start : count * stop].reshape(count, stop - start)

    def span(self, first: int, count: int) -> tuple[int, int]:
        """Where some of its rows are in the flat array."""
        width = self.columns.stop - self.columns.start
        start = len(self.ranks) * self.columns.start + first * width
        return start, start + count * width


class _Move(NamedTuple):
    action: str  # "send", or the kind of phase that it is received in.
    neighbour: int
    step: int
    span: tuple[int, int]


class _Round(NamedTuple):
    phase: Phase
    sends: list[_Move]
    receives: list[_Move]


class Part:
    def __init__(
        self, plan: Sequence[Stream], group: Array, device: int, width: int, itemsize: int
    ) -> None:
        """Each member owns `width` elements of the payload."""
        self.size = len(group) * width
        self.needs_copy = len(group) == 1  # Whether `run` can work only in place.
        self.shares: list[Share] = []
        self._device = device
        steps = itertools.count()
        least, more = divmod(width, len(plan))
        streams = []
        for at, stream in enumerate(plan):
            phases, members = stream.phases, group[stream.ranks]
            order = [phase.axis for phase in phases[: len(stream.axes)]]
            if phases[0].kind == "gather":
                order.reverse()
            ranks = stream.ranks.transpose(order).ravel()
            columns = slice(*(count * least + min(count, more) for count in (at, at + 1)))
            share = Share(columns, ranks, group[ranks].tolist().index(device))
            self.shares.append(share)
            rounds: list[_Round] = []
            for phase in phases:
                rows = math.prod(stream.axes[at].length for at in order[order.index(phase.axis) :])
                axis = stream.axes[phase.axis]
                block_bytes = rows // axis.length * least * itemsize
                sweeps = not axis.is_ring and axis.length > 2 and block_bytes < _SWEPT_BYTES
                self.needs_copy |= sweeps
                rule = _swept if sweeps else _pipelined
                rounds += self._expand(members, phase, axis, rule, share, rows, steps)
            streams.append(rounds)
        self._moves = list(_mark_untouched(_interleave(streams)))

    def _expand(
        self,
        members: Array,
        phase: Phase,
        axis: Axis,
        rule: _Rule,
        share: Share,
        rows: int,
        steps: Iterator[int],
    ) -> Iterator[_Round]:
        """The phase deals with the `rows` rows around one's own, in a block for each member."""
        place = np.argwhere(members == self._device)[0].tolist()
        here, first = place[phase.axis], share.own_row - share.own_row % rows
        along: Any = (*place[: phase.axis], slice(None), *place[phase.axis + 1 :])
        devices, height = members[along].tolist(), rows // axis.length
        for round_ in range(axis.diameter):
            moves = _Round(phase, [], [])
            for direction in _DIRECTIONS:
                step = next(steps)
                for chosen, action, sender, other in (
                    (moves.sends, "send", here, here + direction),
                    (moves.receives, phase.kind, here - direction, here - direction),
                ):
                    neighbour = axis.member(other)
                    blocks = rule(phase, axis, round_, sender, direction)
                    if neighbour is not None and blocks:
                        span = share.span(first + blocks.start * height, len(blocks) * height)
                        chosen.append(_Move(action, devices[neighbour], step, span))
            yield moves

    def run(self, exchange: Exchange, source: Array, work: Array, combine: Combine | None) -> None:
        """`source` is only read, unless it is `work` too."""
        for (action, neighbour, step, (start, stop)), is_untouched in self._moves:
            own = (source if is_untouched else work)[start:stop]
            if action == "send":
                exchange.send(neighbour, step, own)
            elif combine and action == "reduce":
                theirs = exchange.borrow(neighbour, step, own.dtype, own.shape)
                combine(theirs, own, out=work[start:stop])
            else:
                work[start:stop] = exchange.borrow(neighbour, step, own.dtype, own.shape)


def _pipelined(phase: Phase, axis: Axis, round_: int, sender: int, direction: int) -> range:
    """Reducing, the block of the farthest owner ahead goes first. Gathering, one's own does."""
    if phase.kind == "reduce":
        distance = axis.diameter - round_
        block = axis.member(sender + direction * distance)
    else:
        distance = round_ + 1
        block = axis.member(sender - direction * round_)
    if block is None or distance > axis.reach(direction, phase.tiebreak):
        return range(0)
    return range(block, block + 1)


def _swept(phase: Phase, axis: Axis, round_: int, sender: int, direction: int) -> range:
    """From each end of a line in turn, a member sends at once all that goes that way."""
    if sender != (round_ if direction > 0 else axis.length - 1 - round_):
        return range(0)
    if direction > 0:
        behind, ahead = range(sender + 1), range(sender + 1, axis.length)
    else:
        behind, ahead = range(sender, axis.length), range(sender)
    return ahead if phase.kind == "reduce" else behind


def _interleave(streams: list[list[_Round]]) -> Iterator[_Move]:
    """The moves of all streams, in an order of rounds that is the same for every member.

    Streams that need the same axis wait for each other, so that their blocks share a message.
    """
    while streams := [rounds for rounds in streams if rounds]:
        lead = max(streams, key=len)[0].phase
        together: list[list[_Round]] = []
        others: list[list[_Round]] = []
        for rounds in streams:
            is_alike = (rounds[0].phase.kind, rounds[0].phase.axis) == (lead.kind, lead.axis)
            (together if is_alike else others).append(rounds)
        yield from (move for rounds in together for move in rounds[0].sends)
        yield from (move for rounds in together for move in rounds[0].receives)
        streams = [rounds[1:] for rounds in together] + others  # So that these lead in a tie.


def _mark_untouched(moves: Iterator[_Move]) -> Iterator[tuple[_Move, bool]]:
    """Whether each move's block is still as it was given. Unless swept, all of it is or none."""
    written: list[tuple[int, int]] = []
    for move in moves:
        start, stop = move.span
        yield move, not any(low < stop and start < high for low, high in written)
        if move.action != "send":
            written.append(move.span)
