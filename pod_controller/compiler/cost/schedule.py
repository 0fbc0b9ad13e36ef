"""Places a program's ops in time.

A core runs its kernels in order. A transfer starts when its turn comes, its operands are ready and
its links are free, and the core goes on meanwhile. Loops are costed once and multiplied.
"""

import collections
import dataclasses
from collections.abc import Hashable

from chip_worker import hbm
from chip_worker.dtypes import Array
from chip_worker.network import collectives
from chip_worker.program import Block, Op, Value
from pod_controller.compiler import placement as places
from pod_controller.compiler.cost import kernels, timeline
from pod_controller.compiler.cost.network import Network
from pod_controller.compiler.placement import Placement
from pod_proto import compiler_pb2

# Beyond this, a table of every link would be the bulk of a report, and nobody could run the pod.
_MOST_CHIPS_WITH_LINKS = 512


@dataclasses.dataclass
class _Tally:
    """What a part of the program adds up to, for one execution of that part."""

    seconds: float = 0
    waiting_seconds: float = 0
    flops: float = 0
    mxu_seconds: float = 0
    vector_seconds: float = 0
    hbm_bytes: float = 0
    transfers: dict[Op, float] = dataclasses.field(default_factory=dict)
    slots: list[timeline.Slot] = dataclasses.field(default_factory=list)  # Its own ops'.

    def add_work(self, work: "_Tally | kernels.Work", times: float = 1) -> None:
        self.flops += times * work.flops
        self.mxu_seconds += times * work.mxu_seconds
        self.vector_seconds += times * work.vector_seconds
        self.hbm_bytes += times * work.hbm_bytes

    def add(self, other: "_Tally", times: float) -> None:
        self.waiting_seconds += times * other.waiting_seconds
        self.add_work(other, times)
        for op, count in other.transfers.items():
            self.transfers[op] = times * count


def occupancy(op: Op, network: Network) -> tuple[float, frozenset[Hashable]]:
    """How long a transfer takes, and what it keeps busy."""
    if op.name in collectives.RULES:
        transfer = network.transfer(op)
        return transfer.seconds, transfer.axes
    chip = network.pod.chip
    rate = chip.pcie_gbps * 1e9 / chip.devices  # Each way.
    size = hbm.footprint(op.result.dtype, op.result.shape)
    return chip.dma_microseconds * 1e-6 + size / rate, frozenset([op.name])


