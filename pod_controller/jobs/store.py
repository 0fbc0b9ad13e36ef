"""Job records and metrics, in SQLite.

A new job is on disk before it counts. Changes wait in memory until `flush`, so training goes on
while the disk is full. Should they be lost, the steps are made again, with the same results.
"""

import asyncio
import collections
import contextlib
import fcntl
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from chip_worker.errors import Code, PodError
from pod_proto.job_pb2 import JobRecord, JobStatus
from pod_proto.pod_pb2 import Updates

VERSION = 1

# The blobs are the messages JobStatus, JobRecord and Updates.Update.
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (number INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, status BLOB, record BLOB);
CREATE TABLE metrics (job TEXT, step INTEGER, content BLOB, PRIMARY KEY (job, step)) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""

_FLUSH_SECONDS = 1
_LOCK_SECONDS = 5  # A pod that has just been ended may take a moment to let go.
_MOST_UPDATES = 1000


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._records: dict[str, JobRecord] = {}
        self._updates: dict[str, list[Updates.Update]] = collections.defaultdict(list)
        file = folder / "jobs.sqlite"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (folder / "jobs.lock").open("a")
            self._take_lock()
            if not file.exists():
                file.touch(mode=0o600)
            self._database = sqlite3.connect(file)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._database.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            message = f"Cannot open the job store {file}: {error}. Use another state folder."
            raise PodError(Code.FAILED_PRECONDITION, message) from None
        if version > VERSION:
            raise PodError(
                Code.FAILED_PRECONDITION,
                f"The job store {file} has format {version}, and this podsim reads up to "
                f"{VERSION}. Upgrade podsim, or use another state folder.",
            )

    def _take_lock(self) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.1)
        raise PodError(
            Code.FAILED_PRECONDITION,
            f"Another pod is using the state folder {self.folder}. End it with `podsim down`, "
            "or use another folder.",
        )

    def add(self, record: JobRecord) -> None:
        with self._transaction():
            insert = "INSERT INTO jobs (status, record, id) VALUES (?, ?, ?)"
            self._database.execute(insert, _row(record))

    def note(self, record: JobRecord, *updates: Updates.Update) -> None:
        self._records[record.status.id] = record
        self._updates[record.status.id] += updates

    def flush(self) -> None:
        """Raises OSError if the changes cannot be stored. They are kept for the next time."""
        with self._transaction():
            change = "UPDATE jobs SET status = ?, record = ? WHERE id = ?"
            self._database.executemany(change, map(_row, self._records.values()))
            for job, updates in self._updates.items():
                rows = ((job, each.step, each.SerializeToString()) for each in updates)
                self._database.executemany("INSERT OR IGNORE INTO metrics VALUES (?, ?, ?)", rows)
        self._records.clear()
        self._updates.clear()

    async def flush_regularly(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            with contextlib.suppress(OSError):
                self.flush()

    def record(self, job: str) -> JobRecord:
        if job in self._records:
            return self._records[job]
        row = self._database.execute("SELECT record FROM jobs WHERE id = ?", [job]).fetchone()
        if not row:
            message = f"This pod has no job {job!r}. `podsim jobs list` shows those that it has."
            raise PodError(Code.NOT_FOUND, message)
        return JobRecord.FromString(row[0])

    def statuses(self) -> list[JobStatus]:
        """Oldest first."""
        rows = self._database.execute("SELECT id, status FROM jobs ORDER BY number")
        return [
            self._records[job].status if job in self._records else JobStatus.FromString(status)
            for job, status in rows
        ]

    def updates(self, job: str, after_step: int) -> list[Updates.Update]:
        """The next few."""
        query = "SELECT content FROM metrics WHERE job = ? AND step > ? ORDER BY step LIMIT ?"
        rows = self._database.execute(query, (job, after_step, _MOST_UPDATES))
        waiting = (each for each in self._updates.get(job, ()) if each.step > after_step)
        return [Updates.Update.FromString(row) for (row,) in rows] or list(waiting)[:_MOST_UPDATES]

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._database:
                yield
        except sqlite3.Error as error:
            raise OSError(str(error)) from None


def _row(record: JobRecord) -> tuple[bytes, bytes, str]:
    return record.status.SerializeToString(), record.SerializeToString(), record.status.id
