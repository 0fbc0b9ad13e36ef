"""Adds up what executions cost in the model: in all, and over the last few seconds."""

import collections
import dataclasses
import time
from collections.abc import Iterable, Mapping

from chip_worker.hardware import LinkFaults, Slice
from pod_controller.runtime.kernels import KernelParts
from pod_controller.runtime.listener import Listener
from pod_controller.runtime.shards import Executable
from pod_controller.runtime.timing import Counts, Timing
from pod_proto.compiler_pb2 import Part

# Wall-clock. Shares are those of the executions that ended within it.
WINDOW_SECONDS = 5

Key = tuple[str, object]  # A quantity, and the device, link or kind of collective that it is of.


@dataclasses.dataclass
class Usage:
    sums: dict[Key, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(int))
    peaks: dict[Key, int] = dataclasses.field(default_factory=lambda: collections.defaultdict(int))

    def raise_peak(self, key: Key, size: int) -> None:
        self.peaks[key] = max(self.peaks[key], size)

    def add(self, others: Iterable["Usage"]) -> "Usage":
        for other in others:
            for key, amount in other.sums.items():
                self.sums[key] += amount
            for key, size in other.peaks.items():
                self.raise_peak(key, size)
        return self


@dataclasses.dataclass
class _Uncounted:
    """Executions of one program. It holds no `Executable`, which would stay loaded on the chips."""

    devices: list[int]
    vmem_bytes: int
    counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)


class Meter(Listener):
    """Noting an execution costs next to nothing. `advance` does the work, for many at once."""

    def __init__(self, slice_: Slice) -> None:
        self.total = Usage()
        self._slice = slice_
        self._uncounted: dict[Timing, _Uncounted] = {}
        self._fresh = Usage()
        self._window: collections.deque[tuple[float, Usage]] = collections.deque()

    def on_start(self, executable: Executable, peak_bytes: Mapping[int, int]) -> None:
        for device, size in peak_bytes.items():
            self._fresh.raise_peak(("hbm", device), size)

    def on_success(
        self, executable: Executable, timing: Timing, counts: Counts, kernels: KernelParts
    ) -> None:
        if timing not in self._uncounted:
            vmem_bytes = executable.compiled.memory.vmem_bytes
            self._uncounted[timing] = _Uncounted(executable.devices, vmem_bytes)
        program = self._uncounted[timing]
        program.counts.update({at: count for at, count in counts.items() if at not in kernels})
        for at in kernels.keys() & counts.keys():
            self._count(program, kernels[at], counts[at], timing.faults)

    def advance(self, *, is_busy: bool) -> None:
        for timing in [each for each in self._uncounted if each.is_settled]:
            program = self._uncounted.pop(timing)
            for at, count in program.counts.items():
                self._count(program, timing.parts[at], count, timing.faults)
        now = time.monotonic()
        if self._fresh.sums or not is_busy:
            self.total.add([self._fresh])
            self._window.append((now, self._fresh))
            self._fresh = Usage()
        # A step may take longer than the window, and the pod is not idle meanwhile.
        least_kept = 1 if is_busy else 0
        while len(self._window) > least_kept and self._window[0][0] < now - WINDOW_SECONDS:
            self._window.popleft()

    def recent(self) -> Usage:
        return Usage().add([*(usage for _, usage in self._window), self._fresh])

    def _count(self, program: _Uncounted, part: Part, count: float, faults: LinkFaults) -> None:
        sums, slice_ = self._fresh.sums, self._slice
        amounts = {
            "seconds": part.seconds,
            "busy": part.seconds - part.exposed_seconds,
            "mxu": part.mxu_seconds,
            "vector": part.vector_seconds,
            "hbm_bytes": part.hbm_bytes,
            "flops": part.flops,
        }
        for device in program.devices:
            self._fresh.raise_peak(("vmem", device), program.vmem_bytes)
            for name, amount in amounts.items():
                sums[name, device] += count * amount
        faulty = dataclasses.replace(slice_, faults=faults)
        for link in part.links:
            ends = link.chip, link.neighbour
            rate = slice_.fabric.rate(*ends)
            sums["link_bytes", ends] += count * link.bytes
            sums["link_busy", ends] += count * link.bytes * faulty.slowness(*ends) / rate
        for each in part.collectives:
            sums["collectives", each.op] += count * each.count
            sums["collective_bytes", each.op] += count * each.count * each.bytes
            sums["collective_seconds", each.op] += count * each.seconds
