"""Semaphores, and the DMAs and signals that raise them."""

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from chip_worker.mosaic.refs import Ref


class Address(NamedTuple):
    """Of a semaphore. It is the same on every device, since they all allocate alike."""

    site: int  # Which of the program's kernels, or `BARRIER`,
    occurrence: int  # and which call of it, or the barrier's `collective_id`.
    core: int
    memory: int
    offset: int


BARRIER = -1  # These outlast their kernels, so a neighbour may signal one early.


@dataclasses.dataclass(eq=False)
class Arrival:
    """A signal, or the end of a DMA. It takes effect only when a wait needs it."""

    amount: int  # Of a DMA, its bytes.
    line: str
    ref: Ref | None = None  # What a DMA of this core's own writes or reads.
    finish: Callable[[], object] = lambda: None


@dataclasses.dataclass
class Semaphore:
    count: int = 0
    arrivals: collections.deque[Arrival] = dataclasses.field(default_factory=collections.deque)
    expected: int = 0  # What was sent to its twins on other devices, less what has come from them.
    line: str = ""  # Of the last arrival that took effect.

    def absorb(self, wanted: Ref | None) -> None:
        """DMAs that share a semaphore end in any order, so the one asked for may be first."""
        arrival = self.arrivals[0]
        if wanted and len(self.arrivals) > 1:
            alike = (x for x in self.arrivals if x.ref and x.ref.memory is wanted.memory)
            arrival = next((x for x in alike if x.ref and x.ref.offset == wanted.offset), arrival)
        self.arrivals.remove(arrival)
        arrival.finish()
        self.count += arrival.amount
        self.line = arrival.line

    def absorb_all(self) -> None:
        while self.arrivals:
            self.absorb(None)

    def leftover(self) -> str | None:
        """Says what is wrong, if the semaphore would not come to rest at zero."""
        total = self.count + sum(arrival.amount for arrival in self.arrivals)
        if not total:
            return None
        line = self.arrivals[0].line if self.arrivals else self.line
        return (
            f"leaves a semaphore non-zero, at {total}: nothing waits for all of the signal or DMA "
            f"at {line}. On a TPU a later kernel would take it for its own. Give each start() its "
            "wait(), and each semaphore_signal its semaphore_wait."
        )
