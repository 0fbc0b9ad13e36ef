"""One device's part in one occurrence of a collective: it expands the plan into messages."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from chip_worker import dtypes
from chip_worker.dtypes import Array
from chip_worker.network.links import Router
from chip_worker.network.mailbox import Label
from chip_worker.network.plan import Phase, Plan
from chip_worker.program import Shape

Combine = Callable[..., object]  # It takes two arrays and `out`, as a ufunc does.

_DIRECTIONS = (1, -1)


@dataclasses.dataclass(frozen=True)
class Exchange:
    router: Router
    device: int
    run: int
    site: int
    occurrence: int

    def send(self, receiver: int, step: int, array: Array) -> None:
        label = Label(self.run, self.site, self.occurrence, step, self.device, receiver)
        self.router.send(label, dtypes.as_bytes(array), 0, array.nbytes)

    def receive(self, sender: int, step: int, dtype: dtypes.DType, shape: Shape) -> Array:
        return self.borrow(sender, step, dtype, shape).copy()

    def empty(self, shape: Shape, dtype: dtypes.DType) -> Array:
        """For an array that will be sent."""
        return self.router.arena.empty(shape, dtype)

    def borrow(self, sender: int, step: int, dtype: dtypes.DType, shape: Shape) -> Array:
        """The message where it lies, which may be the sender's memory: use it and let it go."""
        label = Label(self.run, self.site, self.occurrence, step, sender, self.device)
        return dtypes.from_bytes(self.router.mailboxes[self.device].take(label), dtype, shape)


@dataclasses.dataclass(frozen=True)
class _Move:
    """A block that goes to a neighbour, or comes from one."""

    neighbour: int
    step: int
    block: int


@dataclasses.dataclass(frozen=True)
class _Round:
    sends: list[_Move]
    receives: list[_Move]


@dataclasses.dataclass(frozen=True)
class Stream:
    """Its share has a row for each member, in an order that makes every block contiguous."""

    columns: slice  # Its part of what each member owns.
    ranks: Array  # Of each row.
    own_row: int
    phases: list[tuple[Phase, list[_Round]]]

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)


class Part:
    """The rounds that one member of a group goes through, for each phase of each stream."""

    def __init__(self, plan: Plan, group: Array, device: int, width: int) -> None:
        """Each member owns `width` elements of the payload."""
        self._plan = plan
        self._members = group[plan.ranks]
        self._place: list[int] = np.argwhere(self._members == device)[0].tolist()
        self.streams: list[Stream] = []
        steps, (least, more) = itertools.count(), divmod(width, len(plan.streams))
        for at, phases in enumerate(plan.streams):
            start, end = (count * least + min(count, more) for count in (at, at + 1))
            order = [phase.axis for phase in phases[: len(plan.axes)]]
            ranks = plan.ranks.transpose(order if phases[0].kind == "reduce" else order[::-1])
            own_row = group[ranks.ravel()].tolist().index(device)
            rounds = [(phase, list(self._expand(phase, steps))) for phase in phases]
            self.streams.append(Stream(slice(start, end), ranks.ravel(), own_row, rounds))

    def _expand(self, phase: Phase, steps: Iterator[int]) -> Iterator[_Round]:
        axis, here = self._plan.axes[phase.axis], self._place[phase.axis]
        along: Any = (*self._place[: phase.axis], slice(None), *self._place[phase.axis + 1 :])
        devices = self._members[along].tolist()

        def block_sent(sender: int, direction: int, distance: int) -> int | None:
            # Reducing, the block of the owner that far ahead. Gathering, one from behind.
            offset = distance if phase.kind == "reduce" else 1 - distance
            return axis.member(sender + direction * offset)

        distances = range(1, axis.reach(phase.lean, phase.lean) + 1)
        for distance in reversed(distances) if phase.kind == "reduce" else distances:
            moves = _Round([], [])
            for direction in _DIRECTIONS:
                step = next(steps)
                if distance > axis.reach(direction, phase.lean):
                    continue
                for chosen, sender, other in (
                    (moves.sends, here, here + direction),
                    (moves.receives, here - direction, here - direction),
                ):
                    neighbour, block = axis.member(other), block_sent(sender, direction, distance)
                    if neighbour is not None and block is not None:
                        chosen.append(_Move(devices[neighbour], step, block))
            yield moves

    def run(
        self,
        exchange: Exchange,
        sources: list[Array],
        targets: list[Array],
        combine: Combine | None = None,
    ) -> None:
        """Each stream reads a source and fills a target. Either has all rows, or one's own."""
        # Each stream sends and then gives way, so all are under way before any of them waits.
        running = [
            self._follow(exchange, *each, combine)
            for each in zip(self.streams, sources, targets, strict=True)
        ]
        for _ in itertools.zip_longest(*running):
            pass

    def _follow(
        self,
        exchange: Exchange,
        stream: Stream,
        share: Array,
        target: Array,
        combine: Combine | None,
    ) -> Iterator[None]:
        """Takes a share through a stream's phases, pausing after each round's sends."""
        reducing = self._plan.axes if combine else ()
        for phase, rounds in stream.phases[: len(reducing)]:
            assert combine
            length = self._plan.axes[phase.axis].length
            blocks = list(share.reshape(length, len(share) // length, stream.width))
            shape, dtype = blocks[0].shape, share.dtype
            for moves in rounds:
                for move in moves.sends:
                    exchange.send(move.neighbour, move.step, blocks[move.block])
                yield
                for move in moves.receives:
                    own, blocks[move.block] = blocks[move.block], exchange.empty(shape, dtype)
                    theirs = exchange.borrow(move.neighbour, move.step, dtype, shape)
                    combine(theirs, own, out=blocks[move.block])
            share = blocks[self._place[phase.axis]]
        target[stream.own_row % len(target)] = share[0]
        held = 1
        for phase, rounds in stream.phases[len(reducing) :]:
            length, shape = self._plan.axes[phase.axis].length, (held, stream.width)
            held *= length
            first = stream.own_row - stream.own_row % held
            places = target[first : first + held].reshape(length, *shape)
            for moves in rounds:
                for move in moves.sends:
                    exchange.send(move.neighbour, move.step, places[move.block])
                yield
                for move in moves.receives:
                    places[move.block] = exchange.borrow(
                        move.neighbour, move.step, target.dtype, shape
                    )
