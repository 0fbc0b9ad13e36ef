"""Job records and metrics, in SQLite.

A new job is on disk before it counts. Changes wait in memory until `flush`, so training goes on
while the disk is full. Should they be lost, the steps are made again, with the same results.
"""

import asyncio
import collections
import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from chip_worker.errors import Code, PodError
from pod_controller.containment import contained
from pod_controller.jobs import folders
from pod_proto.job_pb2 import JobRecord, JobStatus
from pod_proto.pod_pb2 import Updates

# The blobs are the messages JobStatus, JobRecord and Updates.Update.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE jobs (number INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, status BLOB, record BLOB);
CREATE TABLE metrics (job TEXT, step INTEGER, content BLOB, PRIMARY KEY (job, step)) WITHOUT ROWID;
PRAGMA user_version = {folders.VERSION};
COMMIT;
"""

# A commit survives a power cut, on macOS too, and the log takes little of the checkpoints' room.
_SETTINGS = """
PRAGMA synchronous = EXTRA;
PRAGMA fullfsync = ON;
PRAGMA wal_autocheckpoint = 32;
PRAGMA journal_size_limit = 262144;
"""

_FLUSH_SECONDS = 1
_BUSY_MILLISECONDS = 20  # The whole controller waits for this long if another program has a lock.
_MOST_UPDATES = 1000


class Store:
    def __init__(self, folder: Path, *, or_next_free: bool = False) -> None:
        self.folder = folder
        self._records: dict[str, JobRecord] = {}
        self._updates: dict[str, list[Updates.Update]] = collections.defaultdict(list)
        self._has_log = self._is_paused = False
        try:
            if or_next_free:
                self.folder, self._lock = folders.claim_first_free(folder)
            else:
                self._lock = folders.claim(folder)
            self._open(self.folder / folders.DATABASE)
        except (OSError, sqlite3.Error) as error:
            file = self.folder / folders.DATABASE
            message = f"Cannot open the job store {file}: {error}. Use another state folder."
            raise PodError(Code.FAILED_PRECONDITION, message) from None

    def _open(self, file: Path) -> None:
        if not file.exists():
            file.touch(mode=0o600)
        self._database = sqlite3.connect(file)
        (version,) = self._database.execute("PRAGMA user_version").fetchone()
        folders.require_known_format(self.folder, version)
        if version == 0:
            self._database.executescript(_SCHEMA)
        self.statuses()  # Damage to the table is better found before the chips are started.
        self._database.executescript(f"{_SETTINGS} PRAGMA busy_timeout = {_BUSY_MILLISECONDS};")
        self._start_log()

    def _start_log(self) -> None:
        """With a write-ahead log, readers hold nobody up. One who came first delays the change."""
        if not self._has_log:
            with contextlib.suppress(sqlite3.OperationalError):
                self._database.execute("PRAGMA journal_mode = WAL")
                self._has_log = True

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

    def try_to_flush(self) -> bool:
        with contained("to store its jobs"), contextlib.suppress(OSError):
            self.flush()
            return True
        return False

    async def flush_regularly(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            if not self._is_paused:
                self.try_to_flush()

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """Stops the regular flushes, which would take room that was made for a checkpoint."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def settle(self) -> None:
        """Leaves everything in the database's own file, so that a copy of that alone is whole."""
        self.try_to_flush()
        with contextlib.suppress(sqlite3.Error):
            self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def delete(self, job: str) -> None:
        """Raises OSError."""
        with self._transaction():
            self._database.execute("DELETE FROM jobs WHERE id = ?", [job])
            self._database.execute("DELETE FROM metrics WHERE job = ?", [job])
        self._records.pop(job, None)
        self._updates.pop(job, None)
        with contextlib.suppress(sqlite3.OperationalError):  # Then later jobs use the room.
            if self._database.execute("PRAGMA freelist_count").fetchone()[0]:
                self._database.executescript("PRAGMA auto_vacuum = FULL; VACUUM;")
            self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def record(self, job: str) -> JobRecord:
        if job in self._records:
            return self._records[job]
        row = self._database.execute("SELECT record FROM jobs WHERE id = ?", [job]).fetchone()
        if not row:
            message = f"This pod has no job {job!r}. `podsim jobs list` shows those that it has."
            raise PodError(Code.NOT_FOUND, message)
        with contextlib.suppress(DecodeError, TypeError):
            if (record := JobRecord.FromString(row[0])).status.id == job:
                return record
        error = f"Its record in {self.folder / folders.DATABASE} is damaged."
        return JobRecord(status=JobStatus(id=job, state="failed", error=error))

    def statuses(self) -> list[JobStatus]:
        """Oldest first."""
        rows = self._database.execute("SELECT id, status FROM jobs ORDER BY number").fetchall()
        return [self._status(job, stored) for job, stored in rows]

    def _status(self, job: str, stored: bytes) -> JobStatus:
        with contextlib.suppress(DecodeError, TypeError):
            if job not in self._records and (status := JobStatus.FromString(stored)).id == job:
                return status
        return self.record(job).status

    def updates(self, job: str, after_step: int) -> list[Updates.Update]:
        """The next few."""
        query = "SELECT content FROM metrics WHERE job = ? AND step > ? ORDER BY step LIMIT ?"
        rows = self._database.execute(query, (job, after_step, _MOST_UPDATES))
        waiting = (each for each in self._updates.get(job, ()) if each.step > after_step)
        return [Updates.Update.FromString(row) for (row,) in rows] or list(waiting)[:_MOST_UPDATES]

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            self._start_log()
            with self._database:
                yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise OSError(f"another program must first unlock {folders.DATABASE}") from None
            raise OSError(str(error)) from None


def _row(record: JobRecord) -> tuple[bytes, bytes, str]:
    return record.status.SerializeToString(), record.SerializeToString(), record.status.id
