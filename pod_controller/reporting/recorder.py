"""Listens to a runtime, and makes the report and the trace of what it has heard."""

from collections.abc import Mapping, Sequence

from chip_worker.hardware import Slice
from chip_worker.ir import encoding
from pod_controller.compiler import formats
from pod_controller.compiler.cost import mxu
from pod_controller.compiler.small_values import SmallValues
from pod_controller.reporting import findings
from pod_controller.reporting.programs import ProgramRecord
from pod_controller.runtime import shards
from pod_controller.runtime.hbm import Hbm, Resident
from pod_controller.runtime.kernels import KernelParts, Kernels
from pod_controller.runtime.listener import Listener
from pod_controller.runtime.shards import Executable, Shard
from pod_controller.runtime.timing import Counts, Timing, counts_of_slowest
from pod_proto import marks, report
from pod_proto.compiler_pb2 import Finding
from pod_proto.trace_pb2 import Trace


class Recorder(Listener):
    def __init__(self, slice_: Slice) -> None:
        self._slice = slice_
        self._records: dict[bytes, ProgramRecord] = {}  # By fingerprint.
        self._overflows: dict[str, Finding] = {}  # By purpose.
        self._foreseen: dict[str, Finding] = {}  # The same, as far as compiling shows them.
        self._lone_arrays: dict[int, Finding] = {}  # By buffer.

    def record_of(self, executable: Executable) -> ProgramRecord:
        if executable.fingerprint not in self._records:
            self._records[executable.fingerprint] = ProgramRecord(executable.compiled)
        return self._records[executable.fingerprint]

    def on_compilation(self, executable: Executable) -> None:
        """A script that only compiles is asking whether the program fits beside nothing else."""
        self.record_of(executable)
        peak = executable.compiled.memory.peak_bytes
        if peak > self._slice.chip.hbm_bytes:
            hbm = hbm_with_arguments(executable, self._slice)
            purpose, temporaries = executable.purpose, executable.temporaries
            if error := hbm.overflow(peak - hbm.used, purpose, temporaries):
                self._foreseen[purpose] = findings.overflow(error.message, temporaries)

    def on_array(self, array: Sequence[Shard]) -> None:
        """What seemed an array of its own may turn out to be a shard."""
        for shard in array:
            self._lone_arrays.pop(shard.buffer, None)
        if len(array) == 1 and (finding := findings.lone_array(array[0], self._slice)):
            self._lone_arrays[array[0].buffer] = finding

    def on_need(self, executable: Executable, hbm_bytes: int) -> None:
        self.record_of(executable).note_need(hbm_bytes)

    def on_overflow(self, purpose: str, message: str, arrays: Sequence[Resident]) -> None:
        self._overflows.setdefault(purpose, findings.overflow(message, arrays))

    def on_start(self, executable: Executable, peak_bytes: Mapping[int, int]) -> None:
        self.record_of(executable).note_start(executable)

    def on_success(
        self, executable: Executable, timing: Timing, counts: Counts, kernels: KernelParts
    ) -> None:
        self.record_of(executable).note_success(timing, counts, kernels)

    def on_assumption(self, fingerprint: bytes, text: str) -> None:
        self._records[fingerprint].note_assumption(text)

    async def settle(self) -> None:
        """Waits until the cost of every fault is known. More executions may end meanwhile."""
        while pending := self._unsettled():
            await pending[0].settle()

    def _unsettled(self) -> list[Timing]:
        return [
            timing
            for record in self._records.values()
            for timing in record.faulty_timings.values()
            if not timing.is_settled
        ]

    def to_trace(self) -> bytes:
        programs = (record.to_trace() for record in self._users_records())
        return Trace(
            slice=self._slice.to_json(),
            peak_flops=mxu.peak_flops(self._slice.chip),
            programs=[program for program in programs if program.executions],
        ).SerializeToString()

    def to_report(self) -> report.Report:
        records = self._users_records()
        programs = [record.to_report(self._slice) for record in records]
        foreseen = [x for purpose, x in self._foreseen.items() if purpose not in self._overflows]
        others = [*self._overflows.values(), *foreseen, *self._lone_arrays.values()]
        ranked = findings.rank([x.compiled for x in records], programs, others, self._slice)
        programs.sort(key=lambda x: (-x.seconds * max(x.executions, 1), -x.executions))
        return report.Report(
            slice=report.SliceDescription(**self._slice.to_dict()),
            programs=programs,
            findings=ranked,
        )

    def _users_records(self) -> list[ProgramRecord]:
        """All but the probes that podsim's client runs for itself."""
        return [x for x in self._records.values() if x.compiled.name != f"jit_{marks.PROBE}"]


def hbm_with_arguments(executable: Executable, slice_: Slice) -> Hbm:
    """The account of a device that holds nothing but the program's arguments."""
    hbm = Hbm(executable.devices[0], slice_.chip.hbm_bytes)
    for port in executable.compiled.parameters:
        value = formats.shard_of(port)
        hbm.allocate(shards.resident(value, port.memory_kind, port.name))
    return hbm


def alone(executable: Executable, slice_: Slice) -> Recorder:
    """The account of one execution, on devices that hold nothing but its arguments."""
    compiled, recorder = executable.compiled, Recorder(slice_)
    recorder.on_compilation(executable)
    record = recorder.record_of(executable)
    record.note_start(executable)
    if len(compiled.parts) > 1:
        given = executable.request.arguments
        arguments = {
            at: (encoding.decode_tensor(given[port.name]),)
            for at, port in enumerate(compiled.parameters)
            if port.name in given and given[port.name].type == port.shard
        }
        tally = SmallValues(compiled).tally(arguments)
        counts = counts_of_slowest(compiled.parts, [tally.counts])
        kernels = Kernels(compiled, slice_).of_estimate(tally) if tally.kernel_calls else {}
        record.note_success(Timing(compiled), counts, kernels)
        for assumption in tally.assumptions:
            record.note_assumption(assumption)
    return recorder
