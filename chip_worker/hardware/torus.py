"""Builds the fabric of a mesh or a torus, or of several that the data-centre network joins.

Chips are numbered along x, then y, then z, then slice. Untwisted routes go in that order too.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chip_worker.hardware import twists
from chip_worker.hardware.chips import Chip
from chip_worker.hardware.fabric import (
    MOST_CHIPS_WITH_LINKS,
    NOWHERE,
    Array,
    Fabric,
    Lane,
    Leg,
    Routing,
)
from chip_worker.hardware.slices import Slice


class _Axis(NamedTuple):
    """How to route along an axis."""

    coordinates: Array  # By chip.
    ports: Array  # By [start, end] coordinate, as is `hops`.
    hops: Array

    def route(self, sources: Array, targets: Array) -> Iterator[Leg]:
        pairs = self.coordinates[sources] * len(self.hops) + self.coordinates[targets]
        yield Leg(self.ports.take(pairs), self.hops.take(pairs))


def build(slice_: Slice) -> Fabric:
    chip, topology, num_slices, faults = (
        slice_.chip,
        slice_.topology,
        slice_.num_slices,
        slice_.faults,
    )
    wiring = _Wiring(chip, slice_.chips)
    if chip.devices > 1:
        wiring.join_devices()
    if slice_.is_twisted:
        wiring.join_twisted(topology)
    for at, length in enumerate(topology):
        if length > 1 and not slice_.is_twisted:
            wiring.join_axis("xyz"[at], math.prod(topology[:at]), length, is_ring=slice_.rings[at])
    if num_slices > 1:
        # A port for each slice would be most of a large estimate's memory, and only a fault or a
        # list of links tells those ports apart.
        is_large = len(wiring.chips) > MOST_CHIPS_WITH_LINKS
        wiring.join_slices(num_slices, by_switch=is_large and not faults)
    return Fabric(
        wiring.lanes,
        np.array(wiring.ends, int).reshape(len(wiring.ends), len(wiring.chips)),
        functools.partial(_in_turn, wiring.routings),
        is_separable=not slice_.is_twisted,
        devices_per_chip=chip.devices,
        faults=faults,
    )


class _Wiring:
    """The table while it is being filled, a lane at a time."""

    def __init__(self, chip: Chip, count: int) -> None:
        self.chips = np.arange(count)
        self.lanes: list[Lane] = []
        self.ends: list[Array] = []  # By port.
        self.routings: list[Routing] = []  # Each takes a message a part of its way.
        self._chip = chip
        self._link_rate = chip.link_gbps * 1e9 * chip.link_share

    def join_devices(self) -> None:
        ports = self._add_ports([self.chips] * self._chip.devices)
        rate = self._link_rate * self._chip.die_link_speedup
        self.lanes.append(Lane("Link within the chip", ports, rate, self._chip.hop_microseconds))

    def join_axis(self, name: str, stride: int, length: int, *, is_ring: bool) -> None:
        """A port up the axis and one down it. Chips along it are numbered `stride` apart."""
        here = self.chips // stride % length
        ends = []
        for there in (here + 1, here - 1):
            is_wired = is_ring | ((there >= 0) & (there < length))
            ends.append(np.where(is_wired, self.chips + (there % length - here) * stride, NOWHERE))
        ports = self._add_ports(ends)
        latency = self._chip.hop_microseconds
        self.lanes.append(Lane(f"Links along {name}", ports, self._link_rate, latency))
        offsets = _shortest_offsets(length, is_ring=is_ring)
        up_or_down = np.where(offsets > 0, ports.start, ports.start + 1)
        self.routings.append(_Axis(here, up_or_down, np.abs(offsets)).route)

    def join_twisted(self, shape: tuple[int, ...]) -> None:
        """The same ports for all three axes, whose routes cannot be found one after another."""
        count, first_port, wired = math.prod(shape), len(self.ends), twists.wired_steps(shape)
        places = self.chips % count
        positions = twists.positions_of(shape, places)
        ends = [
            self.chips - places + twists.chip_at(shape, positions + step)
            if at in wired
            else np.full_like(places, NOWHERE)
            for at, step in enumerate(twists.STEPS)
        ]
        for at, name in enumerate("xyz"):
            ports, latency = self._add_ports(ends[2 * at : 2 * at + 2]), self._chip.hop_microseconds
            self.lanes.append(Lane(f"Links along {name}", ports, self._link_rate, latency))
        self.routings.append(
            lambda sources, targets: twists.route(
                shape, first_port, places[sources], places[targets]
            )
        )

    def join_slices(self, count: int, *, by_switch: bool) -> None:
        """Joins each chip to its counterparts: by a port for each slice, or by one to a switch."""
        per_slice = len(self.chips) // count
        here, place = np.divmod(self.chips, per_slice)
        if by_switch:
            ports = self._add_ports([len(self.chips) + place])
            taken = np.full((count, count), ports.start)
        else:
            ports = self._add_ports(
                [np.where(here == to, NOWHERE, to * per_slice + place) for to in range(count)]
            )
            taken = np.tile(np.arange(ports.start, ports.stop), (count, 1))
        lane = Lane(
            "Data-centre network",
            ports,
            self._chip.dcn_gbps * 1e9,
            self._chip.dcn_microseconds,
            is_shared=True,  # A chip has one way out, whichever slice a message is for.
            crosses_slices=True,
        )
        self.lanes.append(lane)
        self.routings.append(_Axis(here, taken, 1 - np.eye(count, dtype=np.int8)).route)

    def _add_ports(self, ends: list[Array]) -> slice:
        self.ends += ends
        return slice(len(self.ends) - len(ends), len(self.ends))


def _in_turn(routings: list[Routing], sources: Array, targets: Array) -> Iterator[Leg]:
    for routing in routings:
        yield from routing(sources, targets)


def _shortest_offsets(length: int, *, is_ring: bool) -> Array:
    """The hops by [start, end] coordinate, which are negative down the axis."""
    start, end = np.indices((length, length))
    if not is_ring:
        return np.asarray(end - start)
    ahead = (end - start) % length
    # Half-way round, odd and even chips go opposite ways to share the load.
    goes_up = (2 * ahead < length) | ((2 * ahead == length) & (start % 2 == 0))
    return np.where(goes_up, ahead, ahead - length)
