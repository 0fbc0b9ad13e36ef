"""Writes a shared library that has no code, and one symbol: an address in this process.

Frameworks load a plugin by its path, and this way making one takes no compiler.
"""

import platform
import struct

from podsim._errors import PodsimError

_MACHINES = {"x86_64": 62, "aarch64": 183}

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_TAG = struct.Struct("<qQ")
_SYMBOL = struct.Struct("<IBBHQQ")

_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1.
_SHARED_OBJECT = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_READ_WRITE = 6
_GLOBAL_FUNCTION = 0x12
_SHN_ABS = 0xFFF1  # The loader adds nothing to such a symbol's value, since glibc 2.28.
_LARGEST_PAGE = 1 << 16

_SEGMENTS, _TAGS = 3, 6


def require_known_machine() -> None:
    if platform.system() != "Linux" or platform.machine() not in _MACHINES:
        raise PodsimError(
            f"torch_xla and --processes need Linux on {' or '.join(_MACHINES)}, and this is "
            f"{platform.system()} on {platform.machine()}."
        )


def library(symbol: str, address: int) -> bytes:
    # Entry 0 of each table means "none". The hash table has one bucket, which holds symbol 1.
    symbols = bytes(_SYMBOL.size) + _SYMBOL.pack(1, _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
    hashes = struct.pack("<5I", 1, 2, 1, 0, 0)
    names = b"\0" + symbol.encode() + b"\0"

    tags_start = _FILE_HEADER.size + _SEGMENTS * _SEGMENT.size
    symbols_start = tags_start + _TAGS * _TAG.size
    hashes_start = symbols_start + len(symbols)
    names_start = hashes_start + len(hashes)
    tags = {
        _DT_SYMTAB: symbols_start,
        _DT_SYMENT: _SYMBOL.size,
        _DT_HASH: hashes_start,
        _DT_STRTAB: names_start,
        _DT_STRSZ: len(names),
        _DT_NULL: 0,
    }
    return b"".join(
        [
            _file_header(),
            _segment(_PT_LOAD, 0, names_start + len(names), _LARGEST_PAGE),
            _segment(_PT_DYNAMIC, tags_start, _TAGS * _TAG.size, 8),
            _segment(_PT_GNU_STACK, 0, 0, 16),  # Or the loader would want an executable stack.
            *(_TAG.pack(tag, value) for tag, value in tags.items()),
            symbols,
            hashes,
            names,
        ]
    )


def _file_header() -> bytes:
    kind = _IDENTITY, _SHARED_OBJECT, _MACHINES[platform.machine()], 1
    entry_point, segments_start, sections_start, flags = 0, _FILE_HEADER.size, 0, 0
    sizes = _FILE_HEADER.size, _SEGMENT.size, _SEGMENTS, 0, 0, 0  # It has no sections.
    return _FILE_HEADER.pack(*kind, entry_point, segments_start, sections_start, flags, *sizes)


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    """It lies in memory as it does in the file."""
    return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
