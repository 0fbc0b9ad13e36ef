"""A chip keeps freed memory up to its share, which does not count what it started with."""

import platform
import subprocess
import sys

import pytest

# In a process of its own, since a keeper changes how the whole of it allocates.
SCRIPT = """
import numpy as np
from chip_worker import host_memory

inherited = np.ones(100 << 20, np.uint8)
host_memory._usable_bytes = lambda: (64 << 20) / host_memory._KEPT_SHARE
keeper = host_memory.Keeper(chips=1)
before = host_memory._private_bytes()
for mebibytes in 32, 128:
    np.ones(mebibytes << 20, np.uint8)
    keeper.note_freeing()
    print((host_memory._private_bytes() - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is told to keep memory.")
def test_freed_memory_is_kept_within_the_share_and_given_back_beyond_it():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    within, beyond = map(int, output.split())
    assert within >= 30
    assert beyond <= 4
