"""A pod's chips and links as they are now. A chip that is lost is replaced."""

import asyncio
import collections
import contextlib
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import psutil

from chip_worker.errors import PodError
from chip_worker.hardware import Slice
from pod_controller.fleet.connection import ChipConnection, succeed
from pod_controller.fleet.cubes import Cubes
from pod_controller.fleet.part import Part
from pod_controller.fleet.wired import WiredSlice
from pod_controller.runtime.host import Ram
from pod_proto.chip_pb2 import Command, Reply

if TYPE_CHECKING:
    from pod_controller.fleet.actors import Actors

_RETRY_SECONDS = 1

# A chip on this machine is frozen once the system has had it stopped for so many looks in a row.
# Silence alone takes longer to be sure of, since a chip may only be waiting for a core.
_LOOK_SECONDS = 0.25
_FROZEN_LOOKS = 8


class Fleet(WiredSlice):
    def __init__(self, slice_: Slice, actors: "Actors", cubes: Cubes) -> None:
        super().__init__(slice_, actors.secrets)
        self.chips = [self._connection(number) for number in range(slice_.chips)]
        self.cubes = cubes
        self.parts: list[Part] = []  # Those that jobs have now.
        self.replacements = [0] * slice_.chips
        self.ram = Ram()  # Of the controller's own machine.
        self._actors = actors
        self._sockets = list(range(slice_.chips))  # Those whose processes the chips last had.
        self._nodes_ram: dict[str, Ram] = {}
        self._processes: dict[ChipConnection, psutil.Process] = {}
        self._has_losses = asyncio.Event()
        self._repairs: set[asyncio.Task[None]] = set()

    async def link(self) -> None:
        for number in range(self.slice.chips):
            self._open(number)
        await succeed(self._connect(verify=True))
        self.is_whole.set()

    def ram_of(self, chip: int) -> Ram:
        site = self._actors.sites[self._sockets[chip]]
        if site.is_this_host:
            return self.ram
        return self._nodes_ram.setdefault(site.node, Ram(f"node {site.host}"))

    def halt(self, chip: int, *, freeze: bool) -> asyncio.Future[Reply]:
        """Nothing else is told: the loss has to be noticed as any other, which ends the wait."""
        return self.chips[chip].ask(Command(halt=Command.Halt(freeze=freeze)))

    def kill_cube(self, place: int) -> None:
        for socket in self.cubes.sockets[self.cubes.at[place]]:
            self._actors.stop(socket)
        spare = self.cubes.take_spare(place)
        cause = f"cube {place} is lost, and the switches bring in a spare"
        if spare is None:
            cause = f"cube {place} is lost, and with no spare a real pod would wait for its repair"
        for chip in self.cubes.places[place]:
            if self.chips[chip].address:
                self.chips[chip].lose(cause)

    def repair_cubes(self) -> None:
        """Broken ones become spares, once their chips have started again."""

        async def repair(cube: int) -> None:
            try:
                await self._actors.start(self.cubes.sockets[cube])
                self.cubes.spare.append(cube)
            except PodError:
                self.cubes.broken.append(cube)

        self.cubes.replaced_places.clear()
        while self.cubes.broken:
            self._repairs.add(task := asyncio.create_task(repair(self.cubes.broken.pop(0))))
            task.add_done_callback(self._repairs.discard)

    def set_links(self, slice_: Slice) -> None:
        super().set_links(slice_)
        for part in self.parts:
            part.follow_links()

    async def replace_lost_chips(self) -> None:
        while await self._has_losses.wait():
            self._has_losses.clear()
            lost = [number for number, chip in enumerate(self.chips) if not chip.address]
            await asyncio.gather(*map(self._replace, lost))
            await asyncio.gather(*self._connect())
            if not self._has_losses.is_set():
                self.is_whole.set()

    async def watch_for_freezes(self) -> None:
        """Runs for ever."""
        looks = collections.Counter[tuple[ChipConnection, object]]()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            looks = collections.Counter({stop: looks[stop] + 1 for stop in self._stops()})
            for chip in (chip for (chip, _), count in looks.items() if count >= _FROZEN_LOOKS):
                chip.lose(f"it has been frozen for {_FROZEN_LOOKS * _LOOK_SECONDS:g} s")

    def _stops(self) -> Iterable[tuple[ChipConnection, object]]:
        """With its context switches, which show that a throttled chip has run between looks."""
        for chip, process in self._processes.items():
            with contextlib.suppress(psutil.Error):  # Its connection shows that it has ended.
                if process.status() == psutil.STATUS_STOPPED:
                    yield chip, process.num_ctx_switches()

    async def _replace(self, number: int) -> None:
        old, socket = self._sockets[number], self.cubes.socket_of(number)
        self._sockets[number] = socket
        try:
            if socket == old:  # A spare's chip is running already.
                await self._actors.start([socket])
        except Exception as error:  # Or no chip would ever be replaced again.
            await asyncio.sleep(_RETRY_SECONDS)
            why = PodError.wrap(error, "to start a chip").message
            self.chips[number].lose(f"it could not be replaced ({why})")
        else:
            self.replacements[number] += 1
            self._open(number)

    def _open(self, number: int) -> None:
        chip, socket = self.chips[number], self._sockets[number]
        chip.open(self._actors.addresses[socket], self.secrets)

        def note_process(reply: asyncio.Future[Reply]) -> None:
            with contextlib.suppress(psutil.Error):
                if not chip.loss:
                    self._processes[chip] = psutil.Process(reply.result().status.process_id)

        if self._actors.sites[socket].is_this_host:
            chip.ask(Command(probe=Command.Probe())).add_done_callback(note_process)

    def _connection(self, number: int) -> ChipConnection:
        join = Command.Join(slice=self.slice.to_json(), chip=number)
        name = self.slice.describe_chip(number)
        return ChipConnection(name, join, functools.partial(self._lose, number))

    def _lose(self, number: int) -> None:
        lost, self.chips[number] = self.chips[number], self._connection(number)
        self._processes.pop(lost, None)
        self.is_whole.clear()
        self._has_losses.set()
        self.on_change(lost)
        for part in self.parts:
            part.follow_loss(number, lost)
