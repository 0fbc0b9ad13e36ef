"""What holds a pod's data and runs its programs, and the engine of an estimate, which does not."""

import asyncio
import dataclasses
import itertools
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from chip_worker.errors import Code, PodError, used_at
from chip_worker.hardware import Slice
from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Value
from pod_controller.compiler.small_values import SmallValues
from pod_controller.compiler.small_values.values import copies_of
from pod_controller.runtime import host
from pod_controller.runtime.kernels import KernelParts, Kernels
from pod_controller.runtime.shards import ChipProcess, Executable, Outcome, Shard, first_failure
from pod_controller.runtime.timing import Counts
from pod_proto import channels
from pod_proto.chip_pb2 import ChipStatus
from pod_proto.program_pb2 import Callback

CallHost = Callable[[int, Callback], Awaitable[Callback]]  # It takes the device that calls.


async def no_host(device: int, call: Callback) -> Callback:
    error = PodError(Code.FAILED_PRECONDITION, "A job outlives its client, and cannot call it.")
    return Callback(failure=error.to_proto())


@dataclasses.dataclass(frozen=True)
class Execution:
    executable: Executable
    arguments: Sequence[Sequence[Shard]]
    results: Sequence[Sequence[Shard]]
    outcome: Outcome
    # Is told how often each device ran the program's data-dependent parts, and what those of them
    # that are Pallas kernels cost.
    on_counts: Callable[[Sequence[Counts], KernelParts], None]
    kernels: Callable[[], Kernels]
    on_assumption: Callable[[str], None]  # In an estimate, whenever it lacks a value that matters.
    call_host: CallHost


class Engine:
    """It holds only small values, and the rest read as zeros. `chips.Chips` does the real work."""

    has_data = False

    def __init__(self, slice_: Slice, on_first_guess: Callable[[], None] = lambda: None) -> None:
        self._slice = slice_
        self.ram = host.Ram()
        self._on_first_guess: Callable[[], None] | None = on_first_guess
        self._nowhere = ChipProcess(keeps_data=False)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._programs = weakref.WeakKeyDictionary[Executable, SmallValues]()
        self._order = asyncio.Lock()  # It is fair, so values are made in the order of the requests.
        self._last_execution: Outcome | None = None

    @property
    def slice(self) -> Slice:
        """With the faults that its links have now."""
        return self._slice

    @property
    def is_busy(self) -> bool:
        return False

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The event loop's own reference is weak.
        task.add_done_callback(self._tasks.discard)

    def process_of(self, device: int) -> ChipProcess:
        return self._nowhere

    def write(self, targets: Sequence[Shard], data: Awaitable[Array]) -> None:
        async def write() -> None:
            array = await data
            for shard in targets:
                shard.contents = array

        self._in_order(write, targets[0].made)

    def copy(self, owner: object, sources: Sequence[Shard], targets: Sequence[Shard]) -> None:
        async def copy() -> None:
            for source, target in zip(sources, targets, strict=True):
                target.contents, target.on_guess = source.contents, source.on_guess

        self._in_order(copy, targets[0].made)

    def execute(self, owner: object, execution: Execution) -> None:
        async def execute() -> None:
            executable = execution.executable
            if executable not in self._programs:
                self._programs[executable] = SmallValues(executable.compiled)
            _work_out(self._programs[executable], execution)

        self._in_order(execute, execution.outcome)
        self._last_execution = execution.outcome  # Earlier ones end before it.

    async def settle(self) -> None:
        """Waits for the executions of an estimate. Not for real ones, which may never end."""
        if self._last_execution:
            await first_failure([self._last_execution])

    def _in_order(self, work: Callable[[], Awaitable[None]], outcome: Outcome) -> None:
        async def perform() -> None:
            async with self._order:
                try:
                    await work()
                    outcome.set_result(None)
                except Exception as error:
                    outcome.set_result(PodError.wrap(error, "to work out a small value"))

        self.spawn(perform())

    async def wait_until_ready(self, shards: Sequence[Shard]) -> None:
        """Raises if they could not be made, or have been lost."""
        if error := await first_failure(dict.fromkeys(shard.made for shard in shards)):
            raise error.copy()

    async def read(self, shard: Shard) -> list[bytes]:
        await self.wait_until_ready([shard])
        if shard.contents is not None:
            return [shard.contents.tobytes()]
        if shard.on_guess:
            shard.on_guess(
                f"The script reads back {shard.value}{used_at(shard.resident.source)}, which "
                "is unknown. Zero is assumed, in any loop or branch that it decides."
            )
        if self._on_first_guess and shard.value.size:
            self._on_first_guess()
            self._on_first_guess = None
        whole, rest = divmod(shard.value.numpy_bytes, channels.PIECE_BYTES)
        if not whole:
            return [bytes(rest)]
        return [bytes(channels.PIECE_BYTES)] * whole + [bytes(rest)]

    def cancel(self, owner: object) -> None:
        """Stops the runs that `owner` started."""

    async def probe(self) -> list[ChipStatus]:
        """The statuses of the chips that answer promptly."""
        return []

    async def until_sound(self) -> None:
        """Waits until every chip answers, after one has been lost."""

    async def supervise(self) -> None:
        """Runs for as long as the pod does."""
        await asyncio.Event().wait()


def _work_out(program: SmallValues, execution: Execution) -> None:
    arguments = {}
    for at in program.parameters:
        arrays = [x.contents for x in execution.arguments[at] if x.contents is not None]
        if len(arrays) == len(execution.arguments[at]):
            arguments[at] = copies_of(arrays)
    tally, results = program.tally(arguments), program.results(arguments)
    for at, result in enumerate(execution.results):
        if copies := results.get(at):
            for shard, array in zip(result, itertools.cycle(copies)):
                shard.contents = array
        elif _could_steer(result[0].value):
            for shard in result:
                shard.on_guess = execution.on_assumption
    kernels = execution.kernels().of_estimate(tally) if tally.kernel_calls else {}
    execution.on_counts([tally.counts], kernels)
    for assumption in tally.assumptions:
        execution.on_assumption(assumption)


def _could_steer(value: Value) -> bool:
    """Bounds, masks and tokens. Floats are mostly only printed, so they share one note."""
    return value.size > 0 and dtypes.kind(value.dtype) in "biu"
