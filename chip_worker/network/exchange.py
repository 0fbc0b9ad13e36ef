"""A device's messages in one occurrence of a collective."""

from typing import NamedTuple

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Shape
from chip_worker.network.links import Router
from chip_worker.network.mailbox import Label


class Exchange(NamedTuple):
    router: Router
    device: int
    run: int
    site: int
    occurrence: int

    def send(self, receiver: int, step: int, array: Array) -> None:
        label = Label(self.run, self.site, self.occurrence, step, self.device, receiver)
        self.router.send(label, dtypes.as_bytes(array), 0, array.nbytes)

    def receive(self, sender: int, step: int, dtype: dtypes.DType, shape: Shape) -> Array:
        return self.borrow(sender, step, dtype, shape).copy()

    def empty(self, count: int, dtype: dtypes.DType) -> Array:
        """For an array that will be sent."""
        return self.router.arena.empty(count, dtype)

    def borrow(self, sender: int, step: int, dtype: dtypes.DType, shape: Shape) -> Array:
        """The message where it lies, which may be the sender's memory: use it and let it go."""
        label = Label(self.run, self.site, self.occurrence, step, sender, self.device)
        return dtypes.from_bytes(self.router.mailboxes[self.device].take(label), dtype, shape)
