"""Puts arrays on chips and runs programs there.

Requests are admitted at once, in order, and return shards that become ready later. A device takes
one run at a time. Runs on different devices overlap, and reads and writes wait for no other run.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Sequence
from typing import Any

from chip_worker import encoding
from chip_worker.dtypes import Array
from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.hbm import Hbm
from chip_worker.program import Value
from pod_controller.runtime import host, shards
from pod_controller.runtime.connection import ChipConnection
from pod_controller.runtime.run import Run
from pod_controller.runtime.shards import Executable, Outcome, Shard
from pod_controller.runtime.watchdog import Watchdog
from pod_proto.chip_pb2 import ChipStatus, Command, Reply

_TICK_SECONDS = 0.5
_PROBE_SECONDS = 2


class Runtime:
    def __init__(self, pod: Slice, addresses: Sequence[str], token: str) -> None:
        self.pod = pod
        self.hbm = [Hbm(device, pod.chip.hbm_bytes) for device in range(pod.devices)]
        self.ram = host.Ram()
        self._chips = [
            ChipConnection(pod.describe_chip(chip), address, token, self._on_loss)
            for chip, address in enumerate(addresses)
        ]
        self._run_numbers = itertools.count(1)
        self._runs: set[Run] = set()
        self._last_run: dict[int, Outcome] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    async def connect_links(self) -> None:
        replies = []
        for number, chip in enumerate(self._chips):
            addresses = {other: self._chips[other].address for other in self.pod.neighbours(number)}
            replies.append(chip.ask(Command(connect=Command.Connect(neighbours=addresses))))
        await _succeed(replies)

    async def supervise(self) -> None:
        """Runs for ever: sends what has been freed, and watches runs that take long."""
        watchdogs: dict[Run, Watchdog] = {}
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for chip in self._chips:
                chip.flush()
            late = [run for run in watchdogs if not run.outcome.done()]
            statuses = await self.probe() if late else []
            for run in late:
                if error := watchdogs[run].observe(time.monotonic(), statuses):
                    run.fail(error)
            watchdogs = {
                run: watchdogs.get(run) or Watchdog(self.pod, run.number, run.devices)
                for run in self._runs
                if run.number and len(run.devices) > 1
            }

    async def probe(self) -> list[ChipStatus]:
        """The statuses of the chips that answer promptly."""
        replies = [chip.ask(Command(probe=Command.Probe())) for chip in self._chips]
        await asyncio.wait(replies, timeout=_PROBE_SECONDS)
        answers = [reply.result() for reply in replies if reply.done()]
        return [answer.status for answer in answers if answer.HasField("status")]

    def put(
        self, devices: Sequence[int], value: Value, memory_kind: str, data: Awaitable[Array]
    ) -> list[Shard]:
        """The same array on each of `devices`."""
        purpose = f"an array of {value}"
        for device in devices:
            self.hbm[device].require(shards.hbm_size(value, memory_kind), purpose)
        made = Outcome()
        targets = [self._shard(device, value, memory_kind, made) for device in devices]

        async def write() -> None:
            try:
                array = await data
                async with self._host_ram(array.nbytes * len(targets), purpose):
                    await _succeed([shard.chip.write(shard.buffer, array) for shard in targets])
                made.set_result(None)
            except Exception as error:
                made.set_result(PodError.wrap(error, f"to store {purpose}"))

        self.spawn(write())
        return targets

    async def read(self, shard: Shard) -> list[bytes]:
        await shards.wait_until_ready([shard])
        # The controller holds one copy while the client fills another.
        async with self._host_ram(2 * shard.value.host_bytes, f"reading back {shard.value}"):
            return await shard.chip.read(shard.buffer)

    def copy(
        self, owner: object, sources: Sequence[Shard], devices: Sequence[int], memory_kind: str
    ) -> list[Shard]:
        """Copies each shard to its device in `devices`, over the links."""
        purpose = f"a copy of {sources[0].value}"
        for source, device in zip(sources, devices, strict=True):
            self.hbm[device].require(shards.hbm_size(source.value, memory_kind), purpose)
        run = self._new_run(owner, {*devices, *(source.device for source in sources)})
        pairs = [
            (source, self._shard(device, source.value, memory_kind, run.outcome))
            for source, device in zip(sources, devices, strict=True)
        ]

        def command(number: int, device: int) -> Command:
            copies = [
                Command.Transfer.Copy(
                    source_device=source.device,
                    source_buffer=source.buffer,
                    target_device=target.device,
                    target_buffer=target.buffer,
                    type=encoding.encode_type(source.value),
                )
                for source, target in pairs
            ]
            return Command(transfer=Command.Transfer(run=number, device=device, copies=copies))

        self._enqueue(run, sources, command, sum(x.value.host_bytes for x in sources), purpose)
        return [target for _, target in pairs]

    def execute(
        self,
        owner: object,
        executable: Executable,
        arguments: Sequence[Sequence[Shard]],
        kept: Collection[int],
    ) -> tuple[list[list[Shard]], Outcome]:
        """Arguments and results have a shard for each device. Those `kept` are never donated."""
        devices, plan = executable.devices, executable.compiled.memory
        purpose = f"the program {executable.compiled.name}"
        if any([shard.device for shard in argument] != devices for argument in arguments):
            message = f"An argument of {purpose} is not on its devices, which are {devices}."
            raise PodError(Code.INVALID_ARGUMENT, message)
        donated = [at for at in executable.donated if at not in kept]
        growth = plan.peak_bytes - plan.argument_bytes
        growth += plan.aliased_bytes if donated != executable.donated else 0
        for device in devices:
            self.hbm[device].require(growth, purpose)
        for device in devices:
            self.hbm[device].note_peak(growth)
        for shard in (shard for at in donated for shard in arguments[at]):
            shard.release()

        run = self._new_run(owner, devices)
        results = [
            [self._shard(device, value, memory_kind, run.outcome) for device in devices]
            for value, memory_kind in executable.results
        ]
        places = {device: place for place, device in enumerate(devices)}

        def command(number: int, device: int) -> Command:
            execute = Command.Execute(
                run=number,
                device=device,
                program_id=executable.number,
                arguments=[argument[places[device]].buffer for argument in arguments],
                results=[result[places[device]].buffer for result in results],
            )
            if not executable.is_loaded:
                execute.program = executable.compiled.program
                execute.devices.extend(devices)
                executable.sent_to.add(self._chip_of(device))
            return Command(execute=execute)

        run.outcome.add_done_callback(executable.note_outcome)
        inputs = [shard for argument in arguments for shard in argument]
        self._enqueue(run, inputs, command, plan.host_bytes * len(devices), purpose)
        return results, run.outcome

    def cancel(self, owner: object) -> None:
        for run in self._runs:
            if run.owner is owner:
                run.fail(PodError(Code.CANCELLED, "The client that started this run has gone."))

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The event loop's own reference is weak.
        task.add_done_callback(self._tasks.discard)

    def _chip_of(self, device: int) -> ChipConnection:
        return self._chips[self.pod.chip_of(device)]

    def _shard(self, device: int, value: Value, memory_kind: str, made: Outcome) -> Shard:
        return Shard(self.hbm[device], self._chip_of(device), value, memory_kind, made)

    def _new_run(self, owner: object, devices: Collection[int]) -> Run:
        return Run(owner, {device: self._chip_of(device) for device in devices})

    def _enqueue(
        self,
        run: Run,
        inputs: Sequence[Shard],
        command: Callable[[int, int], Command],
        host_bytes: int,
        purpose: str,
    ) -> None:
        """`command` keeps the run's shards alive, and with them their data, until it has ended."""
        earlier = {self._last_run[device] for device in run.devices if device in self._last_run}
        self._last_run |= dict.fromkeys(run.devices, run.finished)
        self._runs.add(run)

        async def perform() -> None:
            try:
                await shards.first_failure(earlier)
                await shards.wait_until_ready(inputs)
                async with self._host_ram(host_bytes, purpose):
                    self._refuse_if_cut(run)
                    if not run.outcome.done():
                        number = next(self._run_numbers)
                        await run.perform(number, {at: command(number, at) for at in run.devices})
            except Exception as error:
                run.fail(PodError.wrap(error, f"to start {purpose}"))
            self._runs.discard(run)
            run.finished.set_result(None)

        self.spawn(perform())

    def _refuse_if_cut(self, run: Run) -> None:
        """Any chip may lie on the route between two others."""
        own = {self._chip_of(device) for device in run.devices}
        for chip in own if len(own) == 1 else self._chips:
            if chip.loss:
                run.fail(chip.loss)

    def _on_loss(self) -> None:
        for run in self._runs:
            self._refuse_if_cut(run)

    @contextlib.asynccontextmanager
    async def _host_ram(self, size: int, purpose: str) -> AsyncIterator[None]:
        if not self.ram.has_room(size):
            await self.probe()  # It carries what has been freed, which may be enough.
            if not self.ram.has_room(size):
                raise self.ram.refusal(size, purpose)
        self.ram.promised += size
        try:
            yield
        finally:
            self.ram.promised -= size


async def _succeed(replies: Sequence[asyncio.Future[Reply]]) -> None:
    for reply in [await reply for reply in replies]:
        if reply.HasField("failure"):
            raise PodError.from_proto(reply.failure)
