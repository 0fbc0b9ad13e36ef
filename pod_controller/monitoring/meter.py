"""Adds up what executions cost in the model: in all, and over the last few seconds."""

import collections
import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence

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

    tap: "_Tap"
    devices: list[int]
    vmem_bytes: int
    counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)


class _Tap(Listener):
    """Tells the meter of one slice, whose chips may have other numbers in the pod."""

    def __init__(self, meter: "Meter", slice_: Slice, chips: Sequence[int]) -> None:
        self.slice = slice_
        self.chips = chips
        self.devices = [device for chip in chips for device in slice_.devices_of(chip)]
        self._meter = meter

    def on_start(self, executable: Executable, peak_bytes: Mapping[int, int]) -> None:
        self._meter.note_peaks({self.devices[at]: size for at, size in peak_bytes.items()})

    def on_success(
        self, executable: Executable, timing: Timing, counts: Counts, kernels: KernelParts
    ) -> None:
        self._meter.note_success(self, executable, timing, counts, kernels)


class Meter:
    """Noting an execution costs next to nothing. `advance` does the work, for many at once."""

    def __init__(self) -> None:
        self.total = Usage()
        self._uncounted: dict[Timing, _Uncounted] = {}
        self._fresh = Usage()
        self._window: collections.deque[tuple[float, Usage]] = collections.deque()

    def listener(self, slice_: Slice, chips: Sequence[int]) -> Listener:
        return _Tap(self, slice_, chips)

    def note_peaks(self, peak_bytes: Mapping[int, int]) -> None:
        for device, size in peak_bytes.items():
            self._fresh.raise_peak(("hbm", device), size)

    def note_success(
        self,
        tap: _Tap,
        executable: Executable,
        timing: Timing,
        counts: Counts,
        kernels: KernelParts,
    ) -> None:
        if timing not in self._uncounted:
            vmem_bytes = executable.compiled.memory.vmem_bytes
            devices = [tap.devices[at] for at in executable.devices]
            self._uncounted[timing] = _Uncounted(tap, devices, vmem_bytes)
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
        sums, slice_ = self._fresh.sums, program.tap.slice
        amounts = {
            "seconds": part.seconds,
            "busy": part.seconds - part.exposed_seconds,
            "mxu": part.mxu_seconds,
            "vector": part.vector_seconds,
            "hbm_bytes": part.hbm_bytes,
            "flops": part.flops,
            "joules": part.joules,
        }
        for device in program.devices:
            self._fresh.raise_peak(("vmem", device), program.vmem_bytes)
            for name, amount in amounts.items():
                sums[name, device] += count * amount
        faulty = dataclasses.replace(slice_, faults=faults)
        for link in part.links:
            ends = link.chip, link.neighbour
            seconds = link.bytes * faulty.slowness(*ends) / slice_.fabric.rate(*ends)
            in_pod = program.tap.chips[link.chip], program.tap.chips[link.neighbour]
            sums["link_bytes", in_pod] += count * link.bytes
            sums["link_busy", in_pod] += count * seconds
        for each in part.collectives:
            sums["collectives", each.op] += count * each.count
            sums["collective_bytes", each.op] += count * each.count * each.bytes
            sums["collective_seconds", each.op] += count * each.seconds
