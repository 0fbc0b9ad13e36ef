"""How the layouts of an op's operands and results bear on each other.

What matters most is which dimension lies in the lanes, and then which in the sublanes. Dimensions
of length 1 may stand anywhere.
"""

import enum
import functools
from collections.abc import Iterable, Iterator, Sequence

from chip_worker.ir.layouts import LANES, SUBLANES, Layout
from chip_worker.ir.program import Op, Shape, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind
from chip_worker.ops.mxu import dot_axes


class Change(enum.Enum):
    """What it takes to turn one layout into another."""

    NONE = ""
    TILES = "tiles"  # A reshape regroups whole tiles, which a matmul can do as it goes.
    ROWS = "rows"  # Whole rows of lanes move, as fast as HBM goes.
    LANES = "lanes"  # Elements change lanes, which takes the transpose unit.


def ordered(shape: Shape, layout: Iterable[int]) -> Layout:
    return tuple(axis for axis in layout if shape[axis] != 1)


def completed(shape: Shape, minor: Iterable[int]) -> Layout:
    """A layout that starts with these dimensions. The rest follow row-major, those of 1 last."""
    minor = ordered(shape, minor)
    rest = [axis for axis in reversed(range(len(shape))) if axis not in minor]
    return (*minor, *sorted(rest, key=lambda axis: shape[axis] == 1))


def change(shape: Shape, old: Sequence[int], new: Sequence[int]) -> Change:
    old, new = ordered(shape, old), ordered(shape, new)
    if old == new:
        return Change.NONE
    return Change.ROWS if old[0] == new[0] else Change.LANES


def turns_tiles(shape: Shape, old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether the lanes become the sublanes, which is what the transpose unit is built for."""
    return ordered(shape, old)[:1] == ordered(shape, new)[1:2]


def linked(op: Op) -> Iterator[tuple[int, Value]]:
    """The places of the operands that are laid out as a result is, each with that result."""
    if kind(op) in (Kind.BARRIER, Kind.COLLECTIVE, Kind.COPY) or op.name == "sort":
        pairs = list(enumerate(op.results))
    elif kind(op) in (Kind.ELEMENTWISE, Kind.MOVE) or op.name in _SAME_AXES:
        pairs = [(at, op.results[0]) for at in range(len(op.operands[: _SAME_AXES.get(op.name)]))]
    else:
        pairs = []
    for at, result in pairs:
        if len(op.operands[at].shape) == len(result.shape):
            yield at, result


# Other ops whose first operands have their result's axes, and how many of those there are.
_SAME_AXES = {
    "dynamic_slice": 1,
    "reduce_window": 1,
    "reverse": 1,
    "scatter": 1,
    "select_and_scatter": 2,
    "slice": 1,
}


def allowed_minor(op: Op) -> list[Shape]:
    """For a matmul's sides and its result, the dimensions that may be in lanes or sublanes."""
    if op.name == "convolution":
        names = (
            ("input_feature", "input_batch"),
            ("kernel_output_feature", "kernel_input_feature"),
            ("output_feature", "output_batch"),
        )
        return [tuple(op[f"{name}_dimension"] for name in pair) for pair in names]
    (batch, *left), (_, *right) = dot_axes(op, "lhs"), dot_axes(op, "rhs")
    return [sum(left, ()), sum(right, ()), tuple(range(len(batch), len(op.result.shape)))]


@functools.lru_cache(maxsize=4096)
def through_reshape(old: Shape, layout: Layout, new: Shape) -> tuple[Layout, Change]:
    """The layout of `new` that is nearest to `layout` of `old`, and what still has to move."""
    order = ordered(old, layout)
    if not order or 0 in old:
        return completed(new, ()), Change.NONE
    groups = _groups(old, new)
    group_of = {axis: group for group in groups for axis in group[0]}

    def stays(axis: int, multiple: int) -> bool:
        """Whether whole tiles of this dimension are tiles of its group's last new one."""
        before, after = group_of[axis]
        if len(before) == len(after) == 1:
            return True
        return axis == before[-1] and old[axis] % multiple == new[after[-1]] % multiple == 0

    if not stays(order[0], LANES):
        return completed(new, ()), Change.LANES
    in_order = list(dict.fromkeys(group_of[axis] for axis in order))
    derived = [axis for _, after in in_order for axis in reversed(after)]
    lanes = group_of[order[0]]
    if len(lanes[0]) == len(lanes[1]) == 1:
        are_adjacent = order == tuple(axis for before, _ in in_order for axis in reversed(before))
        is_bitcast = are_adjacent and (len(order) == 1 or stays(order[1], SUBLANES))
        return completed(new, derived), Change.NONE if is_bitcast else Change.TILES
    if len(order) > 1 and group_of[order[1]] is not lanes:  # The sublanes may as well stay.
        derived.insert(1, derived.pop(len(lanes[1])))
    return completed(new, derived), Change.TILES


def _groups(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """The shortest runs of dimensions of each shape that have as many elements as each other."""
    remaining = [[axis for axis, side in enumerate(shape) if side != 1] for shape in (old, new)]
    groups = []
    while remaining[0]:
        runs: tuple[list[int], list[int]] = [], []
        sizes = [1, 1]
        while not runs[0] or sizes[0] != sizes[1]:
            side = 0 if sizes[0] <= sizes[1] else 1
            runs[side].append(remaining[side].pop(0))
            sizes[side] *= (old, new)[side][runs[side][-1]]
        groups.append((tuple(runs[0]), tuple(runs[1])))
    return groups
