"""Ends everything that belongs to a pod.

A pod's processes are those of its own session. That finds Ray's helpers, some of which outlive a
killed Ray by a minute, and never touches another pod or another Ray cluster.
"""

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_DEADLINE_SECONDS = 5


def clear_up(folder: Path) -> None:
    deadline = time.monotonic() + _DEADLINE_SECONDS
    killed: set[int] = set()
    while True:
        found = set()
        for process in _others_in_session():  # On a swamped host, one search outlasts the deadline.
            found.add(process)
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        if not found or (found <= killed and time.monotonic() > deadline):
            break
        killed |= found
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


def clear_up_when_orphaned(folder: Path) -> None:
    """For the controller, in case the process that would clear up after it is itself killed."""
    while os.getppid() == os.getsid(0):
        time.sleep(0.2)
    clear_up(folder)
    os._exit(1)


def _others_in_session() -> Iterator[int]:
    session = os.getsid(0)
    for process in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            is_ours = process not in (0, os.getpid()) and os.getsid(process) == session
            if is_ours and psutil.Process(process).status() != psutil.STATUS_ZOMBIE:
                yield process
