"""A run's semaphores, and the DMAs and signals that other devices send to them over the links.

Each is two messages: an envelope, which says where it goes, and its data. A waiter cannot know who
sends next, so it takes whichever envelope comes. Each sender numbers its own, which keeps them in
order. As the run ends, every device sends an empty one to every other. So a signal that nobody
waits for is found whenever it arrives, and so is a wait that only finished devices could end.
"""

import collections
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chip_worker.errors import Code, PodError
from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Shape, Value
from chip_worker.mosaic.refs import Memory, Ref
from chip_worker.mosaic.semaphores import Address, Arrival, Semaphore
from chip_worker.network import packing
from chip_worker.network.links import Router
from chip_worker.network.mailbox import DATA, ENVELOPE, Label
from chip_worker.ops.collectives import Participant

SIGNAL_BYTES = 4


class Place(NamedTuple):
    """A ref, as another device finds it."""

    memory: int
    offset: int
    sides: Shape  # Of its parts.
    strides: Shape
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, ref: Ref) -> "Place":
        parts = ref.parts
        return cls(
            ref.memory.number, ref.offset, parts.shape, parts.strides, ref.dtype.name, ref.shape
        )

    def within(self, memory: Memory) -> Ref:
        parts = np.ndarray(self.sides, memory.parts.dtype, memory.parts, self.offset, self.strides)
        return Ref(memory, parts, dtypes.BY_NAME[self.dtype].dtype, tuple(self.shape))


# Writes a DMA's data, once a wait needs it. It takes the semaphore's address and the DMA's line.
Store = Callable[[Address, str, Place, Array], None]


class Inbox:
    def __init__(self, router: Router, participant: Participant, run: int) -> None:
        self.semaphores: dict[Address, Semaphore] = collections.defaultdict(Semaphore)
        self.store: Store = lambda *arguments: None  # The running kernel's.
        self._router = router
        self._device = participant.device
        self._mailbox = router.mailboxes[participant.device]
        self._run = run
        self._peers = [x for x in participant.devices.tolist() if x != participant.device]
        self._sent = dict.fromkeys(self._peers, 0)
        self._taken = dict.fromkeys(self._peers, 0)  # It drops those that have ended their runs.

    def send(self, device: int, to: Address, line: str, target: Place | None, data: Array) -> None:
        """`data` is a signal's amount if there is no target. It must never change afterwards."""
        if device == self._device:
            self._arrive(to, line, target, data)
            return
        self.semaphores[to].expected += _amount(target, data)
        if dtypes.bits(data.dtype) < 8:
            data = packing.pack(data.reshape(-1))
        self._post(device, DATA, dtypes.as_bytes(data))
        self._post(device, ENVELOPE, json.dumps([to, line, target]).encode())
        self._sent[device] += 1

    def _post(self, device: int, site: int, payload: memoryview | bytes) -> None:
        label = Label(self._run, site, self._sent[device], 0, self._device, device)
        self._router.send(label, payload, 0, len(payload))

    def receive(self) -> bool:
        """Waits for one more envelope. It is false if no device is left to send one."""
        if not self._taken:
            return False
        label, envelope = self._mailbox.take_any(self._expected())
        if not len(envelope):
            del self._taken[label.sender]
            return True
        self._taken[label.sender] += 1
        to, line, place = json.loads(bytes(envelope))
        # A copy, since the message may lie in the sender's memory.
        data = np.frombuffer(self._mailbox.take(label._replace(site=DATA)), np.uint8).copy()
        target = Place(*place) if place else None
        address, data = Address(*to), _unpacked(data, target)
        self._arrive(address, line, target, data)
        self.semaphores[address].expected -= _amount(target, data)
        return True

    def poll(self) -> bool:
        """Takes an envelope if one is here already."""
        self._mailbox.collect()
        return any(map(self._mailbox.has, self._expected())) and self.receive()

    def _expected(self) -> list[Label]:
        return [
            Label(self._run, ENVELOPE, count, 0, sender, self._device)
            for sender, count in self._taken.items()
        ]

    def _arrive(self, to: Address, line: str, target: Place | None, data: Array) -> None:
        arrival = Arrival(_amount(target, data), line)
        if target:
            arrival.finish = lambda: self.store(to, line, target, data)
        self.semaphores[to].add(arrival)

    def close(self) -> None:
        for device in self._peers:
            self._post(device, ENVELOPE, b"")
        while self.receive():
            pass
        for problem in filter(None, (each.leftover() for each in self.semaphores.values())):
            message = f"On device {self._device}, a Pallas kernel {problem}"
            raise PodError(Code.INVALID_ARGUMENT, message)


def _amount(target: Place | None, data: Array) -> int:
    return Value(data.dtype, data.shape).packed_bytes if target else int(data)


def _unpacked(data: Array, target: Place | None) -> Array:
    if target is None:
        return data.view(np.int32).reshape(())
    dtype = dtypes.BY_NAME[target.dtype].dtype
    elements = packing.unpack(data, dtype) if dtypes.bits(dtype) < 8 else data.view(dtype)
    return elements[: np.prod(target.shape, dtype=int)].reshape(target.shape)
