"""Follows a kernel step by step on the clock, with each DMA and semaphore.

One device is followed at a time. Since all run the same code, what it sends to another's semaphore
is taken to reach its own just then, from a third.
"""

import collections
import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Space
from chip_worker.mosaic.remote import SIGNAL_BYTES
from pod_controller.compiler.analysis.pallas.outline import Outline, sized_end
from pod_controller.compiler.cost import transfers, work
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.transfers import Transfer
from pod_controller.compiler.timing.clock import Clock
from pod_controller.compiler.timing.pallas import source
from pod_controller.compiler.timing.pallas.course import Course, Given, Traffic
from pod_controller.compiler.timing.pallas.stretches import Stretches

MOST_EFFORT = 12_000_000  # Scalar ops, which take about a second.
_FEW_ITERATIONS = 16  # These are always followed.


class _Dma(NamedTuple):
    transfer: Transfer
    latency: float
    read: float = 0
    written: float = 0


class _Core:
    """Its public methods are what `source` calls."""

    def __init__(
        self, stretches: Stretches, target: Target, given: Given, sides: Sequence[int], cores: int
    ) -> None:
        self.number = 0
        self.partition = given.partition
        self.sides = sides
        self.scalars = iter(() if given.scalars is None else given.scalars.tolist())
        self.clock = Clock()
        self.counts = [0.0] * len(stretches.work)
        self.traffic = Traffic()
        self.effort = 0
        self.is_cut = False
        # A run took far longer than this can, and its scalars have to be read in step.
        self._most_effort = MOST_EFFORT if given.scalars is None else math.inf
        self._seconds = [each.seconds for each in stretches.work]
        self._target = target
        self._cores = cores
        self._dmas: dict[tuple[Op | None, int, int | None], _Dma] = {}
        self._all_ready = 0.0
        self._counts: dict[int, int] = collections.defaultdict(int)
        # For each semaphore: when each amount arrives, and whether it comes over a link.
        self._arrivals: dict[int, collections.deque[tuple[float, int, bool]]]
        self._arrivals = collections.defaultdict(collections.deque)

    def work(self, stretch: int) -> None:
        self.counts[stretch] += 1
        self.clock.now += self._seconds[stretch]

    def delay(self, nanoseconds: int) -> None:
        self.clock.now += max(nanoseconds, 0) * 1e-9

    def start(
        self, op: Op, size: int, semaphore: int, sent: int | None, device: int | None
    ) -> None:
        peer = self._peer(device)
        dma, traffic = self._dma(op, size, peer), self.traffic
        end = self.clock.start(dma.transfer).end
        ready = end + dma.latency
        self._arrivals[semaphore].append((ready, size, peer is not None))
        if sent is not None:
            self._arrivals[sent].append((end, size, peer is not None))
        traffic.read += dma.read
        traffic.written += dma.written
        if peer is not None:
            traffic.remote_dmas += 1
            traffic.sent[peer] += size
        elif ready > self._all_ready:
            traffic.hbm_seconds += dma.transfer.seconds
            traffic.outstanding_seconds += ready - max(self._all_ready, self.clock.now)
            self._all_ready = ready

    def signal(self, semaphore: int, amount: int, device: int | None) -> None:
        ready, peer = self.clock.now, self._peer(device)
        if peer is not None:
            ready += self._dma(None, SIGNAL_BYTES, peer).latency
            self.traffic.sent[peer] += SIGNAL_BYTES
        self._arrivals[semaphore].append((ready, amount, peer is not None))

    def wait(self, semaphore: int, amount: int) -> None:
        count, arrivals, clock = self._counts[semaphore], self._arrivals[semaphore], self.clock
        while count < amount and arrivals:
            ready, more, is_remote = arrivals.popleft()
            count += more
            if ready > clock.now:
                self.traffic.exposed_seconds += ready - clock.now if is_remote else 0
                clock.now = ready
        self._counts[semaphore] = max(count - amount, 0)

    def _peer(self, device: int | None) -> int | None:
        peer = self.partition if device is None else device % self._target.partitions
        return None if peer == self.partition else peer

    def _dma(self, op: Op | None, size: int, peer: int | None) -> _Dma:
        if (op, size, peer) not in self._dmas:
            self._dmas[op, size, peer] = self._price(op, size, peer)
        return self._dmas[op, size, peer]

    def _price(self, op: Op | None, size: int, peer: int | None) -> _Dma:
        chip, moved, spaces = self._target.chip, float(size), []
        if op:
            end, spaces = sized_end(op), [value.space for value in op.operands[:2]]
            moved *= end.padded_bytes / end.packed_bytes if len(end.shape) > 1 and end.size else 1
        read, written = (moved * (spaces[at : at + 1] == [Space.HBM]) for at in (0, 1))
        latency = chip.dma_microseconds * 1e-6
        if peer is not None:
            self.effort += source.ROUTE_EFFORT
            path = self._target.network.path(self.partition, peer)
            transfer = Transfer(
                "", size, size * path.seconds_per_byte, frozenset([path.first_link])
            )
            return _Dma(transfer, latency + path.latency, read, written)
        if Space.HOST in spaces:
            seconds = work.pcie_seconds(size, chip) - latency
            return _Dma(Transfer("", size, seconds, frozenset(["PCIe"])), latency, read, written)
        seconds = work.hbm_seconds(read, written, chip) * self._cores  # They share the HBM.
        return _Dma(Transfer("", size, seconds, frozenset([transfers.HBM])), latency, read, written)

    def repeat(self, counters: range, effort: int) -> Iterable[int]:
        if len(counters) > _FEW_ITERATIONS:
            return self._within_means(counters, effort)
        self.effort += effort * len(counters)
        return counters

    def _within_means(self, counters: range, effort: int) -> Iterator[int]:
        """Once the effort is spent, the other iterations are taken to be like the first ones."""
        start, counts, traffic = self.clock.now, self.counts.copy(), copy.deepcopy(self.traffic)
        for done, counter in enumerate(counters):
            self.effort += effort
            if self.effort > self._most_effort and done >= _FEW_ITERATIONS:
                more, self.is_cut = len(counters) / done - 1, True
                self.clock.now += more * (self.clock.now - start)
                self.counts = [x + more * (x - y) for x, y in zip(self.counts, counts, strict=True)]
                self.traffic.add(self.traffic, more)
                self.traffic.add(traffic, -more)
                return
            yield counter

    def endlessly(self, effort: int) -> Iterator[int]:
        for turn in itertools.count():
            self.effort += effort
            if self.effort > self._most_effort and turn >= _FEW_ITERATIONS:
                self.is_cut = True
                return
            yield turn


def follow(
    outline: Outline,
    step: Any,
    core_arguments: tuple[Stretches, Target, Given, Sequence[int], int],
    memory: Array,
    kept: Sequence[int],
) -> Course:
    core, axis = _Core(*core_arguments), outline.signature.core_axis
    busy, effort = np.zeros(kept), source.effort(outline.call.body, outline)
    for core.number in range(outline.signature.cores):
        own = [
            slice(core.number, core.number + 1) if at == axis else slice(None)
            for at in range(len(kept))
        ]
        steps = busy[(*own, ...)]
        places = itertools.product(
            *(range(side)[span] for side, span in zip(kept, own, strict=True))
        )
        words = [int(x) if x.is_integer() else x for x in memory.tolist()]
        ends = [core.clock.now]
        for _, ids in zip(core.repeat(range(steps.size), effort), places, strict=False):
            step(core, words, *ids)
            ends.append(core.clock.now)
        followed = np.diff(ends)
        rest = np.full(steps.size - len(followed), (core.clock.now - ends[-1]))
        steps[...] = np.concatenate([followed, rest / max(len(rest), 1)]).reshape(steps.shape)
    return Course(busy, np.array(core.counts), core.traffic, core.effort, core.is_cut)
