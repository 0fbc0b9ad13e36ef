"""Where messages wait for the device that they were sent to."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chip_worker.errors import Code, PodError
from chip_worker.network.pipes import Inlet


class Label(NamedTuple):
    """Names one message, so that its order of arrival never matters."""

    run: int
    site: int  # Which of the program's collectives,
    occurrence: int  # which time through it,
    step: int  # and which of its messages between these two devices.
    sender: int
    receiver: int


Payload = memoryview | bytes

# The sites of a Pallas kernel's messages. An envelope is a header, and so counts as no traffic.
ENVELOPE, DATA = -1, -2


def aborted() -> PodError:
    return PodError(Code.ABORTED, "The controller stopped this run.")


class Mailbox:
    def __init__(self, inlet: Inlet) -> None:
        self.inlet = inlet
        self.awaited: Sequence[Label] = ()
        self._lock = threading.Lock()
        self._whole: dict[Label, Payload] = {}
        self._partial: dict[Label, tuple[memoryview, int]] = {}
        self._last_closed = 0

    def deliver(self, label: Label, piece: Payload, offset: int, total: int) -> None:
        with self._lock:
            if label.run <= self._last_closed:
                return
            if len(piece) < total:
                if label not in self._partial:
                    self._partial[label] = np.empty(total, np.uint8).data, 0
                buffer, filled = self._partial.pop(label)
                buffer[offset : offset + len(piece)] = piece
                if filled + len(piece) < total:
                    self._partial[label] = buffer, filled + len(piece)
                    return
                piece = buffer
            self._whole[label] = piece
            if label in self.awaited:
                self._wake()

    def take(self, label: Label) -> Payload:
        return self.take_any((label,))[1]

    def take_any(self, labels: Sequence[Label]) -> tuple[Label, Payload]:
        """Waits for a message. The deadline is the controller's, which can see why it is late."""
        while True:
            with self._lock:
                for label in labels:
                    if label in self._whole:
                        return label, self._whole.pop(label)
                if self.is_closed(labels[0].run):
                    raise aborted()
                self.awaited = labels
            frames = self.inlet.wait()
            self.awaited = ()
            self.inlet.deliver(frames)

    def collect(self) -> None:
        """Takes in what is in its pipe, without waiting. It is for the device's own thread."""
        self.inlet.deliver(self.inlet.poll())

    def has(self, label: Label) -> bool:
        return label in self._whole

    def is_closed(self, run: int) -> bool:
        return run <= self._last_closed

    def close(self, run: int) -> None:
        """Ends this run and all before it: their waits fail, and their messages are dropped."""
        with self._lock:
            self._last_closed = max(self._last_closed, run)
            self._whole = {key: x for key, x in self._whole.items() if key.run > run}
            self._partial = {key: x for key, x in self._partial.items() if key.run > run}
            if self.awaited:
                self._wake()

    def _wake(self) -> None:
        self.awaited = ()
        self.inlet.wake()
