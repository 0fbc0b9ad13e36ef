"""Joins the launches of several processes into one run.

Each process launches a program on its own devices, and it runs once all of its devices have it.
"""

import asyncio
import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from chip_worker.errors import PodError
from pod_controller.backends.pjrt import programs
from pod_controller.backends.pjrt.programs import Program
from pod_controller.compiler import formats
from pod_controller.runtime.runtime import Runtime
from pod_controller.runtime.session import Session
from pod_controller.runtime.shards import Executable, Outcome, Shard
from pod_controller.runtime.steps import OutOfSteps
from pod_proto.compiler_pb2 import Places, Port
from pod_proto.program_pb2 import Callback


@dataclasses.dataclass(eq=False)
class Launch:
    """One process's part. It has a list of arguments and one of results for each of its devices."""

    session: Session
    program: Program
    devices: Sequence[int]
    arguments: Sequence[Sequence[int]]
    results: Sequence[Sequence[int]]
    kept: Collection[int]
    line: str
    outcome: Outcome = dataclasses.field(default_factory=Outcome)

    @property
    def needed_devices(self) -> Sequence[int]:
        return self.devices if self.program.is_local else self.program.executable.devices

    def may_join(self, other: "Launch") -> bool:
        """Replicas need only agree on their collectives, which the compiler checks."""
        ours, theirs = self.program, other.program
        are_replicas = ours.request.is_replicated and theirs.request.is_replicated
        is_alike = are_replicas or ours.identity == theirs.identity
        return is_alike and self.needed_devices == other.needed_devices

    def fail(self, error: PodError) -> None:
        for handles in self.results:
            self.session.fail_arrays(handles, error)
        self.delete_donated()
        self.outcome.set_result(error)

    def delete_donated(self) -> None:
        donated = [at for at in self.program.executable.donated if at not in self.kept]
        self.session.delete(handles[at] for handles in self.arguments for at in donated)


def program_of(launches: Sequence[Launch]) -> Program:
    """What all of them run together. It may still be compiling."""
    first = launches[0].program
    if all(each.program.identity == first.identity for each in launches):
        return first
    return first.merged_with([each.program for each in launches])


def run(owner: object, launches: Sequence[Launch]) -> None:
    """`launches` are in the order of the program's devices. Any failure is that of them all."""
    try:
        outcome = _start(owner, launches)
    except OutOfSteps:
        return
    except Exception as cause:
        error = PodError.wrap(cause, "to launch a program")
        for launch in launches:
            launch.fail(error)
        return

    def pass_on(outcome: Outcome) -> None:
        for launch in launches:
            launch.outcome.set_result(outcome.result())

    outcome.add_done_callback(pass_on)


def _start(owner: object, launches: Sequence[Launch]) -> Outcome:
    first, program = launches[0], program_of(launches)
    executable = program.on(first.devices[0]) if program.is_local else program.executable
    program.announce(first.session)
    places = dict(zip(launches, _places(launches, executable), strict=True))
    sessions = {device: launch.session for launch in launches for device in launch.devices}

    async def call_host(device: int, call: Callback) -> Callback:
        return await sessions[device].callbacks.call(device, call)

    arguments: dict[int, dict[int, Shard]] = {}  # By device and place.
    for launch, where in places.items():
        launch.session.callbacks.note_caller(executable)
        for device, handles in zip(launch.devices, launch.arguments, strict=True):
            shards = (launch.session.array(handle)[0] for handle in handles)
            arguments[device] = dict(zip(where.parameters, shards, strict=True))
    kept = {where.parameters[at] for launch, where in places.items() for at in launch.kept}
    runtime, fillers = first.session.runtime, []
    try:
        for device, given in arguments.items():
            for at in set(range(len(executable.compiled.parameters))).difference(given):
                given[at] = _zeros(runtime, device, executable.compiled.parameters[at])
                fillers.append(given[at])
        inputs = [
            [arguments[device][at] for device in executable.devices]
            for at in range(len(executable.compiled.parameters))
        ]
        outputs, outcome = runtime.execute(owner, executable, inputs, kept, call_host)
    finally:
        for shard in fillers:
            shard.release()
    _hand_out(outputs, executable, places)
    return outcome


def _places(launches: Sequence[Launch], executable: Executable) -> list[Places]:
    compiled = executable.compiled
    if not compiled.places:
        in_order = Places(
            parameters=range(len(compiled.parameters)), results=range(len(compiled.results))
        )
        return [in_order] * len(launches)
    variants = programs.variants([each.program for each in launches])
    return [compiled.places[variants.index(each.program.identity)] for each in launches]


def _zeros(runtime: Runtime, device: int, port: Port) -> Shard:
    """For an argument that only other replicas' variants have."""
    value, data = formats.shard_of(port), asyncio.Future[np.ndarray]()
    data.set_result(np.zeros(value.shape, value.dtype))
    return runtime.put([device], value, port.memory_kind, data)[0]


def _hand_out(
    outputs: Sequence[Sequence[Shard]], executable: Executable, places: dict[Launch, Places]
) -> None:
    columns = {device: column for column, device in enumerate(executable.devices)}
    for launch, where in places.items():
        for device, handles in zip(launch.devices, launch.results, strict=True):
            column, wanted = columns[device], list(where.results)
            for handle, at in zip(handles, wanted, strict=True):
                launch.session.keep(handle, [outputs[at][column]])
            for at in set(range(len(outputs))).difference(wanted):
                outputs[at][column].release()
        launch.delete_donated()
