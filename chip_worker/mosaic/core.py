"""One TensorCore during one call of a kernel."""

import collections
import dataclasses
from typing import Any

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Value
from chip_worker.mosaic.refs import KernelFault, Memory, Ref
from chip_worker.mosaic.remote import Inbox
from chip_worker.mosaic.semaphores import BARRIER, Address, Semaphore
from chip_worker.mosaic.turns import Turns
from chip_worker.ops.control import Device


@dataclasses.dataclass
class Launch:
    """What the cores of a device share."""

    device: Device
    inbox: Inbox
    site: int
    occurrence: int
    grid: list[int]
    cores: int
    turns: Turns
    has_peers: bool  # Whether anything but the core itself may write its memory.


@dataclasses.dataclass
class Core:
    launch: Launch
    number: int
    values: dict[Value, Any]
    roots: dict[Value, Ref]
    scalars: list[float] = dataclasses.field(default_factory=list)  # Those made from data.
    random: np.random.Generator = dataclasses.field(default_factory=lambda: generator([0]))
    mxus: dict[tuple[str, int, int], Any] = dataclasses.field(default_factory=dict)
    # What it has read since it last sent anything, which may have told a peer to go on.
    reads: dict[Memory, dict[object, tuple[Array, str]]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )

    def note_read(self, ref: Ref, line: str) -> None:
        if ref.memory.filling:
            ref.check_filled()
        if self.launch.has_peers:
            self.reads[ref.memory][ref.offset, ref.shape] = ref.parts, line

    def address(self, semaphore: Ref) -> Address:
        number = semaphore.memory.number
        if number < 0:
            return Address(BARRIER, -1 - number, self.number, 0, 0)
        launch = self.launch
        return Address(launch.site, launch.occurrence, self.number, number, semaphore.offset)

    def semaphore(self, ref: Ref) -> Semaphore:
        return self.launch.inbox.semaphores[self.address(ref)]

    def wait(self, ref: Ref, amount: int, line: str, wanted: Ref | None = None) -> None:
        semaphore, launch = self.semaphore(ref), self.launch
        while semaphore.count < amount:
            if semaphore.arrivals:
                semaphore.absorb(wanted)
            elif not launch.turns.give_way(self.number, lambda: bool(semaphore.arrivals)):
                need = f"needs its semaphore at {amount}, and that is at {semaphore.count}"
                launch.device.run.kernel_wait = f"the wait at {line} {need}"
                if not (launch.has_peers and launch.inbox.receive()):
                    raise KernelFault(
                        f"has a wait that cannot end: it {need}, with no signal or DMA on its way. "
                        "On a TPU it would hang. Start the copy, with the same size and semaphore."
                    )
        semaphore.count -= amount
        launch.device.run.kernel_wait = ""


def generator(seeds: list[int]) -> np.random.Generator:
    """A TPU's own generator is not published, so the bits are not the same."""
    return np.random.Generator(np.random.Philox([seed % 2**32 for seed in seeds]))
