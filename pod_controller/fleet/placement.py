"""Where in a pod a slice can go: in a block of its chips, or on any of its whole cubes."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from chip_worker.hardware import Slice


def choose(
    pod: Slice, wanted: Slice, busy: Collection[int] = (), barred: Collection[int] = ()
) -> list[int] | None:
    """The pod's chip for each of `wanted`'s: none that is barred, and the fewest that are busy.

    A place that cut links partition is taken only if the pod has no other.
    """
    if wanted.wiring == pod.wiring:
        options = [list(range(pod.chips))]
    elif pod.cubes and wanted.cubes:
        options = list(_on_cubes(pod, wanted, busy, barred))
    else:
        options = list(_blocks(pod, wanted))
    if pod.has_cuts:
        options = [x for x in options if _is_connected(with_faults(pod, wanted, x))] or options
    allowed = (chips for chips in options if not any(chip in barred for chip in chips))
    return min(allowed, key=lambda chips: sum(chip in busy for chip in chips), default=None)


def with_faults(pod: Slice, wanted: Slice, chips: Sequence[int]) -> Slice:
    """`wanted` on those chips, with the faults of the pod's links that it uses."""
    slice_, numbers = wanted.repaired(), {chip: number for number, chip in enumerate(chips)}
    for one, other, factor in pod.faults:
        if one in numbers and numbers.get(other) in wanted.fabric.neighbours(numbers[one]):
            slice_ = slice_.with_fault(numbers[one], numbers[other], factor)
    return slice_


def _is_connected(slice_: Slice) -> bool:
    return not slice_.has_cuts or all(slice_.fabric.connects(x, 0) for x in range(1, slice_.chips))


def why_not(pod: Slice, wanted: Slice) -> str:
    """Of a slice that has no place even in the empty pod."""
    shapes = ("x".join(map(str, each.topology)) for each in (wanted, pod))
    reason = "it is {} chips, and the pod is {}".format(*shapes)
    if wanted.chips <= pod.chips and (wanted.is_twisted or any(wanted.rings)):
        reason = "it needs links that wrap, which only whole cubes or a whole ring of the pod have"
    return f"{wanted.name} cannot be carved out of {pod.name}: {reason}"


def _on_cubes(
    pod: Slice, wanted: Slice, busy: Collection[int], barred: Collection[int]
) -> Iterator[list[int]]:
    """The switches of a slice join any of its cubes, in any shape."""
    cubes, needed = pod.cubes, wanted.cubes
    per_slice = len(cubes) // pod.num_slices
    for first in range(0, len(cubes), per_slice):
        usable = [x for x in cubes[first : first + per_slice] if not set(x).intersection(barred)]
        usable.sort(key=lambda cube: len(set(cube).intersection(busy)))
        if len(usable) >= len(needed):
            pairs = zip(itertools.chain(*needed), itertools.chain(*usable), strict=False)
            yield [chip for _, chip in sorted(pairs)]


def _blocks(pod: Slice, wanted: Slice) -> Iterator[list[int]]:
    """At multiples of their own sides, so that they leave room for others."""
    if wanted.is_twisted:
        return
    strides = [math.prod(pod.topology[:axis]) for axis in range(len(pod.topology) + 1)]
    positions = [wanted.chip_position(chip)[:-1] for chip in range(wanted.chips)]
    for axes in itertools.permutations(range(len(pod.topology))):
        if not all(_holds(pod, axis, wanted, own) for own, axis in enumerate(axes)):
            continue
        offsets = [
            sum(at * strides[x] for at, x in zip(each, axes, strict=True)) for each in positions
        ]
        starts = [
            range(0, (pod.topology[axis] - side + 1) * strides[axis], side * strides[axis])
            for axis, side in sorted(zip(axes, wanted.topology, strict=True), reverse=True)
        ]
        for corner in itertools.product(range(0, pod.chips, strides[-1]), *starts):
            yield [sum(corner) + offset for offset in offsets]


def _holds(pod: Slice, axis: int, wanted: Slice, own_axis: int) -> bool:
    side, length = wanted.topology[own_axis], pod.topology[axis]
    if wanted.rings[own_axis]:
        return side == length and pod.grid_wraps[1 + axis]
    return side <= length
