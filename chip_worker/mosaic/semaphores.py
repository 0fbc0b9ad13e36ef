"""Semaphores, and the DMAs and signals that raise them."""

import dataclasses
from collections import OrderedDict, deque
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
    start: int | None = None  # Of the ref that a DMA of this core's own writes or reads.
    finish: Callable[[], object] = lambda: None


@dataclasses.dataclass
class Semaphore:
    count: int = 0
    # In order. A dictionary, since any one of thousands may be taken out.
    arrivals: OrderedDict[Arrival, None] = dataclasses.field(default_factory=OrderedDict)
    by_start: dict[int | None, deque[Arrival]] = dataclasses.field(default_factory=dict)
    expected: int = 0  # What was sent to its twins on other devices, less what has come from them.
    line: str = ""  # Of the last arrival that took effect.

    def add(self, arrival: Arrival) -> None:
        self.arrivals[arrival] = None
        self.by_start.setdefault(arrival.start, deque()).append(arrival)

    def absorb(self, wanted: Ref | None) -> None:
        """DMAs that share a semaphore end in any order, so the one asked for may be first."""
        start = next(iter(self.arrivals)).start
        if wanted and wanted.start in self.by_start:
            start = wanted.start
        arrival = self.by_start[start].popleft()
        if not self.by_start[start]:
            del self.by_start[start]
        del self.arrivals[arrival]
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
        line = next(iter(self.arrivals)).line if self.arrivals else self.line
        return (
            f"leaves a semaphore non-zero, at {total}: nothing waits for all of the signal or DMA "
            f"at {line}. On a TPU a later kernel would take it for its own. Give each start() its "
            "wait(), and each semaphore_signal its semaphore_wait."
        )
