"""The RAM that this machine, or this container, can still give."""

import contextlib
from pathlib import Path

import psutil

# Left for the rest of the machine, and for what the estimates miss.
_RESERVE_BYTES = 256 << 20

# A container's limit, its use, and the line of memory.stat that counts reclaimable cache.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def available_bytes() -> int:
    available = psutil.virtual_memory().available
    for folder, *files, cache in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):  # Absent, or "max".
            limit, used = (int(Path(folder, file).read_text()) for file in files)
            statistics = dict(map(str.split, Path(folder, "memory.stat").read_text().splitlines()))
            available = min(available, limit - used + int(statistics[cache]))
    return max(0, available - _RESERVE_BYTES)
