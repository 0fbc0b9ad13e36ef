"""What holds a pod's data and runs its programs, and the engine of an estimate, which does not."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any

from chip_worker.dtypes import Array
from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from pod_controller.runtime import host
from pod_controller.runtime.shards import Executable, Home, Outcome, Shard
from pod_proto import channels
from pod_proto.chip_pb2 import ChipStatus
from pod_proto.program_pb2 import Callback

CallHost = Callable[[Callback], Awaitable[Callback]]


async def no_host(call: Callback) -> Callback:
    error = PodError(Code.FAILED_PRECONDITION, "A job outlives its client, and cannot call it.")
    return Callback(failure=error.to_proto())


@dataclasses.dataclass(frozen=True)
class Execution:
    executable: Executable
    arguments: Sequence[Sequence[Shard]]
    results: Sequence[Sequence[Shard]]
    outcome: Outcome
    # Is told how often each device ran the program's data-dependent parts.
    on_counts: Callable[[Sequence[Mapping[int, int]]], None]
    call_host: CallHost


class Engine:
    """Everything is ready at once and reads as zeros. `chips.Chips` does the real work."""

    has_data = False

    def __init__(self, pod: Slice, on_first_read: Callable[[], None] = lambda: None) -> None:
        self._pod = pod
        self.ram = host.Ram()
        self._on_first_read: Callable[[], None] | None = on_first_read
        self._nowhere = Home(keeps_data=False)
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def pod(self) -> Slice:
        """With the faults that its links have now."""
        return self._pod

    @property
    def is_busy(self) -> bool:
        return False

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The event loop's own reference is weak.
        task.add_done_callback(self._tasks.discard)

    def home(self, device: int) -> Home:
        return self._nowhere

    def write(self, targets: Sequence[Shard], data: Awaitable[Array]) -> None:
        targets[0].made.set_result(None)

    def copy(self, owner: object, sources: Sequence[Shard], targets: Sequence[Shard]) -> None:
        targets[0].made.set_result(None)

    def execute(self, owner: object, execution: Execution) -> None:
        execution.outcome.set_result(None)

    async def wait_until_ready(self, shards: Sequence[Shard]) -> None:
        """Raises if they could not be made, or have been lost."""

    async def read(self, shard: Shard) -> list[bytes]:
        if self._on_first_read and shard.value.size:
            self._on_first_read()
            self._on_first_read = None
        whole, rest = divmod(shard.value.host_bytes, channels.PIECE_BYTES)
        return ([bytes(channels.PIECE_BYTES)] * whole if whole else []) + [bytes(rest)]

    def cancel(self, owner: object) -> None:
        """Stops the runs that `owner` started."""

    async def probe(self) -> list[ChipStatus]:
        """The statuses of the chips that answer promptly."""
        return []

    async def supervise(self) -> None:
        """Runs for as long as the pod does."""
        await asyncio.Event().wait()
