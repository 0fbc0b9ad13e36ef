"""What lives on chips, as the controller knows it: shards of arrays, and loaded programs."""

import asyncio
import collections
import hashlib
import itertools
from collections.abc import Callable, Iterable

from chip_worker.errors import PodError
from chip_worker.hardware import LinkFaults
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Value
from pod_controller.compiler import formats
from pod_controller.runtime import hbm
from pod_controller.runtime.timing import Timing
from pod_proto.compiler_pb2 import Compiled, CompileRequest

# A failure is the future's result, not its exception, since often nobody asks for it.
Outcome = asyncio.Future[PodError | None]

_numbers = itertools.count(1)


async def first_failure(outcomes: Iterable[Outcome]) -> PodError | None:
    for outcome in outcomes:
        # The shield keeps one waiter's cancellation from cancelling what others wait for.
        if failure := outcome.result() if outcome.done() else await asyncio.shield(outcome):
            return failure
    return None


def resident(value: Value, memory_kind: str, source: str) -> hbm.Resident:
    size = value.padded_bytes if memory_kind == "device" else 0
    return hbm.Resident(size, value.packed_bytes, str(value), source)


class ChipProcess:
    """The process that holds shards and programs. A chip that is replaced has a new one."""

    def __init__(self, *, keeps_data: bool = True) -> None:
        self.loss: PodError | None = None
        # These go with the next command. Finalizers add to them, from any thread.
        self.freed_buffers = collections.deque[int](maxlen=None if keeps_data else 0)
        self.freed_programs = collections.deque[int]()


class Shard:
    """One device's piece of an array.

    It counts against HBM from when it is asked for until it is dropped or donated, in the order of
    the client's requests, so whether a script fits never depends on timing. The chip keeps the
    data for as long as this object lives, since queued work may still have to read it.
    """

    ancestry: frozenset[bytes] = frozenset()  # See `steps`.
    contents: Array | None = None  # In an estimate, if it knows them.
    on_guess: Callable[[str], None] | None = None  # Is told if they are read, and are not known.

    def __init__(
        self,
        device: int,
        account: hbm.Hbm,
        process: ChipProcess,
        value: Value,
        memory_kind: str,
        resident: hbm.Resident,
        made: Outcome,
    ) -> None:
        self.buffer = next(_numbers)
        self.device = device
        self.process = process
        self.value = value
        self.memory_kind = memory_kind
        self.resident = resident
        self.made = made
        self.is_released = False
        self._account = account
        self._holders = 0
        account.allocate(resident)

    def hold(self) -> None:
        self._holders += 1

    def drop(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            self.release()

    def release(self) -> None:
        if not self.is_released:
            self.is_released = True
            self._account.release(self.resident)

    def __del__(self) -> None:
        self.process.freed_buffers.append(self.buffer)


class Executable:
    """A compiled program and the devices that it is for. Chips load it when they first run it."""

    def __init__(self, request: CompileRequest, compiled: Compiled) -> None:
        self.number = next(_numbers)
        self.compiled = compiled
        self.request = request
        self.purpose = f"the program {compiled.name}"  # As errors name it.
        self.devices = list(compiled.devices)
        self.fingerprint = hashlib.sha256(compiled.SerializeToString()).hexdigest().encode()
        values = map(formats.shard_of, compiled.results)
        self.results = [
            (value, port.memory_kind, resident(value, port.memory_kind, port.source))
            for value, port in zip(values, compiled.results, strict=True)
        ]
        made = (array for array in compiled.memory.arrays if not array.is_argument)
        self.temporaries = [
            hbm.Resident(array.bytes, array.unpadded_bytes, array.type, array.source)
            for array in itertools.islice(made, hbm.LISTED_ARRAYS)
            for _ in range(array.count)
        ]
        self.donated = [at for at, port in enumerate(compiled.parameters) if port.donated]
        self.timings: dict[LinkFaults, Timing] = {(): Timing(compiled)}
        self.sent_to: set[ChipProcess] = set()
        self.loaded_on: set[ChipProcess] = set()

    def forget_lost_chips(self) -> None:
        """Or a long job would keep every connection that it has lost, with the unsent data."""
        self.sent_to = {process for process in self.sent_to if not process.loss}
        self.loaded_on &= self.sent_to

    def moved_to(self, device: int) -> "Executable":
        """A program of one device, for another. Reports count the two as one."""
        compiled = Compiled()
        compiled.CopyFrom(self.compiled)
        compiled.devices[:] = [device]
        moved = Executable(self.request, compiled)
        moved.fingerprint = self.fingerprint
        return moved

    def __del__(self) -> None:
        for chip in self.sent_to:
            chip.freed_programs.append(self.number)
