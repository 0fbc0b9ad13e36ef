"""The links and routes of a twisted torus, whose shape is k x k x 2k or k x 2k x 2k.

A link that wraps a short axis also goes half-way round every long one (Cloud TPU's documentation
has the case of two dimensions). Every chip still sees the same network around it, so a route
depends only on where its target lies as seen from its source.
"""

import functools
from collections.abc import Iterator

import numpy as np

from chip_worker.hardware.fabric import Array, Leg

Shape = tuple[int, ...]

# Up and down each axis, in the order of a chip's ports.
STEPS = np.array([sign * axis for axis in np.eye(3, dtype=int) for sign in (1, -1)])


def chip_at(shape: Shape, positions: Array) -> Array:
    """`positions` end in an axis of x, y and z, which may lie outside the shape."""
    sides, short = np.array(shape), min(shape)
    wraps = (positions // short * (sides == short)).sum(-1, keepdims=True)
    inside = (positions + wraps * short * (sides > short)) % sides
    return np.asarray(inside @ np.cumprod([1, *shape[:-1]]))


def positions_of(shape: Shape, chips: Array) -> Array:
    return np.stack(np.unravel_index(chips, shape, order="F"), -1)


def wired_steps(shape: Shape) -> list[int]:
    """On the smallest shapes several steps lead to one neighbour, and only the first has a link."""
    ends = chip_at(shape, STEPS).tolist()
    return [step for step, end in enumerate(ends) if ends.index(end) == step]


def route(shape: Shape, first_port: int, sources: Array, targets: Array) -> Iterator[Leg]:
    """Between chips of one slice, a hop at a time."""
    first_steps, rests = _shortest_routes(shape)
    left = chip_at(shape, positions_of(shape, targets) - positions_of(shape, sources))
    while left.any():
        yield Leg(first_port + first_steps[left], left != 0)
        left = rests[left]


@functools.cache
def _shortest_routes(shape: Shape) -> tuple[Array, Array]:
    """From chip 0 to each chip: the first step, and where the target lies as seen from there.

    Many chips have several shortest routes. Nearest first, each takes the one that keeps the six
    directions most evenly loaded when every chip sends to every other.
    """
    count, steps = int(np.prod(shape)), wired_steps(shape)
    onward = chip_at(shape, positions_of(shape, np.arange(count))[:, None] + STEPS).tolist()
    first_steps, rests = np.zeros(count, int), np.zeros(count, int)
    hops, load = {0: np.zeros(len(STEPS), int)}, np.zeros(len(STEPS), int)  # By direction.
    frontier = [0]
    while frontier:
        choices: dict[int, list[tuple[int, int]]] = {}
        for step in steps:
            for rest in frontier:
                if onward[rest][step] not in hops:
                    choices.setdefault(onward[rest][step], []).append((step, rest))
        for chip, ways in choices.items():
            step, rest = min(ways, key=lambda way: load @ hops[way[1]] + load[way[0]])
            first_steps[chip], rests[chip] = step, rest
            hops[chip] = hops[rest] + (np.arange(len(STEPS)) == step)
            load += hops[chip]
        frontier = list(choices)
    return first_steps, rests
