"""How a chip's process uses the host's memory.

Touching a fresh page costs several times as much as computing on it. So a busy chip keeps what it
frees for the next array, and gives it back when it rests or has grown large.
"""

import contextlib
import ctypes
import mmap
import platform
import threading
import time
from pathlib import Path

from chip_worker.network.arena import RAM_BYTES, Arena

_REST_SECONDS = 5
_STATM = Path("/proc/self/statm")
_KEPT_SHARE = 1 / 4  # Of the host's RAM, for all chips together.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

# The parameters of glibc's mallopt(3), by their numbers in malloc.h.
_KEEPING = {
    -1: (1 << 31) - 1,  # M_TRIM_THRESHOLD: do not shrink the heap.
    -4: 0,  # M_MMAP_MAX: large blocks come from the heap too.
}


class Keeper:
    """It changes how the whole process allocates."""

    def __init__(self, chips: int) -> None:
        self.arenas: dict[str, Arena] = {}  # By network.
        self._most = _usable_bytes() * _KEPT_SHARE / chips
        self._was_used = threading.Event()
        self._glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._glibc:
            self._most += _private_bytes()  # Mostly its parent's pages, which cost nothing.
            for parameter, value in _KEEPING.items():
                self._glibc.mallopt(parameter, value)
        threading.Thread(target=self._watch, daemon=True).start()

    def note_freeing(self) -> None:
        """A large chip gives back at once, or the controller would find too little RAM."""
        self._was_used.set()
        shared = sum(arena.held_bytes() for arena in list(self.arenas.values()))
        if self._glibc and _private_bytes() + shared > self._most:
            self._give_back()

    def _watch(self) -> None:
        while self._was_used.wait():
            while self._was_used.is_set():
                self._was_used.clear()
                time.sleep(_REST_SECONDS)
            self._give_back()

    def _give_back(self) -> None:
        for arena in list(self.arenas.values()):
            arena.trim()
        if self._glibc:
            self._glibc.malloc_trim(0)


def _usable_bytes() -> int:
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            return min(RAM_BYTES, int(Path(file).read_text()))
    return RAM_BYTES


def _private_bytes() -> int:
    _, resident, shared, *_ = map(int, _STATM.read_bytes().split())
    return (resident - shared) * mmap.PAGESIZE
