"""Memory that a chip's neighbours on the same host can read, so that a link need only point at it.

It is one sparse file with no name in any folder: neighbours open it through /proc, and the kernel
frees it with its last user, however that ends. Its first bytes are flags, one for each payload on
loan. The sender raises a flag, and keeps the payload until the reader has lowered it.
"""

import bisect
import collections
import contextlib
import ctypes
import mmap
import os
import secrets
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chip_worker.ir.dtypes import BYTE, Array, DType
from chip_worker.network.mailbox import Payload

# A smaller payload fits in a frame of a pipe.
LEAST_BYTES = 4000

RAM_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

_FLAGS = mmap.PAGESIZE  # When all are raised, payloads go through the stream.
_CLOSE_ON_EXEC = 1


class Loan(NamedTuple):
    start: int
    flag: int


class Arena:
    def __init__(self) -> None:
        self.invitation = ""  # What a `Window` needs. It is empty where nothing can be shared.
        self._pages = mmap.mmap(-1, _FLAGS)
        with contextlib.suppress(AttributeError, OSError):
            name = f"podsim-{secrets.token_hex(8)}"
            # Conda's Python has no os.memfd_create. A failure gives -1, which ftruncate refuses.
            self._file = ctypes.CDLL(None).memfd_create(name.encode(), _CLOSE_ON_EXEC)
            os.ftruncate(self._file, RAM_BYTES)
            weakref.finalize(self, os.close, self._file)
            self._pages = mmap.mmap(self._file, 0)
            self.invitation = f"{os.getpid()} {self._file} {name}"
        self._address = _address_of(self._pages)
        self._lock = threading.RLock()
        self._gaps = [(_FLAGS, len(self._pages))]
        self._freed: collections.deque[tuple[int, int]] = collections.deque()
        self._spare_flags = list(reversed(range(_FLAGS)))
        self._loans: dict[int, tuple[object, Payload]] = {}

    def empty(self, count: int, dtype: DType) -> Array:
        """An array that can be lent without a copy, if it is large and there is room."""
        size = count * dtype.itemsize
        block = self._allocate(size) if size >= LEAST_BYTES else None
        return np.empty(count, dtype) if block is None else block.view(dtype)

    def lend(self, payload: Payload, borrower: object) -> Loan | None:
        """None if there is no room. A payload that lies elsewhere is copied here first."""
        if not 0 <= (start := _address_of(payload) - self._address) < len(self._pages):
            if (block := self._allocate(len(payload))) is None:
                return None
            block[:] = np.frombuffer(payload, BYTE)
            return self.lend(block.data, borrower)
        with self._lock:
            if not self._spare_flags:
                self._collect()
            if not self._spare_flags:
                return None
            flag = self._spare_flags.pop()
            self._pages[flag] = 1
            self._loans[flag] = borrower, payload
        return Loan(start, flag)

    def write_off(self, borrower: object) -> None:
        """Ends the loans of a reader that has died."""
        with self._lock:
            for flag, (holder, _) in self._loans.items():
                if holder is borrower:
                    self._pages[flag] = 0

    def held_bytes(self) -> int:
        return os.fstat(self._file).st_blocks * 512 if self.invitation else 0

    def trim(self) -> None:
        """Gives unused pages back to the host. Until then they are reused, which is far faster."""
        with self._lock:
            self._collect()
            if not self.invitation:
                return
            for start, end in self._gaps:
                with contextlib.suppress(OSError):  # Some sandboxes cannot.
                    self._pages.madvise(mmap.MADV_REMOVE, start, end - start)

    def _allocate(self, size: int) -> Array | None:
        """The first gap that fits, so that the same few pages are used over and over."""
        taken = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            self._collect()
            for at, (start, end) in enumerate(self._gaps):
                if end - start >= taken:
                    if start + taken < end:
                        self._gaps[at] = start + taken, end
                    else:
                        del self._gaps[at]
                    block = np.frombuffer(self._pages, BYTE, size, start)
                    weakref.finalize(block, self._freed.append, (start, start + taken))
                    return block
        return None

    def _collect(self) -> None:
        for flag in [flag for flag in self._loans if not self._pages[flag]]:
            del self._loans[flag]
            self._spare_flags.append(flag)
        gaps = self._gaps
        while self._freed:
            start, end = self._freed.popleft()
            at = bisect.bisect(gaps, (start, end))
            if at < len(gaps) and gaps[at][0] == end:
                end = gaps.pop(at)[1]
            if at and gaps[at - 1][1] == start:
                gaps[at - 1] = gaps[at - 1][0], end
            else:
                gaps.insert(at, (start, end))


class Window:
    """A neighbour's arena, as its reader sees it. It lasts as long as the link."""

    def __init__(self, invitation: str) -> None:
        """Raises OSError or ValueError if the arena is not on this host, or may not be opened."""
        process, descriptor, name = invitation.split()
        path = Path(f"/proc/{int(process)}/fd/{int(descriptor)}")
        if str(path.readlink()) != f"/memfd:{name} (deleted)":
            raise FileNotFoundError(name)  # Those numbers mean something else here.
        with path.open("r+b") as file:
            self._flags = mmap.mmap(file.fileno(), _FLAGS)
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._watches: dict[int, weakref.ref[Array]] = {}  # By flag. `finalize` is far slower.

    def borrow(self, loan: Loan, size: int) -> memoryview:
        """The loan ends when nothing refers to the payload any more."""
        block = np.frombuffer(self._pages, BYTE, size, loan.start)
        flags, flag = self._flags, loan.flag
        self._watches[flag] = weakref.ref(block, lambda _: flags.__setitem__(flag, 0))
        return block.data


def _address_of(data: Payload | mmap.mmap) -> int:
    """0 for what is read-only, which no part of one's own arena is."""
    return 0 if memoryview(data).readonly else ctypes.addressof(ctypes.c_char.from_buffer(data))
