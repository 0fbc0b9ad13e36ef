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

Combine = Callable[[Array, Array], Array]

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
        self.router.send(label, dtypes.as_bytes(array))

    def receive(self, sender: int, step: int, dtype: dtypes.DType, shape: Shape) -> Array:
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


class Part:
    """The rounds that one member of a group goes through, for each phase of each stream."""

    def __init__(self, plan: Plan, group: Array, device: int) -> None:
        self._plan = plan
        self._members = group[plan.ranks]
        self._place: list[int] = np.argwhere(self._members == device)[0].tolist()
        steps = itertools.count()
        self._streams = [
            [(phase, list(self._expand(phase, steps))) for phase in stream]
            for stream in plan.streams
        ]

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

    def run(self, exchange: Exchange, rows: Array, combine: Combine | None) -> Array:
        """Takes and returns rows by rank: all of the group's, or this member's alone."""
        plan = self._plan
        ones = (1,) * len(plan.axes)
        grid = rows[plan.ranks] if len(rows) > 1 else rows.reshape(*ones, rows.shape[1])
        shares = np.array_split(grid, len(self._streams), -1) if self._streams[1:] else [grid]
        # Each stream sends and then gives way, so all are under way before any of them waits.
        running = [self._stream(exchange, shares, at, combine) for at in range(len(shares))]
        for _ in itertools.zip_longest(*running):
            pass
        if shares[0].shape[:-1] == ones:
            return np.concatenate(shares, -1).reshape(1, rows.shape[1])
        result = np.empty((plan.ranks.size, rows.shape[1]), rows.dtype)
        start = 0
        for share in shares:
            result[plan.ranks, start : start + share.shape[-1]] = share
            start += share.shape[-1]
        return result

    def _stream(
        self, exchange: Exchange, shares: list[Array], at: int, combine: Combine | None
    ) -> Iterator[None]:
        """Takes `shares[at]` through a stream's phases, pausing after each round's sends."""
        for phase, rounds in self._streams[at]:
            share, here = shares[at], self._place[phase.axis]
            length = self._plan.axes[phase.axis].length
            before = (slice(None),) * phase.axis
            blocks = {here: share}
            if phase.kind == "reduce":
                blocks = {k: share[(*before, slice(k, k + 1))] for k in range(length)}
            shape = blocks[here].shape
            for moves in rounds:
                for move in moves.sends:
                    exchange.send(move.neighbour, move.step, blocks[move.block])
                yield
                for move in moves.receives:
                    block = exchange.receive(move.neighbour, move.step, share.dtype, shape)
                    if phase.kind == "reduce":
                        assert combine
                        block = combine(block, blocks[move.block])
                    blocks[move.block] = block
            if phase.kind == "reduce":
                shares[at] = blocks[here]
            else:
                shares[at] = np.concatenate([blocks[k] for k in range(length)], phase.axis)
