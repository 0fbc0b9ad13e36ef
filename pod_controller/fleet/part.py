"""A slice that has been carved out of the pod for a job.

It is a network of its own, with its own connections, links and arrays, and its chips are numbered
as on a pod of just that slice. So a job gets the bits of a run alone, and meets no other.
"""

import asyncio
import functools
import secrets
from collections.abc import Sequence

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from pod_controller.fleet import placement
from pod_controller.fleet.connection import ChipConnection
from pod_controller.fleet.wired import WiredSlice
from pod_proto.chip_pb2 import Command


class Part(WiredSlice):
    def __init__(self, pod: WiredSlice, slice_: Slice, members: Sequence[int]) -> None:
        """`members` has the pod's number for each of its chips."""
        super().__init__(slice_, pod.secrets)
        self.members = members
        self._pod = pod
        self._numbers = {member: number for number, member in enumerate(members)}
        self._is_broken = asyncio.Event()
        self.slice = placement.with_faults(self._pod.slice, self.slice, self.members)
        self._renew()

    def in_pod(self, chip: int) -> int:
        return self.members[chip]

    async def replace_lost_chips(self) -> None:
        """The pod does that. The part is then wired afresh, and has lost all of its arrays."""
        while True:
            await self._pod.until_up(self.members)
            self._is_broken.clear()
            for chip, member in zip(self.chips, self.members, strict=True):
                chip.open(self._pod.chips[member].address, self.secrets)
            await asyncio.gather(*self._connect())
            if not self._is_broken.is_set():
                self.is_whole.set()
            await self._is_broken.wait()

    def close(self) -> None:
        self._close_all(PodError(Code.CANCELLED, "The job has given its slice back."))
        self.is_whole.set()  # A run that waits for that then finds its chips gone.

    def follow_links(self) -> None:
        slice_ = placement.with_faults(self._pod.slice, self.slice, self.members)
        if slice_ != self.slice:
            self.set_links(slice_)

    def follow_loss(self, member: int, lost: ChipConnection) -> None:
        number = self._numbers.get(member)
        if number is not None and lost.loss and self.chips[number].address:
            self.chips[number].close(lost.loss)

    def _renew(self) -> None:
        network, text = secrets.token_hex(8), self.slice.to_json()
        self.chips = [
            ChipConnection(
                self._pod.slice.describe_chip(member),
                Command.Join(network=network, slice=text, chip=number),
                functools.partial(self._lose, network, number),
            )
            for number, member in enumerate(self.members)
        ]
        self._network = network

    def _lose(self, network: str, number: int) -> None:
        if network == self._network and (loss := (lost := self.chips[number]).loss):
            self._close_all(loss)
            self._renew()
            self._is_broken.set()
            self.on_change(lost)

    def _close_all(self, loss: PodError) -> None:
        self._network = ""
        self.is_whole.clear()
        for chip in self.chips:
            chip.close(loss)