class Schedule:
    """A program in parts: the first runs once, and each other as often as the data decides."""

    def __init__(self, main: Block, placement: Placement, network: Network) -> None:
        self._placement = placement
        self._network = network
        self._chip = network.pod.chip
        self._parts: dict[int, _Tally] = {}
        self._parents: dict[int, tuple[int, float]] = {}  # And how often it runs for each of those.
        self.assumptions: list[str] = []
        self._parts[0] = self._block(main, 0, 1, is_main=True)

    @property
    def seconds(self) -> float:
        return sum(self._times_run(number) * part.seconds for number, part in self._parts.items())

    def _times_run(self, part: int) -> float:
        parent, times = self._parents.get(part, (0, 1))
        return times * self._times_run(parent) if part else 1

    def _load_seconds(self, value: Value) -> float:
        size = hbm.footprint(value.dtype, value.shape)
        return kernels.hbm_seconds(size, 0, self._chip) if value in self._placement.cached else 0

    def _block(self, block: Block, part: int, times: float, *, is_main: bool = False) -> _Tally:
        """`block` runs `times` in each execution of `part`."""
        tally, costs = _Tally(), kernels.kernel_costs(block, self._placement, self._chip)
        ready = {value: self._load_seconds(value) if is_main else 0.0 for value in block.parameters}
        loaded = max(ready.values(), default=0)
        free: dict[Hashable, float] = collections.defaultdict(float)
        busy: dict[Hashable, float] = collections.defaultdict(float)
        now = working = 0.0
        for op in block.ops:
            start = max((ready[value] for value in op.operands), default=0)
            if places.is_transfer(op, self._placement):
                seconds, resources = occupancy(op, self._network)
                tally.transfers[op] = 1
                end = start
                if not op.get("pipelined"):  # That one runs during another turn of the loop.
                    end = max(start, now, *(free[each] for each in resources)) + seconds
                    free |= dict.fromkeys(resources, end)
                for each in resources:
                    busy[each] += seconds
                tally.slots.append(
                    timeline.Slot(op, end - seconds, kernels.Work(seconds), resources)
                )
            elif op.name not in ("case", "while") and costs[op].seconds == 0:
                end = start  # A view of a transfer's result does not hold the core up.
            else:
                work = costs.get(op, kernels.Work())
                inner: list[timeline.Turns] = []
                if op.name in ("case", "while"):
                    seconds = work.seconds + self._control(op, tally, part, times, inner)
                    work = dataclasses.replace(work, seconds=seconds)
                tally.add_work(work)
                tally.slots.append(timeline.Slot(op, max(start, now), work, inner=inner))
                if start <= loaded:  # Waiting for HBM is not waiting for the network.
                    working += max(0, start - now)
                end = now = max(start, now) + work.seconds
                working += work.seconds
            ready |= dict.fromkeys(op.results, end)
        tally.seconds = max(now, *free.values(), *busy.values(), 0)
        tally.waiting_seconds += max(0, tally.seconds - working)
        if is_main:
            for value in self._placement.cached.intersection(block.parameters):
                load = kernels.Work(ready[value], hbm_bytes=hbm.footprint(value.dtype, value.shape))
                tally.add_work(load)
                tally.slots.insert(
                    0, timeline.Slot(Op("prefetch", (), (value,)), 0, load, ["prefetch"])
                )
        return tally

    def _control(
        self, op: Op, tally: _Tally, part: int, times: float, turns: list[timeline.Turns]
    ) -> float:
        """The seconds of a loop or branch, whose regions it adds to `tally` and `turns`.

        What the data decides goes into parts of its own.
        """
        seconds = 0.0
        if op.name == "while":
            body = op.regions[1]
            # The first turn's gathers and the last turn's sums have no other turn to hide behind.
            ends = sum(
                occupancy(each, self._network)[0] for each in body.ops if each.get("pipelined")
            )
            tally.waiting_seconds += ends
            seconds = ends + sum(map(self._load_seconds, body.parameters))
        if "parts" not in op.attributes:
            for region, share in zip(op.regions, op["shares"].tolist(), strict=True):
                inner = self._block(region, part, times * share)
                tally.add(inner, share)
                turns.append(timeline.Turns(share, inner.seconds, inner.slots))
                seconds += share * inner.seconds
            return seconds

        numbers = op["parts"]
        for number, region in zip(numbers, op.regions, strict=True):
            self._parts[number] = self._block(region, number, 1)
        where = f" at {op.source}" if op.source else ""
        if op.name == "while":
            shares = [2, 1]
            self.assumptions.append(f"The loop{where} depends on data. One turn is assumed.")
        else:
            dearest = max(numbers, key=self._seconds_within)
            shares = [number == dearest for number in numbers]
            self.assumptions.append(f"The branch{where} depends on data. The dearest is assumed.")
        for number, share in zip(numbers, shares, strict=True):
            self._parents[number] = part, times * share
        return seconds

    def _seconds_within(self, part: int) -> float:
        children = (
            (child, times) for child, (parent, times) in self._parents.items() if parent == part
        )
        return self._parts[part].seconds + sum(
            n * self._seconds_within(child) for child, n in children
        )

    def to_proto(self) -> list[compiler_pb2.Part]:
        return [self._describe(number) for number in range(len(self._parts))]

    def _describe(self, number: int) -> compiler_pb2.Part:
        tally = self._parts[number]
        part = compiler_pb2.Part(
            assumed_count=self._times_run(number),
            seconds=tally.seconds,
            exposed_seconds=tally.waiting_seconds,
            flops=tally.flops,
            mxu_seconds=tally.mxu_seconds,
            vector_seconds=tally.vector_seconds,
            hbm_bytes=tally.hbm_bytes,
            timeline=timeline.encode(
                timeline.Turns(1, tally.seconds, tally.slots), self._network.pod
            ),
        )
        has_links = self._network.pod.chips <= _MOST_CHIPS_WITH_LINKS
        sent: Array = self._network.nothing()
        for op, count in tally.transfers.items():
            if op.name not in collectives.RULES:
                part.host_bytes += count * hbm.footprint(op.result.dtype, op.result.shape)
                continue
            transfer = self._network.transfer(op)
            part.collectives.extend(_as_written(op, count, transfer.seconds))
            if has_links:
                sent += count * transfer.sent
        for (chip, neighbour), size in self._network.links(sent).items():
            part.links.add(chip=chip, neighbour=neighbour, bytes=size)
        return part


def _as_written(op: Op, count: float, seconds: float) -> list[compiler_pb2.Collective]:
    """A combined collective as the ones it was made of, which share its time by size."""
    sources = op.get("sources") or (op.source,)
    sizes = [collectives.payload_bytes(op)]
    if len(sources) > 1:
        sizes = [
            max(x.host_bytes, y.host_bytes) for x, y in zip(op.operands, op.results, strict=True)
        ]
    if "groups" in op.attributes:
        group_size = op["groups"].shape[1]
    else:
        group_size = _longest_chain(op["source_target_pairs"].reshape(-1, 2).tolist())
    return [
        compiler_pb2.Collective(
            op=op.name,
            bytes=size,
            group_size=group_size,
            count=count,
            seconds=count * seconds * (size / sum(sizes) if size else 1 / len(sizes)),
            source=source,
        )
        for size, source in zip(sizes, sources, strict=True)
    ]


def _longest_chain(pairs: list[list[int]]) -> int:
    """The most devices that a permutation's pairs join in one line or ring."""
    following = {pair[0]: pair[1] for pair in pairs}
    heads = set(following) - set(following.values())
    longest = 1
    for start in [*heads, *following]:
        device, length = start, 0
        while device in following:
            device, length = following.pop(device), length + 1
        longest = max(longest, length + (device != start))
    return longest
