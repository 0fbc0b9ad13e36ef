"""What collectives take of the links, counted from the plan and the routes that chips follow.

All of an op's groups run at once, so loads are summed on each link of the fabric, with NumPy.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from chip_worker.hardware import Slice
from chip_worker.hardware.fabric import MOST_CHIPS_WITH_LINKS, Lane
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from chip_worker.network import packing
from chip_worker.network.plan import Phase, Stream, arrange, plan_collective
from chip_worker.ops import collectives

Flow = tuple[Array, Array, Array | float]  # Senders, receivers and bytes, which broadcast.


class Sizes(NamedTuple):
    """Of one device's arrays, in bytes."""

    operands: int
    payload: int  # The larger of its operands and its results.
    element: int


class Load(NamedTuple):
    sent: Array  # Bytes, in the shape of the fabric's table.
    hops: int  # The most that any of them travel.
    steps: int = 0  # Of a ring or a line: each member takes a block in, and passes it on.
    far_steps: int = 0  # The same, between the domains of GPUs.


@dataclasses.dataclass(frozen=True)
class Transfer:
    seconds: float
    lanes: frozenset[str]  # The sets of links that it occupies, as a profile names them.
    crosses_slices: bool
    bytes: float  # On all links together.
    sent: Array | None  # A slice that is too large to list its links has no use for this.


def in_turn(transfers: Sequence[Transfer]) -> Transfer:
    tables = [each.sent for each in transfers if each.sent is not None]
    return Transfer(
        sum(each.seconds for each in transfers),
        frozenset().union(*(each.lanes for each in transfers)),
        any(each.crosses_slices for each in transfers),
        sum(each.bytes for each in transfers),
        np.sum(tables, 0) if tables else None,
    )


class Path(NamedTuple):
    """From one device to another."""

    first_link: str
    seconds_per_byte: float
    latency: float


class Network:
    def __init__(self, slice_: Slice, devices: Array) -> None:
        self.slice = slice_
        self.devices = devices
        self.fabric = slice_.fabric
        self._transfers: dict[object, Transfer] = {}
        self._phase_loads: dict[object, Load] = {}

    @property
    def rules(self) -> "Mapping[str, Rule]":
        return RULES

    @property
    def lists_links(self) -> bool:
        return self.slice.chips <= MOST_CHIPS_WITH_LINKS

    def transfer(self, op: Op) -> Transfer:
        rule = self.rules[op.name]
        op = packing.on_the_links(op)
        groups = op["groups"] if "groups" in op.attributes else op["source_target_pairs"]
        # A rule is told only what follows from this key, so ops with one key have one traffic.
        elements = [sum(x.size for x in values) for values in (op.operands, op.results)]
        key = op.name, groups.shape, groups.tobytes(), *elements, op.operands[0].dtype
        if key not in self._transfers:
            sizes = Sizes(
                operands=sum(value.numpy_bytes for value in op.operands),
                payload=collectives.payload_bytes(op),
                element=op.operands[0].dtype.itemsize,
            )
            # Groups of different sizes have plans of their own, which run side by side.
            members = (groups >= 0).sum(-1)
            plans = [
                rule(self, self.devices[groups[members == count, :count]], sizes)
                for count in np.unique(members)
            ]
            self._transfers[key] = self._timed(plans)
        return self._transfers[key]

    def exchange(self, senders: Array, receivers: Array, sizes: Array) -> Transfer:
        """Of messages between partitions that are all under way at once."""
        return self._timed([[self.load([(self.devices[senders], self.devices[receivers], sizes)])]])

    def among_all(self, sizes: Array | float) -> Transfer:
        """By the partition that sends and the one that receives, or one size for every pair."""
        count = len(self.devices)
        if np.ndim(sizes):
            return self.exchange(np.arange(count)[:, None], np.arange(count), np.asarray(sizes))
        whole = round(float(sizes) * count)
        rule = self.rules["all_to_all"]
        return self._timed([rule(self, self.devices[None], Sizes(whole, whole, 1))])

    def path(self, sender: int, receiver: int) -> Path:
        """Between partitions."""
        load = self.load([(self.devices[sender], self.devices[receiver], 1.0)])
        lanes = self._busy_seconds(load.sent)
        port = load.sent[:, self.slice.chip_of(int(self.devices[sender]))].argmax()
        return Path(f"port {port}", max(lanes.values()), _microseconds(load.hops, lanes) * 1e-6)

    def link_bytes(self, counts: Iterable[tuple[Transfer, float]]) -> dict[tuple[int, int], float]:
        """What so many of each transfer send, by (chip, neighbour). A large slice has none."""
        if not self.lists_links:
            return {}
        total = self.nothing_sent()
        for transfer, count in counts:
            if transfer.sent is not None:
                total += count * transfer.sent
        return self.fabric.by_ends(total)

    def nothing_sent(self) -> Array:
        return np.zeros(self.fabric.ends.shape)

    def load(self, flows: Iterable[Flow]) -> Load:
        """Of messages that are all under way at once."""
        sent, hops = self.nothing_sent(), 0
        for flow in flows:
            senders, receivers, sizes = (x.ravel() for x in np.broadcast_arrays(*flow))
            is_sent = sizes > 0
            messages = senders[is_sent], receivers[is_sent], sizes[is_sent].astype(float)
            hops = max(hops, self.fabric.carry(*messages, sent))
        return Load(sent, hops)

    def phase_load(self, stream: Stream, groups: Array, phase: Phase) -> Load:
        """A phase's load if each block were one byte."""
        key = groups.shape, groups.tobytes(), stream.axes, phase
        if key not in self._phase_loads:
            axis = stream.axes[phase.axis]
            lines = np.moveaxis(groups[:, stream.ranks], 1 + phase.axis, -1)
            load = self.load(
                (lines, np.roll(lines, -direction, -1), axis.blocks_sent(phase, direction))
                for direction in (1, -1)
            )
            self._phase_loads[key] = Load(load.sent, load.hops * axis.diameter, axis.diameter)
        return self._phase_loads[key]

    def _timed(self, plans: list[list[Load]]) -> Transfer:
        """Plans run side by side, and the stages of each one after another."""
        sent = self.nothing_sent()
        for stages in plans:
            for stage in stages:
                sent += stage.sent
        lanes = self._busy_seconds(sent)
        seconds = 0.0
        if lanes:
            longest_plan = max(sum(map(self._seconds, stages)) for stages in plans)
            on_the_links = max(longest_plan, *lanes.values())
            seconds = self.slice.chip.collective_microseconds * 1e-6 + on_the_links
        return Transfer(
            seconds,
            frozenset(lane.name for lane in lanes),
            crosses_slices=any(lane.crosses_slices for lane in lanes),
            bytes=float(sent.sum()),
            sent=sent if self.lists_links else None,
        )

    def _seconds(self, load: Load) -> float:
        """Latency, and the busiest link (jax-ml/scaling-book, sharding.md)."""
        lanes = self._busy_seconds(load.sent)
        relaying = load.steps * self.slice.chip.relay_microseconds
        latency = (_microseconds(load.hops, lanes) + relaying) * 1e-6
        sending = max(lanes.values(), default=0.0)
        if any(lane.crosses_slices for lane in lanes):  # A host passes on only what is complete.
            return latency + sending
        # A link sends one block while the next is on its way, so the steps make a pipeline.
        return max(latency, sending) + min(latency, sending) / max(load.steps, 1)

    def _busy_seconds(self, sent: Array) -> dict[Lane, float]:
        """The time of the busiest link in each lane that is used."""
        if self.slice.faults:
            sent = sent * self.fabric.slowness
        seconds = {}
        for lane in self.fabric.lanes:
            sizes = sent[lane.ports].sum(0) if lane.is_shared else sent[lane.ports]
            if most := float(sizes.max()):
                seconds[lane] = most / lane.rate
        return seconds


