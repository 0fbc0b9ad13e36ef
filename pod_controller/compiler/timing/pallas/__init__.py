"""What a Pallas kernel costs, from its body: which steps run, which blocks move, and what overlaps.

Only its outline is followed. That is done `at_once` for all steps if they are independent, and
`in_order` if it has DMAs or state of its own. `windows` then adds the pipeline round the steps.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from pod_controller.compiler.analysis.pallas.guesses import Guesses
from pod_controller.compiler.analysis.pallas.outline import Outline
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.work import Remote, Work
from pod_controller.compiler.timing.pallas import at_once, course, in_order, source, windows
from pod_controller.compiler.timing.pallas.course import Given, Traffic
from pod_controller.compiler.timing.pallas.stretches import Stretches

# For some of a call's operands, the value on each partition, or just one if all have the same.
Tables = Mapping[int, Sequence[Array]]

_MOST_STEPS = 1 << 22
_LEAST_EFFORT = 20_000  # Of following any kernel on one more device.
_REMEMBERED = 16
_MOST_REWRITES = 16


@dataclasses.dataclass
class Usage:
    """Of one device, in some calls."""

    counts: Array  # Of each stretch.
    seconds: float = 0
    traffic: Traffic = dataclasses.field(default_factory=Traffic)
    cores: int = 1
    effort: float = 0
    is_cut: bool = False

    def add(self, other: "Usage", times: float) -> None:
        self.counts = self.counts + times * other.counts
        self.seconds += times * other.seconds
        self.traffic.add(other.traffic, times)
        self.cores = other.cores
        self.is_cut |= other.is_cut


class KernelTimer:
    def __init__(self, call: Op, target: Target) -> None:
        self.outline = Outline(call)
        self.deciding, self.needs_data = self.outline.deciding, self.outline.needs_data
        self._target = target
        self._stretches = Stretches(self.outline, target.chip)
        self._is_stateless = at_once.can_follow(self.outline, call.body)
        self._steps: dict[bool, Any] = {}  # By whether they guess.
        self._works: dict[object, Work] = {}

    @functools.cached_property
    def _guesses(self) -> Guesses:
        return Guesses(self.outline)

    def work(self, tables: Tables) -> Work:
        """Of one call, on the device that takes longest."""
        key = tuple((at, *(x.tobytes() for x in copies)) for at, copies in sorted(tables.items()))
        if key not in self._works:
            if len(self._works) >= _REMEMBERED:
                del self._works[next(iter(self._works))]
            self._works[key] = self.combined(dict(self._on_each_device(tables)))
        return self._works[key]

    def mean(self, calls: Sequence[tuple[Given, float]]) -> Usage:
        """Of one device's calls, each made so many times."""
        total, count = Usage(np.zeros(len(self._stretches.work))), sum(n for _, n in calls)
        for given, times in calls:
            total.add(self._usage(given), times / count)
        return total

    def _on_each_device(self, tables: Tables) -> Iterator[tuple[int, Usage]]:
        """As many as can be followed in about a second. Devices at the ends differ most."""
        differ = self.outline.needs_device or any(len(x) > 1 for x in tables.values())
        count = self._target.partitions if differ or self.outline.call["communicates"] else 1
        effort, seen = 0.0, set()
        for done, partition in enumerate(dict.fromkeys([0, count - 1, *range(count)]), start=1):
            operands = {at: copies[partition % len(copies)] for at, copies in tables.items()}
            key = tuple(table.tobytes() for table in operands.values())
            if key in seen and not (self.outline.needs_device or self.outline.call["communicates"]):
                continue
            seen.add(key)
            usage = self._usage(Given(operands, partition))
            effort += _LEAST_EFFORT + usage.effort
            is_last = effort > in_order.MOST_EFFORT and 1 < done < count
            usage.is_cut |= is_last
            yield partition, usage
            if is_last:
                return

    def _usage(self, given: Given) -> Usage:
        outline, signature = self.outline, self.outline.signature
        operands = dict(given.operands)
        if len(operands) < len(outline.deciding):
            operands = self._guesses.operands | operands
        sides = signature.sides([int(operands[at]) for at in range(signature.dynamic_sides)])
        kept, memory = _shortened(sides), course.scalar_memory(outline, operands)
        shares = self._shares(kept)
        steps = at_once.Steps(outline, memory, sides, kept, given.partition)
        if self._is_stateless:
            body = steps.course(self._stretches)
        else:
            arguments = self._stretches, self._target, given, sides, len(shares)
            body = in_order.follow(outline, self._step(given), arguments, memory, kept)
        starts = [
            steps.starts(x.index_map) if at_once.can_follow(outline, x.index_map) else None
            for x in signature.windows
        ]
        traffic, seconds = body.traffic, 0.0
        traffic.hbm_seconds /= len(shares)
        for share in shares:
            placed = [
                (window, found and [_part(x, kept, share) for x in found])
                for window, found in zip(signature.windows, starts, strict=True)
            ]
            busy = np.asarray(np.broadcast_to(body.busy, kept)[share])
            took = windows.core_seconds(busy, placed, len(shares), self._target.chip, traffic)
            seconds = max(seconds, took, traffic.hbm_seconds)
        followed = Usage(body.counts, seconds, traffic, len(shares))
        usage = Usage(0 * body.counts, effort=body.effort, is_cut=body.is_cut or kept != sides)
        times = math.prod(sides) / max(math.prod(kept), 1)
        if body.is_cut and given.scalars is None and len(given.operands) < len(outline.deciding):
            times *= _plausible_share(outline.call, times * traffic.written)
        usage.add(followed, times)
        return usage

    def _step(self, given: Given) -> Any:
        guesses = given.scalars is None and self.outline.needs_data
        if guesses not in self._steps:
            guessed = self._guesses if guesses else None
            self._steps[guesses] = source.step_function(self.outline, self._stretches, guessed)
        return self._steps[guesses]

    def _shares(self, sides: list[int]) -> list[tuple[slice, ...]]:
        """Each core's part of the grid. A megacore halves a parallel axis, if it has one."""
        axis, cores = self.outline.signature.core_axis, self.outline.signature.cores
        if axis is None:
            kinds = enumerate(self.outline.call["semantics"])
            parallel = [at for at, kind in kinds if kind == "parallel" and sides[at] > 1]
            axis = min(parallel, key=lambda at: sides[at] % 2 / sides[at], default=None)
            cores = self._target.chip.cores_per_device
        if axis is None:
            return [()]
        each = -(-sides[axis] // cores)
        return [(*[slice(None)] * axis, slice(at * each, (at + 1) * each)) for at in range(cores)]

    def combined(self, by_partition: Mapping[int, Usage]) -> Work:
        usage = max(by_partition.values(), key=lambda each: each.seconds)
        traffic = usage.traffic
        stretches = list(zip(usage.counts.tolist(), self._stretches.work, strict=True))
        by_unit: dict[str, float] = collections.defaultdict(float, hbm=0)
        for count, work in stretches:
            by_unit[work.unit] += count * work.seconds
        compute = sum(by_unit.values())
        by_unit["hbm"] = math.inf if traffic.outstanding_seconds > compute else 0
        remote, seconds = self._remote(by_partition, usage)
        return Work(
            seconds,
            flops=round(sum(count * work.flops for count, work in stretches)),
            mxu_seconds=sum(count * work.mxu_seconds for count, work in stretches),
            hbm_bytes=round(traffic.read + traffic.written),
            vector_seconds=sum(count * work.vector_seconds for count, work in stretches),
            dma_seconds=min(traffic.hbm_seconds, seconds),
            written_bytes=round(traffic.written),
            unit=max(by_unit, key=by_unit.__getitem__),
            compute_seconds=compute / usage.cores,
            remote=remote,
            is_extrapolated=any(each.is_cut for each in by_partition.values()),
        )

    def _remote(
        self, by_partition: Mapping[int, Usage], slowest: Usage
    ) -> tuple[Remote | None, float]:
        """With the call's seconds: it goes no faster than the link that all devices load most."""
        flows = [
            (x, *sent) for x, each in by_partition.items() for sent in each.traffic.sent.items()
        ]
        if not flows:
            return None, slowest.seconds
        links = self._target.network.exchange(*map(np.array, zip(*flows, strict=True)))
        starting = self._target.chip.collective_microseconds * 1e-6
        seconds = max(slowest.seconds + starting, links.seconds)
        exposed = slowest.traffic.exposed_seconds / slowest.cores + seconds - slowest.seconds
        busiest = max((each.traffic for each in by_partition.values()), key=lambda x: x.remote_dmas)
        size, peers = sum(busiest.sent.values()), len(busiest.sent)
        return Remote(busiest.remote_dmas, size, peers, links, min(exposed, seconds)), seconds


def _plausible_share(call: Op, written: float) -> float:
    """Of a guessed course that was too long to follow, and writes so many bytes.

    A schedule has room for far more steps than it ever holds. Guessing that it is full shows in
    results that are written over and over. Then only the work that writes them once is counted.
    """
    size = sum(result.padded_bytes for result in call.results)
    return size / written if written > _MOST_REWRITES * size > 0 else 1


def _shortened(sides: list[int]) -> list[int]:
    """Of a grid that is too large to follow, the start of its first axes stands for all of them."""
    kept = list(sides)
    for axis, side in enumerate(sides):
        if (steps := math.prod(kept)) > _MOST_STEPS:
            kept[axis] = min(side, 2 * max(side * _MOST_STEPS // steps // 2, 1))
    return kept


def _part(array: Array, sides: Sequence[int], share: tuple[slice, ...]) -> Array:
    """A core's share of an array that broadcasts to the grid."""
    array = np.asarray(array)
    is_along = bool(share) and array.ndim == len(sides) and array.shape[len(share) - 1] > 1
    return array[share] if is_along else array
