"""What an execution costs in the model: the cost of each part, and how often each ran."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence

from chip_worker.errors import PodError
from chip_worker.hardware import LinkFaults
from pod_controller.runtime.kernels import Kernels
from pod_proto.compiler_pb2 import Compiled, Part

Counts = Mapping[int, float]  # By the part's place in the program.


def counts_of_slowest(parts: Sequence[Part], devices: Sequence[Counts]) -> Counts:
    """The device that had the most to do sets the time. The first part always runs once."""
    slowest = max(devices, key=lambda ran: sum(parts[at].seconds * ran[at] for at in ran))
    return {at: count for at, count in {0: 1, **slowest}.items() if count}


class Timing:
    """The costs of a program's parts, with the links in one state.

    Under faults they take a compilation, and no execution waits for that. Until it is settled, and
    if it fails, `parts` are those of healthy links.
    """

    def __init__(self, compiled: Compiled) -> None:
        self.kernels: Kernels | None = None  # Once an execution has needed them.
        self.faults: LinkFaults = ()
        self.parts: Sequence[Part] = compiled.parts
        self.failure: str | None = None  # Why the faults could not be timed.
        self._retiming: asyncio.Task[None] | None = None

    def retime(self, faults: LinkFaults, recompiled: Awaitable[Compiled]) -> None:
        self.faults = faults
        self._retiming = asyncio.create_task(self._receive(recompiled))

    async def _receive(self, recompiled: Awaitable[Compiled]) -> None:
        parts = self.parts
        try:
            parts = (await recompiled).parts
        except Exception as error:
            self.failure = PodError.wrap(error, "to time the faults").message
        # A report keeps these, and a view would keep the whole program alive.
        self.parts = [Part.FromString(part.SerializeToString()) for part in parts]

    @property
    def is_settled(self) -> bool:
        return self._retiming is None or self._retiming.done()

    async def settle(self) -> None:
        if self._retiming and not self._retiming.done():
            await asyncio.wait([self._retiming])  # Unlike `await`, it passes no cancellation on.