def _microseconds(hops: int, lanes: Collection[Lane]) -> float:
    """The latency of so many hops, one after another, on some lanes."""
    within = [lane.microseconds for lane in lanes if not lane.crosses_slices]
    between = [lane.microseconds for lane in lanes if lane.crosses_slices]
    if within and between and hops:  # A route that uses both leaves its slice once.
        return max(between) + (hops - 1) * max(within)
    return hops * max(within + between, default=0)


def _planned(name: str, network: Network, groups: Array, sizes: Sizes) -> list[Load]:
    """A stage for each phase of the plan, in which all its streams send."""
    plan = plan_collective(name, network.slice, groups, sizes.payload)
    row_elements = -(-sizes.payload // sizes.element // groups.shape[1])
    least, more = divmod(row_elements, len(plan))
    stages = []
    for step in range(len(plan[0].phases)):
        sent, hops, steps = network.nothing_sent(), 0, 0
        for at, stream in enumerate(plan):
            share = least + 1 if at < more else least
            block_bytes = share * sizes.element * stream.rows_in_block(step)
            load = network.phase_load(stream, groups, stream.phases[step])
            sent += load.sent * block_bytes
            hops, steps = max(hops, load.hops), max(steps, load.steps)
        stages.append(Load(sent, hops, steps))
    return stages


def _all_to_all(network: Network, groups: Array, sizes: Sizes) -> list[Load]:
    count = groups.shape[1]
    piece = sizes.operands / count
    slice_ = network.slice
    if slice_.is_twisted and not slice_.has_cuts and _are_whole_slices(groups, slice_):
        return [_from_every_chip(network, count, piece)]
    if network.fabric.is_separable:
        # Each axis of the groups can then be counted by itself, which takes far fewer messages.
        _, ranks = arrange(network.slice, groups)
        groups = groups[:, ranks]

    def flows() -> Iterator[Flow]:
        for axis, length in enumerate(groups.shape[1:], start=1):
            for distance in range(1, length):
                yield groups, np.roll(groups, distance, axis), piece * count / length

    return [network.load(flows())]


def _are_whole_slices(groups: Array, slice_: Slice) -> bool:
    if groups.shape != (slice_.num_slices, slice_.devices // slice_.num_slices):
        return False
    return not np.ptp(slice_.device_position(groups)[-1], axis=1).any()


def _from_every_chip(network: Network, count: int, piece: float) -> Load:
    """A twisted slice's chips all send alike, so a link carries what one's port does everywhere."""
    senders = np.array(network.slice.devices_of(0))[:, None]
    load = network.load([(senders, np.arange(count), piece)])
    return Load(np.broadcast_to(load.sent.sum(1, keepdims=True), load.sent.shape), load.hops)


def _collective_permute(network: Network, pairs: Array, sizes: Sizes) -> list[Load]:
    return [network.load([(pairs[:, 0], pairs[:, 1], sizes.operands)])]


# The loads of a collective's stages, which happen one after another. A rule is given groups of one
# size, as rows of devices. Where an op has pairs in place of groups, a row is a pair.
Rule = Callable[[Network, Array, Sizes], list[Load]]

RULES: dict[str, Rule] = {
    "all_gather": functools.partial(_planned, "all_gather"),
    "all_reduce": functools.partial(_planned, "all_reduce"),
    "all_to_all": _all_to_all,
    "collective_permute": _collective_permute,
    "reduce_scatter": functools.partial(_planned, "reduce_scatter"),
}
