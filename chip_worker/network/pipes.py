"""The pipe on which a device waits for messages. Neighbours on its host write to it themselves.

A message through gRPC passes two more threads, and costs ten times as much. A frame is short enough
for the kernel to keep it whole among other writers'. Like the arena, the pipe has no name.
"""

import contextlib
import mmap
import os
import select
import struct
import weakref
from collections.abc import Callable
from pathlib import Path

_PREFIX = struct.Struct("<qii")  # A link's number, the chip that it comes from, and a frame's size.
_CAPACITY = 16 * mmap.PAGESIZE  # A read of so much takes all that a pipe can hold.

Consume = Callable[[int, int, memoryview], None]  # A link's number, its chip, and a frame.


class Inlet:
    """Only the device's own thread reads it."""

    def __init__(self, consume: Consume) -> None:
        self._consume = consume
        self._reading, self._writing = os.pipe()
        for end in (self._reading, self._writing):
            weakref.finalize(self, os.close, end)
        os.set_blocking(self._writing, False)
        self._poll = select.poll()
        self._poll.register(self._reading, select.POLLIN)
        self.invitation = f"{os.getpid()} {self._writing} {os.fstat(self._writing).st_ino}"

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # A full pipe wakes it too.
            os.write(self._writing, bytes(_PREFIX.size))

    def wait(self) -> bytes:
        return os.read(self._reading, _CAPACITY)

    def poll(self) -> bytes:
        return self.wait() if self._poll.poll(0) else b""

    def deliver(self, frames: bytes) -> None:
        at = 0
        while at < len(frames):
            link, chip, size = _PREFIX.unpack_from(frames, at)
            at += _PREFIX.size + size
            if size:
                self._consume(link, chip, memoryview(frames)[at - size : at])


class Outlet:
    """A neighbour's pipe, as a link writes to it."""

    def __init__(self, invitation: str, link: int, chip: int) -> None:
        """Raises OSError if the pipe is not on this host, or may not be opened."""
        process, descriptor, inode = map(int, invitation.split())
        path = Path(f"/proc/{process}/fd/{descriptor}")
        if str(path.readlink()) != f"pipe:[{inode}]":
            raise FileNotFoundError(path)  # Those numbers mean something else here.
        self._writing = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._writing)
        self._names = link, chip

    def write(self, frame: bytes) -> bool:
        """False if the frame is too long, the pipe is full, or its reader has gone."""
        data = _PREFIX.pack(*self._names, len(frame)) + frame
        try:
            return len(data) <= select.PIPE_BUF and os.write(self._writing, data) > 0
        except OSError:
            return False
