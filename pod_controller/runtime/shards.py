"""What lives on chips, as the controller knows it: shards of arrays, and loaded programs."""

import asyncio
import itertools
from collections.abc import Iterable, Sequence

from chip_worker import encoding, hbm
from chip_worker.errors import Code, PodError
from chip_worker.program import Value
from pod_controller.runtime.connection import ChipConnection
from pod_proto.compiler_pb2 import Compiled

# A failure is the future's result, not its exception, since often nobody asks for it.
Outcome = asyncio.Future[PodError | None]

_numbers = itertools.count(1)


async def first_failure(outcomes: Iterable[Outcome]) -> PodError | None:
    for outcome in outcomes:
        # The shield keeps one waiter's cancellation from cancelling what others wait for.
        if failure := outcome.result() if outcome.done() else await asyncio.shield(outcome):
            return failure
    return None


def hbm_size(value: Value, memory_kind: str) -> int:
    return hbm.footprint(value.dtype, value.shape) if memory_kind == "device" else 0


class Shard:
    """One device's piece of an array.

    It counts against HBM from when it is asked for until it is dropped or donated, in the order of
    the client's requests, so whether a script fits never depends on timing. The chip keeps the
    data for as long as this object lives, since queued work may still have to read it.
    """

    def __init__(
        self, account: hbm.Hbm, chip: ChipConnection, value: Value, memory_kind: str, made: Outcome
    ) -> None:
        self.buffer = next(_numbers)
        self.device = account.device
        self.chip = chip
        self.value = value
        self.memory_kind = memory_kind
        self.made = made
        self.is_released = False
        self._account = account
        self._size = hbm_size(value, memory_kind)
        self._holders = 0
        account.allocate(self._size)

    def hold(self) -> None:
        self._holders += 1

    def drop(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            self.release()

    def release(self) -> None:
        if not self.is_released:
            self.is_released = True
            self._account.release(self._size)

    def __del__(self) -> None:
        self.chip.freed_buffers.append(self.buffer)


async def wait_until_ready(shards: Sequence[Shard]) -> None:
    failure = await first_failure(dict.fromkeys(shard.made for shard in shards))
    for error in (failure, *(shard.chip.loss for shard in shards)):
        if error:
            raise error.copy()


def deleted() -> PodError:
    return PodError(Code.INVALID_ARGUMENT, "The array has been deleted or donated.")


class Executable:
    """A compiled program and the devices that it is for. Chips load it when they first run it."""

    def __init__(self, compiled: Compiled, devices: Sequence[int]) -> None:
        self.number = next(_numbers)
        self.compiled = compiled
        self.devices = list(devices)
        self.results = [
            (encoding.decode_type(port.shard), port.memory_kind) for port in compiled.results
        ]
        self.donated = [at for at, port in enumerate(compiled.parameters) if port.donated]
        self.is_loaded = False
        self.sent_to: set[ChipConnection] = set()

    def note_outcome(self, outcome: Outcome) -> None:
        """Only a run that succeeds shows that every device has the program."""
        self.is_loaded |= outcome.result() is None

    def __del__(self) -> None:
        for chip in self.sent_to:
            chip.freed_programs.append(self.number)
