"""Plans a collective as phases along the axes of its group.

A plan speaks of ranks (places in a replica group), and all of an op's groups share one. So every
group adds its numbers in the same order, and replicas stay identical to the bit.
"""

import dataclasses
import math
from typing import Literal

import numpy as np

from chip_worker.hardware import Slice
from chip_worker.ir.dtypes import Array

# Below this, a payload's time is mostly latency, and splitting it would only add messages.
SPLIT_BYTES = 256 << 10

Kind = Literal["reduce", "gather"]

KINDS: dict[str, tuple[Kind, ...]] = {
    "reduce_scatter": ("reduce",),
    "all_gather": ("gather",),
    "all_reduce": ("reduce", "gather"),
}


@dataclasses.dataclass(frozen=True)
class Phase:
    """Along one axis, each block converges on its owner from both sides, or spreads from it."""

    kind: Kind
    axis: int  # An index into `Stream.axes`.
    tiebreak: int  # On a ring of even length, the direction that leads to the member opposite.


@dataclasses.dataclass(frozen=True)
class Axis:
    """A line or ring of a group's members. A direction along it is +1 or -1."""

    length: int
    is_ring: bool
    physical: int | None  # Its place in `Slice.device_grid`, or None for a ring in group order.

    @property
    def diameter(self) -> int:
        """The most steps from one member to another."""
        return self.length // 2 if self.is_ring else self.length - 1

    def reach(self, direction: int, tiebreak: int) -> int:
        """How many steps a block travels in a direction."""
        if self.is_ring and direction != tiebreak:
            return (self.length - 1) // 2
        return self.diameter

    def member(self, position: int) -> int | None:
        """Who is at a position that may lie past the ends."""
        if self.is_ring:
            return position % self.length
        return position if 0 <= position < self.length else None

    def blocks_sent(self, phase: Phase, direction: int) -> Array:
        """How many blocks each member sends to the next one in `direction`."""
        if self.is_ring:
            return np.full(self.length, self.reach(direction, phase.tiebreak))
        members_ahead = np.arange(self.length)[::-direction]
        if phase.kind == "reduce":
            return members_ahead
        return np.where(members_ahead > 0, self.length - members_ahead, 0)


@dataclasses.dataclass(frozen=True)
class Stream:
    """It takes a share of the payload through its phases.

    A share has a row for each member, and a block is the rows that travel together.
    """

    axes: tuple[Axis, ...]
    ranks: Array  # The group's ranks, arranged along `axes`.
    phases: tuple[Phase, ...]

    def rows_in_block(self, step: int) -> int:
        """A block spans the axes that are yet to be reduced, or have been gathered already."""
        kind = self.phases[step].kind
        others = self.phases[step + 1 :] if kind == "reduce" else self.phases[:step]
        return math.prod(self.axes[phase.axis].length for phase in others if phase.kind == kind)


def plan_collective(name: str, slice_: Slice, groups: Array, payload_bytes: int) -> list[Stream]:
    """Streams with equal shares, which run at once.

    `groups` holds device ids, a group to a row. The payload is the whole, unscattered array.
    """
    axes, ranks = arrange(slice_, groups)
    # A chip's two devices meet first and slices last, so the slowest network carries the least.
    first = [at for at, axis in enumerate(axes) if axis.physical == 0]
    last = [at for at, axis in enumerate(axes) if axis.physical == len(slice_.device_grid) - 1]
    middle = [at for at in range(len(axes)) if at not in first + last]
    rotations, tiebreaks = 1, [1]
    if payload_bytes >= SPLIT_BYTES:
        # Streams start on different axes and break ties both ways, to keep every link busy.
        rotations = max(len(middle), 1)
        if any(axis.is_ring and axis.length % 2 == 0 for axis in axes):
            tiebreaks = [1, -1]
    streams = []
    for start in range(rotations):
        order = middle[start:] + middle[:start]
        grid = _round_the_twist(slice_, axes, ranks, order[0]) if order else (axes, ranks)
        streams += [Stream(*grid, _phases(KINDS[name], first + order + last, x)) for x in tiebreaks]
    return streams


def _round_the_twist(
    slice_: Slice, axes: tuple[Axis, ...], ranks: Array, first: int
) -> tuple[tuple[Axis, ...], Array]:
    """The grid for a stream whose largest blocks go along the axis `first`.

    A short axis of a twisted torus closes only after twice its length. If a group has all of that
    ring, the stream uses it, and then has only half of a long axis left to cover.
    """
    short, side = min(slice_.topology), axes[first].length
    longs = [at + 1 for at, length in enumerate(slice_.topology) if length > short]
    spanned = [at for at, x in enumerate(axes) if x.physical in longs and x.length == 2 * short]
    is_short = side == short and axes[first].physical not in (*longs, None)
    if not (slice_.is_twisted and is_short and len(spanned) == len(longs)):
        return axes, ranks
    halved, beyond = spanned[-1], np.roll(ranks, -short, spanned)
    ring = np.concatenate([ranks, beyond], first).take(range(short), halved)
    changed = list(axes)
    changed[first] = Axis(2 * short, True, axes[first].physical)
    changed[halved] = Axis(short, False, axes[halved].physical)
    return tuple(changed), ring


def _phases(kinds: tuple[Kind, ...], order: list[int], tiebreak: int) -> tuple[Phase, ...]:
    """Gathering retraces the axes along which a payload is reduced."""
    orders = {"reduce": order, "gather": order[::-1]}
    return tuple(Phase(kind, axis, tiebreak) for kind in kinds for axis in orders[kind])


def arrange(slice_: Slice, groups: Array) -> tuple[tuple[Axis, ...], Array]:
    """The axes of the groups, and their ranks along those: a grid, or else one ring."""
    if grid := _as_grid(slice_, groups):
        return grid
    size = groups.shape[1]
    return (Axis(size, size > 2, None),), np.arange(size)


def _as_grid(slice_: Slice, groups: Array) -> tuple[tuple[Axis, ...], Array] | None:
    """The axes and arrangement that make every group a sub-grid of the pod, if there are any."""
    positions = slice_.device_position(groups)
    lengths = {at: len(np.unique(along[0])) for at, along in enumerate(positions)}
    lengths = {at: length for at, length in lengths.items() if length > 1}
    if not lengths or math.prod(lengths.values()) != groups.shape[1]:
        return None
    ranks = np.lexsort([positions[at][0] for at in reversed(lengths)]).reshape(*lengths.values())

    axes = []
    for physical, along in enumerate(positions):
        arranged = along[:, ranks]
        for dimension, other in enumerate(lengths, start=1):
            steps = np.diff(arranged, axis=dimension)
            if other != physical and steps.any():
                return None
            if other == physical:
                # Members spaced evenly all round an axis that wraps form a ring.
                spans_axis = (np.abs(steps) * lengths[other] == slice_.device_grid[other]).all()
                is_ring = slice_.grid_wraps[other] and lengths[other] > 2 and bool(spans_axis)
                axes.append(Axis(lengths[other], is_ring, other))
    return tuple(axes), ranks
