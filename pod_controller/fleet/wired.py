"""Chips that are wired as one slice: the whole pod, or the part of it that a job has."""

import abc
import asyncio
from collections.abc import Callable, Collection, Iterable

from chip_worker.errors import Code, PodError
from chip_worker.hardware import CUT, Slice
from pod_controller.fleet.connection import ChipConnection
from pod_proto.chip_pb2 import ChipStatus, Command, Reply
from pod_proto.security import Secrets

_PROBE_SECONDS = 2


class WiredSlice(abc.ABC):
    """Its chips are numbered as the slice numbers them."""

    def __init__(self, slice_: Slice, secrets: Secrets) -> None:
        self.slice = slice_
        self.secrets = secrets
        self.chips: list[ChipConnection] = []
        self.is_whole = asyncio.Event()  # Every chip is up and linked to its neighbours.
        # Is called with a chip that has been lost, or with None when links have changed.
        self.on_change: Callable[[ChipConnection | None], None] = lambda lost: None

    @abc.abstractmethod
    async def replace_lost_chips(self) -> None:
        """Runs for ever."""

    async def probe(self) -> list[ChipStatus]:
        """The statuses of the chips that answer promptly."""
        replies = [chip.ask(Command(probe=Command.Probe())) for chip in self.chips if chip.address]
        if replies:
            await asyncio.wait(replies, timeout=_PROBE_SECONDS)
        answers = [reply.result() for reply in replies if reply.done()]
        return [answer.status for answer in answers if answer.HasField("status")]

    async def until_up(self, chips: Collection[int]) -> None:
        """Chips that were lost together may be noticed one by one, so each has to answer."""
        while True:
            replies = [self.chips[chip].ask(Command(probe=Command.Probe())) for chip in chips]
            if all([(await reply).HasField("status") for reply in replies]):
                return

    def set_links(self, slice_: Slice) -> None:
        """Each chip has its new routes before any command that is sent after this."""
        self.slice = slice_
        self._connect()
        self.on_change(None)

    def partition_among(self, devices: Collection[int]) -> PodError | None:
        if not self.slice.has_cuts:
            return None
        first, *others = sorted(set(map(self.slice.chip_of, devices)))
        apart = [chip for chip in others if not self.slice.fabric.connects(chip, first)]
        if not apart:
            return None
        cuts = (ends for *ends, factor in self.slice.faults if factor == CUT)
        links = ", ".join(self._listed(ends, "-") for ends in cuts)
        noun = "chips" if apart[1:] else "chip"
        message = (
            f"The torus is partitioned: with the links {links} cut, no route leads from chip "
            f"{self._listed([first])} to {noun} {self._listed(apart)}. "
            "Restore the links with `podsim fault repair`."
        )
        return PodError(Code.FAILED_PRECONDITION, message)

    def _listed(self, chips: Iterable[float], separator: str = ", ") -> str:
        return separator.join(str(self.in_pod(int(chip))) for chip in chips)

    def in_pod(self, chip: int) -> int:
        """Its number there, by which users know it."""
        return chip

    def _connect(self, *, verify: bool = False) -> list[asyncio.Future[Reply]]:
        replies = []
        for number, chip in enumerate(self.chips):
            if not chip.address:
                continue
            addresses = {
                other: self.chips[other].address for other in self.slice.fabric.neighbours(number)
            }
            connect = Command.Connect(
                neighbours={other: address for other, address in addresses.items() if address},
                slice=self.slice.to_json(),
                verify=verify,
            )
            replies.append(chip.ask(Command(connect=connect)))
        return replies
