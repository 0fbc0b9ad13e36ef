"""The entry that destroys a handle. It only notes the handle, and is the one that is not Python.

C++ destructors run while an exception unwinds the script's frames, and a call into Python would
lose that exception. They also run after Python has gone.
"""

import ctypes
import mmap
import platform
import struct
from collections.abc import Iterator

_RING_SIZE = 1 << 20  # Any more handles than this, between two requests, would leak.
_RING_ADDRESS_AT = 64  # In the code's page.

# In C: ring[atomic_fetch_add(&count, 1) % _RING_SIZE] = args->handle; return 0;
_CODE = {
    "x86_64": (
        "488b0d39000000",  # mov rcx, [the ring's address]
        "b801000000",  # mov eax, 1
        "f00fc101",  # lock xadd [rcx], eax
        "25ffff0f00",  # and eax, 0xfffff
        "488b5710",  # mov rdx, [rdi + 16]
        "488954c108",  # mov [rcx + 8 * rax + 8], rdx
        "31c0",  # xor eax, eax
        "c3",  # ret
    ),
    "aarch64": (
        "01020058",  # ldr x1, [the ring's address]
        "227c5f88",  # ldxr w2, [x1]
        "43040011",  # add w3, w2, 1
        "237c0488",  # stxr w4, w3, [x1]
        "a4ffff35",  # cbnz w4, back to the ldxr
        "424c0012",  # and w2, w2, 0xfffff
        "030840f9",  # ldr x3, [x0, 16]
        "21200091",  # add x1, x1, 8
        "237822f8",  # str x3, [x1, x2, lsl 3]
        "000080d2",  # mov x0, 0
        "c0035fd6",  # ret
    ),
}


class Destroyed:
    def __init__(self) -> None:
        """Keep it for ever, since C keeps `entry`."""
        self._memory = _pages(8 * (1 + _RING_SIZE))  # The count, and then the ring.
        self._ring = memoryview(self._memory).cast("Q")[1:]
        self._next = 0
        self._code = _pages(mmap.PAGESIZE)
        self._code.write(bytes.fromhex("".join(_CODE[platform.machine()])))
        struct.pack_into("Q", self._code, _RING_ADDRESS_AT, _address(self._memory))
        self.entry = _address(self._code)
        protect = ctypes.CDLL(None, use_errno=True).mprotect
        if protect(ctypes.c_void_p(self.entry), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "This system does not let a process make code")

    def take(self) -> Iterator[int]:
        """The handles that have been destroyed since. Only one thread at a time may ask."""
        while handle := self._ring[self._next]:
            self._ring[self._next] = 0
            self._next = (self._next + 1) % _RING_SIZE
            yield handle


def _pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # A forked child gets a copy.


def _address(pages: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))
