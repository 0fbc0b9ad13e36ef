"""The engine of a real pod: it sends work to chips, and watches over it.

A device takes one run at a time. Runs on different devices overlap, and reads and writes wait for
no other run.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.ir import encoding
from chip_worker.ir.dtypes import Array
from pod_controller.containment import contained
from pod_controller.fleet.connection import ChipConnection, succeed
from pod_controller.fleet.fleet import Fleet
from pod_controller.fleet.part import Part
from pod_controller.fleet.run import Run
from pod_controller.fleet.watchdog import Watchdog
from pod_controller.fleet.wired import WiredSlice
from pod_controller.runtime.engine import Engine, Execution
from pod_controller.runtime.host import Ram
from pod_controller.runtime.shards import Outcome, Shard, first_failure
from pod_proto.chip_pb2 import ChipStatus, Command, Reply
from pod_proto.program_pb2 import Callback

_TICK_SECONDS = 0.5


class Chips(Engine):
    has_data = True

    def __init__(self, fleet: Fleet, part: Part | None = None) -> None:
        """Of all of the fleet's chips, or of a part."""
        self._fleet = fleet
        self._wired: WiredSlice = part or fleet
        super().__init__(self._wired.slice)
        self.ram = fleet.ram
        self._wired.on_change = self._fail_broken_runs
        self._run_numbers = itertools.count(1)
        self._runs: set[Run] = set()
        self._last_run: dict[int, Outcome] = {}

    @property
    def slice(self) -> Slice:
        return self._wired.slice

    @property
    def is_busy(self) -> bool:
        return bool(self._runs)

    async def supervise(self) -> None:
        """Runs for ever: sends what has been freed, and watches runs that take long."""
        await asyncio.gather(self._wired.replace_lost_chips(), self._tick())

    async def _tick(self) -> None:
        watchdogs: dict[Run, Watchdog] = {}
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            watched, watchdogs = watchdogs, {}  # After a fault, the watch starts afresh.
            with contained("to watch the chips"):
                for chip in self._wired.chips:
                    chip.flush()
                watchdogs = await self._watch(watched)
            del watched

    async def _watch(self, watchdogs: dict[Run, Watchdog]) -> dict[Run, Watchdog]:
        """Returns the next tick's. No other reference to a run, and so to its data, is left."""
        late = [run for run in watchdogs if not run.outcome.done()]
        statuses = await self.probe() if late else []
        for run in late:
            if error := watchdogs[run].observe(time.monotonic(), statuses):
                run.fail(error)
        return {
            run: watchdogs.get(run) or Watchdog(self.slice, run.number, run.devices)
            for run in self._runs
            if run.number and len(run.devices) > 1
        }

    async def probe(self) -> list[ChipStatus]:
        return await self._wired.probe()

    async def until_sound(self) -> None:
        await self._wired.until_up(range(self.slice.chips))

    def process_of(self, device: int) -> ChipConnection:
        return self._wired.chips[self.slice.chip_of(device)]

    def write(self, targets: Sequence[Shard], data: Awaitable[Array]) -> None:
        made, purpose = targets[0].made, f"an array of {targets[0].value}"
        processes = [(self.process_of(shard.device), shard) for shard in targets]

        async def write() -> None:
            try:
                array = await data
                async with self._chips_ram(array.nbytes, [x.device for x in targets], purpose):
                    await succeed(
                        [process.write(shard.buffer, array) for process, shard in processes]
                    )
                made.set_result(None)
            except Exception as error:
                made.set_result(PodError.wrap(error, f"to store {purpose}"))

        self.spawn(write())

    async def wait_until_ready(self, shards: Sequence[Shard]) -> None:
        failure = await first_failure(dict.fromkeys(shard.made for shard in shards))
        for error in (failure, *(shard.process.loss for shard in shards)):
            if error:
                raise error.copy()

    async def read(self, shard: Shard) -> list[bytes]:
        process = self.process_of(shard.device)  # If the shard's own is lost, the wait raises.
        await self.wait_until_ready([shard])
        # The controller holds one copy while the client fills another.
        async with self._promised(
            self.ram, 2 * shard.value.numpy_bytes, f"reading back {shard.value}"
        ):
            return await process.read(shard.buffer)

    def copy(self, owner: object, sources: Sequence[Shard], targets: Sequence[Shard]) -> None:
        def command(number: int, device: int) -> Command:
            copies = [
                Command.Transfer.Copy(
                    source_device=source.device,
                    source_buffer=source.buffer,
                    target_device=target.device,
                    target_buffer=target.buffer,
                    type=encoding.encode_type(source.value),
                )
                for source, target in zip(sources, targets, strict=True)
            ]
            return Command(transfer=Command.Transfer(run=number, device=device, copies=copies))

        run = self._new_run(owner, {x.device for x in (*sources, *targets)}, targets[0].made)
        size = sum(source.value.numpy_bytes for source in sources) // len(run.devices)
        self._enqueue(run, sources, command, size, f"a copy of {sources[0].value}")

    def execute(self, owner: object, execution: Execution) -> None:
        executable, devices = execution.executable, execution.executable.devices
        places = {device: place for place, device in enumerate(devices)}
        processes = {device: self.process_of(device) for device in devices}
        if not executable.loaded_on.issuperset(processes.values()):
            executable.forget_lost_chips()

        def command(number: int, device: int) -> Command:
            execute = Command.Execute(
                run=number,
                device=device,
                program_id=executable.number,
                arguments=[argument[places[device]].buffer for argument in execution.arguments],
                results=[result[places[device]].buffer for result in execution.results],
                is_ieee=executable.compiled.is_ieee,
            )
            if processes[device] not in executable.loaded_on:
                execute.program = executable.compiled.program
                execute.devices.extend(devices)
                executable.sent_to.add(processes[device])
            return Command(execute=execute)

        def succeeded(replies: Sequence[Reply]) -> None:
            executable.loaded_on.update(processes.values())  # Only now is that known for sure.
            calls = [reply.kernel_calls for reply in replies]
            kernels = execution.kernels().of_run(calls) if any(calls) else {}
            execution.on_counts([reply.parts for reply in replies], kernels)

        async def relay(number: int, device: int, call: Callback) -> None:
            answer = await execution.call_host(device, call)
            processes[device].tell(
                Command(answer=Command.Answer(run=number, device=device, callback=answer))
            )

        run = self._new_run(owner, devices, execution.outcome)
        run.on_callback = lambda *call: self.spawn(relay(*call))
        run.on_success = succeeded
        inputs = [shard for argument in execution.arguments for shard in argument]
        size = executable.compiled.memory.ram_bytes
        self._enqueue(run, inputs, command, size, f"the program {executable.compiled.name}")

    def cancel(self, owner: object) -> None:
        for run in self._runs:
            if run.owner is owner:
                run.fail(PodError(Code.CANCELLED, "The client that started this run has gone."))

    def _new_run(self, owner: object, devices: Collection[int], outcome: Outcome) -> Run:
        return Run(owner, {device: self.process_of(device) for device in devices}, outcome)

    def _enqueue(
        self,
        run: Run,
        inputs: Sequence[Shard],
        command: Callable[[int, int], Command],
        ram_bytes: int,
        purpose: str,
    ) -> None:
        """`command` keeps the run's shards alive, and with them their data, until it has ended.

        `ram_bytes` are for each device.
        """
        earlier = {self._last_run[device] for device in run.devices if device in self._last_run}
        self._last_run |= dict.fromkeys(run.devices, run.finished)
        self._runs.add(run)

        async def perform() -> None:
            try:
                await first_failure(earlier)
                await self.wait_until_ready(inputs)
                async with self._chips_ram(ram_bytes, run.devices, purpose):
                    while run.uses_links and not self._wired.is_whole.is_set():
                        await self._wired.is_whole.wait()
                    self._fail_if_broken(run)
                    if not run.outcome.done():
                        number = next(self._run_numbers)
                        await run.perform(number, {at: command(number, at) for at in run.devices})
            except Exception as error:
                run.fail(PodError.wrap(error, f"to start {purpose}"))
            self._runs.discard(run)
            run.finished.set_result(None)

        self.spawn(perform())

    def _fail_broken_runs(self, lost: ChipConnection | None) -> None:
        for run in self._runs:
            # Any chip may lie on the route between two others.
            if lost and lost.loss and run.number and run.uses_links:
                run.fail(lost.loss)
            self._fail_if_broken(run)

    def _fail_if_broken(self, run: Run) -> None:
        losses = (chip.loss for chip in run.chips.values())
        if error := next(filter(None, losses), None) or self._wired.partition_among(run.devices):
            run.fail(error)

    @contextlib.asynccontextmanager
    async def _chips_ram(
        self, size: int, devices: Sequence[int], purpose: str
    ) -> AsyncIterator[None]:
        """So much for each device, on whichever machine it is."""
        chips: dict[Ram, list[int]] = {}
        for chip in map(self.slice.chip_of, devices):
            chips.setdefault(self._fleet.ram_of(self._wired.in_pod(chip)), []).append(chip)
        async with contextlib.AsyncExitStack() as promises:
            for ram, there in chips.items():
                if ram is not self.ram and ram.is_worth_asking(size * len(there)):
                    await self._ask_for_ram(ram, there[0])
                await promises.enter_async_context(self._promised(ram, size * len(there), purpose))
            yield

    async def _ask_for_ram(self, ram: Ram, chip: int) -> None:
        reply = self._wired.chips[chip].ask(Command(probe=Command.Probe(wants_ram=True)))
        await succeed([reply])
        ram.reported = reply.result().status.available_ram_bytes

    @contextlib.asynccontextmanager
    async def _promised(self, ram: Ram, size: int, purpose: str) -> AsyncIterator[None]:
        if not ram.has_room(size):
            await self.probe()  # It carries what has been freed, which may be enough.
            if not ram.has_room(size):
                raise ram.refusal(size, purpose)
        ram.promised += size
        try:
            yield
        finally:
            ram.promised -= size
