"""Admits arrays and programs to a pod's devices, and tells its listeners.

Requests take effect at once, in order, and return shards that become ready later. All of this is
the same in a run and in an estimate. Only the `Engine` differs.
"""

import copy
import itertools
from collections.abc import Awaitable, Collection, Sequence

from chip_worker.errors import Code, PodError
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Value
from pod_controller.compiler import small_values
from pod_controller.compiler.process import Compiler
from pod_controller.runtime import shards
from pod_controller.runtime.engine import CallHost, Engine, Execution, no_host
from pod_controller.runtime.hbm import Hbm, Resident
from pod_controller.runtime.kernels import KernelParts, Kernels
from pod_controller.runtime.listener import Listener
from pod_controller.runtime.shards import Executable, Outcome, Shard
from pod_controller.runtime.steps import StepLimit
from pod_controller.runtime.timing import Counts, Timing, counts_of_slowest
from pod_proto.compiler_pb2 import CompileRequest


class Runtime:
    def __init__(
        self,
        engine: Engine,
        compiler: Compiler,
        steps: StepLimit | None = None,
        listeners: Sequence[Listener] = (),
        accounts: Sequence[Hbm] = (),
    ) -> None:
        """A part of a pod is given the pod's own `accounts` of its devices."""
        self.slice = slice_ = engine.slice.repaired()
        self.engine = engine
        self.compiler = compiler
        self.steps = steps
        self.hbm = accounts or [Hbm(at, slice_.chip.hbm_bytes) for at in range(slice_.devices)]
        self.listeners = tuple(listeners)

    def with_listener(self, listener: Listener) -> "Runtime":
        """The same devices and memory. `listener` hears only of what is asked through this view."""
        view = copy.copy(self)
        view.listeners = (*self.listeners, listener)
        return view

    async def load(self, request: CompileRequest) -> Executable:
        compiled = await self.compiler.compile(request)
        if self.engine.has_data and compiled.HasField("cannot_run"):
            raise PodError.from_proto(compiled.cannot_run)
        return Executable(request, compiled)

    def put(
        self,
        devices: Sequence[int],
        value: Value,
        memory_kind: str,
        data: Awaitable[Array],
        pieces: int = 1,
    ) -> list[Shard]:
        """The same array on each of `devices`. It may be one of several `pieces` of a whole."""
        resident = shards.resident(value, memory_kind, "the host")
        self._require(devices, resident.size, f"an array of {value}", [resident])
        targets = self._shards(devices, value, memory_kind, resident, Outcome())
        if self.engine.has_data or small_values.is_small(Value(value.dtype, (pieces, value.size))):
            self.engine.write(targets, data)
        else:
            targets[0].made.set_result(None)
        return targets

    def copy(
        self, owner: object, sources: Sequence[Shard], devices: Sequence[int], memory_kind: str
    ) -> list[Shard]:
        """Copies each shard to its device in `devices`."""
        value = sources[0].value
        resident = shards.resident(value, memory_kind, sources[0].resident.source)
        self._require(devices, resident.size, f"a copy of {value}", [resident])
        targets = self._shards(devices, value, memory_kind, resident, Outcome())
        for source, target in zip(sources, targets, strict=True):
            target.ancestry = source.ancestry
        self.engine.copy(owner, sources, targets)
        return targets

    def execute(
        self,
        owner: object,
        executable: Executable,
        arguments: Sequence[Sequence[Shard]],
        kept: Collection[int],
        call_host: CallHost = no_host,
    ) -> tuple[list[list[Shard]], Outcome]:
        """Arguments and results have a shard for each device. Those `kept` are never donated."""
        devices, plan = executable.devices, executable.compiled.memory
        purpose = executable.purpose
        if any([shard.device for shard in argument] != devices for argument in arguments):
            message = f"An argument of {purpose} is not on its devices, which are {devices}."
            raise PodError(Code.INVALID_ARGUMENT, message)
        ancestry = self.steps.admit(executable, arguments) if self.steps else frozenset()
        donated = [at for at in executable.donated if at not in kept]
        growth = plan.peak_bytes - plan.argument_bytes
        if donated != executable.donated:
            growth += plan.aliased_bytes
        self._admit(executable, growth)
        for at in donated:
            for shard in arguments[at]:
                shard.release()

        outcome = Outcome()
        results = [self._shards(devices, *result, outcome) for result in executable.results]
        if ancestry:
            for shard in itertools.chain.from_iterable(results):
                shard.ancestry = ancestry
        timing, fingerprint = self._timing(executable), executable.fingerprint

        slice_ = self.engine.slice

        def kernels() -> Kernels:
            timing.kernels = timing.kernels or Kernels(executable.compiled, slice_)
            return timing.kernels

        def on_counts(by_device: Sequence[Counts], kernel_parts: KernelParts) -> None:
            counts = counts_of_slowest(executable.compiled.parts, by_device)
            for listener in self.listeners:
                listener.on_success(executable, timing, counts, kernel_parts)

        def on_assumption(text: str) -> None:
            for listener in self.listeners:
                listener.on_assumption(fingerprint, text)

        execution = Execution(
            executable, arguments, results, outcome, on_counts, kernels, on_assumption, call_host
        )
        self.engine.execute(owner, execution)
        return results, outcome

    def _admit(self, executable: Executable, growth: int) -> None:
        peaks = {device: self.hbm[device].used + growth for device in executable.devices}
        need = max(peaks.values())
        for listener in self.listeners:
            listener.on_need(executable, need)
        self._require(executable.devices, growth, executable.purpose, executable.temporaries)
        for device in executable.devices:
            self.hbm[device].note_peak(growth)
        for listener in self.listeners:
            listener.on_start(executable, peaks)

    def _timing(self, executable: Executable) -> Timing:
        """With the links as they are now. What their faults cost is found in the background."""
        slice_ = self.engine.slice
        if not (slice_.faults and any(part.links for part in executable.compiled.parts)):
            return executable.timings[()]
        if slice_.faults not in executable.timings:
            request = CompileRequest()
            request.CopyFrom(executable.request)
            request.slice = slice_.to_json()
            timing = executable.timings[slice_.faults] = Timing(executable.compiled)
            timing.retime(slice_.faults, self.compiler.compile(request))
        return executable.timings[slice_.faults]

    def _require(
        self, devices: Sequence[int], size: int, purpose: str, arrays: Sequence[Resident]
    ) -> None:
        fullest = max((self.hbm[device] for device in devices), key=lambda hbm: hbm.used)
        if error := fullest.overflow(size, purpose, arrays):
            for listener in self.listeners:
                listener.on_overflow(purpose, error.message, arrays)
            if self.engine.has_data:  # An estimate reports it and goes on.
                raise error

    def _shards(
        self,
        devices: Sequence[int],
        value: Value,
        memory_kind: str,
        resident: Resident,
        made: Outcome,
    ) -> list[Shard]:
        process_of = self.engine.process_of
        return [
            Shard(device, self.hbm[device], process_of(device), value, memory_kind, resident, made)
            for device in devices
        ]
