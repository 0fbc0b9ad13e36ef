"""A pod's claim on a state folder, which lasts until its process ends."""

import contextlib
import fcntl
import itertools
import sqlite3
import time
from pathlib import Path
from typing import IO

from chip_worker.errors import Code, PodError

VERSION = 1
DATABASE = "jobs.sqlite"

_LOCK_SECONDS = 5  # A pod that has just been ended may take a moment to let go.

# From SQLite's file format.
_MAGIC = b"SQLite format 3\0"
_USER_VERSION = slice(60, 64)


def claim(folder: Path) -> IO[str]:
    """Returns the lock. Raises OSError."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while not (lock := _try_to_claim(folder)):
        if time.monotonic() > deadline:
            raise PodError(
                Code.FAILED_PRECONDITION,
                f"Another pod is using the state folder {folder}. End it with `podsim down`, "
                "or use another folder.",
            )
        time.sleep(0.1)
    return lock


def claim_first_free(first: Path) -> tuple[Path, IO[str]]:
    """Of `first`, `first.2`, `first.3` and so on. Raises OSError."""
    first.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder, numbers = first, itertools.count(2)
    while not (lock := _try_to_claim(folder)):
        folder = first.with_name(f"{first.name}.{next(numbers)}")
    folder.chmod(0o700)  # It may have been restored or copied with another mode.
    return folder, lock


def _try_to_claim(folder: Path) -> IO[str] | None:
    file = folder / "jobs.lock"
    if not file.exists():  # No pod is there, and a folder that is refused must gain no file.
        require_known_format(folder, _peek_at_format(folder / DATABASE))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as on_failure:
        lock = on_failure.enter_context(file.open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        require_known_format(folder, _peek_at_format(folder / DATABASE))
        on_failure.pop_all()
    return lock


def require_known_format(folder: Path, version: int) -> None:
    if version > VERSION:
        raise PodError(
            Code.FAILED_PRECONDITION,
            f"The job store {folder / DATABASE} has format {version}, and this podsim reads up to "
            f"{VERSION}. Upgrade podsim, or use another state folder.",
        )


def _peek_at_format(file: Path) -> int:
    """Changes no byte, whereas opening a database replays its log and makes files beside it.

    It is 0 if the file cannot be read, which the real opening then explains. It ignores SQLite's
    locks, so it is not for a folder that a pod is using.
    """
    log = file.with_name(f"{file.name}-wal")
    # The log may hold a newer header. SQLite would delete an empty one.
    if log.exists() and log.stat().st_size:
        uri = f"{file.absolute().as_uri()}?mode=ro&vfs=unix-none"
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(uri, uri=True)) as database,
        ):
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # It keeps the log's index in RAM.
            return int(database.execute("PRAGMA user_version").fetchone()[0])
    with contextlib.suppress(OSError), file.open("rb") as content:
        if (header := content.read(_USER_VERSION.stop)).startswith(_MAGIC):
            return int.from_bytes(header[_USER_VERSION])
    return 0
