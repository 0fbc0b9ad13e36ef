"""What is known of one program, and its entries in a report and in a trace."""

import collections
import dataclasses
from collections.abc import Mapping

from chip_worker.hardware import LinkFaults, Slice
from pod_controller.reporting import breakdown
from pod_controller.runtime.kernels import KernelParts, blend
from pod_controller.runtime.shards import Executable
from pod_controller.runtime.timing import Counts, Timing
from pod_proto import report
from pod_proto.compiler_pb2 import Compiled, Part
from pod_proto.trace_pb2 import Trace

# How often each part ran, by the state of the links and the part's place in the program.
_Runs = Mapping[tuple[LinkFaults, int], float]


class ProgramRecord:
    def __init__(self, compiled: Compiled) -> None:
        self.compiled = Compiled()
        self.compiled.CopyFrom(compiled)
        self.compiled.ClearField("program")
        self.faulty_timings: dict[LinkFaults, Timing] = {}
        self._starts: collections.Counter[int] = collections.Counter()  # By its first device.
        self._needed_bytes = compiled.memory.peak_bytes
        self._assumptions = dict.fromkeys(compiled.assumptions)
        self._successes = 0
        # Added up over those.
        self._runs: dict[tuple[LinkFaults, int], float] = collections.defaultdict(float)
        self._latest_faults: LinkFaults = ()
        self._latest_counts: Counts = {}
        self._latest_kernels: KernelParts = {}
        self._mean_kernels: dict[tuple[LinkFaults, int], Part] = {}

    def note_need(self, hbm_bytes: int) -> None:
        self._needed_bytes = max(self._needed_bytes, hbm_bytes)

    @property
    def _executions(self) -> int:
        """Processes that each run it on a device of their own do so side by side."""
        return max(self._starts.values(), default=0)

    def note_start(self, executable: Executable) -> None:
        self._starts[executable.devices[0]] += 1

    def note_assumption(self, text: str) -> None:
        self._assumptions[text] = None

    def note_success(self, timing: Timing, counts: Counts, kernels: KernelParts) -> None:
        if timing.faults:
            self.faulty_timings[timing.faults] = timing
        self._successes += 1
        self._latest_faults, self._latest_counts = timing.faults, counts
        self._latest_kernels = kernels
        for at, count in counts.items():
            key = timing.faults, at
            self._runs[key] += count
            if at in kernels:
                earlier = self._mean_kernels.get(key, kernels[at])
                self._mean_kernels[key] = blend(earlier, kernels[at], count / self._runs[key])

    def latest_total(self, field: str) -> float:
        """The sum of a field of `Part` over the last execution that succeeded."""
        total = 0.0
        for at, count in self._latest_counts.items():
            part = self._latest_kernels.get(at) or self._part(self._latest_faults, at)
            total += count * getattr(part, field)
        return total

    @property
    def _devices(self) -> float:
        """Those that work in an execution."""
        side_by_side = self._starts.total() / self._executions if self._executions else 1
        return side_by_side * len(self.compiled.devices)

    def to_report(self, slice_: Slice) -> report.Program:
        """The mean execution."""
        memory, runs, limit = self.compiled.memory, self._mean_runs(), slice_.chip.hbm_bytes
        seconds = self._total("seconds", runs)
        idling = seconds * slice_.chips * slice_.chip.idle_watts
        return report.Program(
            name=self.compiled.name,
            executions=self._executions,
            seconds=seconds,
            exposed_comm_seconds=self._total("exposed_seconds", runs),
            flops=round(self._total("flops", runs)),
            mxu_utilization=self._total("mxu_seconds", runs) / seconds if seconds else 0.0,
            joules=idling + self._devices * self._total("joules", runs),
            hbm_traffic_bytes=round(self._total("hbm_bytes", runs)),
            host_traffic_bytes=round(self._total("pcie_bytes", runs)),
            argument_bytes=memory.argument_bytes,
            peak_hbm_bytes=memory.peak_bytes,
            resident_bytes=max(0, self._needed_bytes - memory.peak_bytes),
            hbm_limit_bytes=limit,
            fits=self._needed_bytes <= limit and not self.compiled.HasField("cannot_run"),
            overflow_bytes=max(0, self._needed_bytes - limit),
            vmem_peak_bytes=memory.vmem_peak_bytes,
            kernels=breakdown.kernels((self._part(*key), times) for key, times in runs.items()),
            peak_arrays=breakdown.peak_arrays(memory),
            collectives=self._collectives(runs),
            links=self._links(runs),
            assumptions=self._all_assumptions(),
        )

    def to_trace(self) -> Trace.Program:
        """With the links as they were at its last execution."""
        compiled = self.compiled
        program = Trace.Program(
            name=compiled.name, executions=self._executions, devices=compiled.devices
        )
        for at, part in enumerate(compiled.parts):
            ran = sum(count for (_, which), count in self._runs.items() if which == at)
            times = ran / self._successes if self._successes else part.assumed_count
            program.parts.add(times=times, timeline=self._part(self._latest_faults, at).timeline)
        return program

    def _part(self, faults: LinkFaults, at: int) -> Part:
        if (faults, at) in self._mean_kernels:
            return self._mean_kernels[faults, at]
        return self.faulty_timings[faults].parts[at] if faults else self.compiled.parts[at]

    def _mean_runs(self) -> _Runs:
        """Until an execution has succeeded, these are what the compiler assumes."""
        if self._successes:
            return {key: total / self._successes for key, total in sorted(self._runs.items())}
        parts = enumerate(self.compiled.parts)
        return {((), at): part.assumed_count for at, part in parts if part.assumed_count}

    def _total(self, field: str, runs: _Runs) -> float:
        return float(sum(getattr(self._part(*key), field) * count for key, count in runs.items()))

    def _collectives(self, runs: _Runs) -> list[report.Collective]:
        """One that ran under several states of the links is listed once."""
        found: dict[tuple[int, int], report.Collective] = {}
        for (faults, at), times in runs.items():
            for place, each in enumerate(self._part(faults, at).collectives):
                count, seconds = each.count * times, each.seconds * times
                if earlier := found.get((at, place)):
                    count, seconds = earlier.count + count, earlier.seconds + seconds
                found[at, place] = report.Collective(
                    op=each.op,
                    bytes=each.bytes,
                    group_size=each.group_size,
                    count=count,
                    seconds=seconds,
                    source=each.source,
                )
        return [
            dataclasses.replace(each, count=breakdown.whole_if_possible(each.count))
            for each in found.values()
            if each.count
        ]

    def _links(self, runs: _Runs) -> list[report.Link]:
        sizes: dict[tuple[int, int], float] = collections.defaultdict(float)
        for key, count in runs.items():
            for link in self._part(*key).links:
                sizes[link.chip, link.neighbour] += link.bytes * count
        return [
            report.Link(chip=chip, neighbour=neighbour, bytes=round(size))
            for (chip, neighbour), size in sorted(sizes.items())
        ]

    def _all_assumptions(self) -> list[str]:
        assumptions = list(self._assumptions)
        if not self._successes:
            guessed = [part for part in self.compiled.parts[1:] if part.assumed_count]
            assumptions += dict.fromkeys(part.assumption for part in guessed)
        failures = [timing.failure for timing in self.faulty_timings.values() if timing.failure]
        return assumptions + [
            f"It ran on faulty links that could not be timed, so healthy ones are assumed. {why}"
            for why in dict.fromkeys(failures)
        ]
