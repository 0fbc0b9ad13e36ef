"""A snapshot's tables of cubes, and of the circuits by which optical switches join them.

A switch has the links at one position on the faces across one axis, from every cube. So all
switches of an axis join the same pairs of cubes, and one row stands for them all.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from chip_worker.hardware import Slice
from pod_controller.fleet.fleet import Fleet

Row = dict[str, Any]


def summary(fleet: Fleet) -> Row:
    cubes = fleet.cubes
    figures = {
        "switches": fleet.slice.switches,
        "rewirings": cubes.rewirings,
        "spare_cubes": len(cubes.spare),
        "broken_cubes": len(cubes.broken),
    }
    return figures if cubes.places else dict.fromkeys(figures)


def cubes(fleet: Fleet) -> list[Row]:
    """One that is being repaired is neither spare nor broken."""
    known = fleet.cubes
    states = dict.fromkeys(known.spare, "spare") | dict.fromkeys(known.broken, "broken")
    places = {cube: place for place, cube in enumerate(known.at)}
    return [
        {
            "cube": cube,
            "place": places.get(cube, ""),
            "state": "in use" if cube in places else states.get(cube, "starting"),
        }
        for cube in range(len(known.sockets))
    ]


def circuits(fleet: Fleet) -> list[Row]:
    """From each cube's upper face along each axis. A job's slice takes the place of the pod's."""
    known = fleet.cubes
    cube_of = {chip: cube for cube, x in zip(known.at, known.places, strict=True) for chip in x}
    if not cube_of:
        return []
    taken = {chip for part in fleet.parts if part.slice.cubes for chip in part.members}
    own = _optical_links(fleet.slice, range(fleet.slice.chips))
    links = [(start, axis, end) for start, axis, end in own if taken.isdisjoint((start, end))]
    links += [link for part in fleet.parts for link in _optical_links(part.slice, part.members)]
    joined = {(cube_of[start], axis): cube_of[end] for start, axis, end in links}
    return [
        {"axis": "xyz"[axis], "cube": cube, "next_cube": after}
        for (cube, axis), after in sorted(joined.items())
    ]


def _optical_links(slice_: Slice, chips: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """One for each cube and axis: that of its last chip, which is on all three upper faces."""
    for cube in slice_.cubes:
        for axis in range(3):
            yield chips[cube[-1]], axis, chips[slice_.next_along(cube[-1], axis)]
