"""A job that has not ended, as the queue, its own work and its watchers share it."""

import asyncio
import contextlib
import copy
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from chip_worker.hardware import Slice
from pod_controller.jobs import goodput
from pod_controller.jobs.files import JobFiles
from pod_controller.jobs.store import Store
from pod_controller.reporting.recorder import Recorder
from pod_controller.runtime.runtime import Runtime
from pod_proto import channels, report
from pod_proto.job_pb2 import JobRecord, JobStatus
from pod_proto.pod_pb2 import Updates

_KEPT_NOTES = 20


class Stopped(Exception):
    """The job was asked to stop, and has, short of its end."""


class CannotGoOn(Exception):
    """Not on this pod, though it might on another. The message says why."""


def has_ended(status: JobStatus) -> bool:
    return status.state not in ("queued", "running")


@dataclasses.dataclass
class Progress:
    """What this controller has seen of a job, for the metrics."""

    status: JobStatus
    at: float = dataclasses.field(default_factory=time.time)  # Of its start, or its last step.
    checkpoints: int = 0
    goodput: float | None = None
    # The rest are of its last step.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    modelled_seconds: float | None = None
    wall_seconds: float | None = None
    mxu_utilization: float | None = None


class Job:
    def __init__(
        self,
        record: JobRecord,
        store: Store,
        slice_: Slice,
        work: Callable[["Job"], Awaitable[None]],
    ) -> None:
        """`work` raises PodError if the job fails, and Stopped or CannotGoOn if it does not end."""
        self.record = record  # `update_report` replaces it with a copy.
        self.store = store
        self.files = JobFiles(store.folder, record.status.id)
        self.slice = slice_
        self.recorder = Recorder(slice_)
        self.runtime: Runtime  # While it runs. Its report is of what it asks of this.
        self.work = work
        self.progress = Progress(record.status)
        self.is_recovered = False  # It was submitted to an earlier pod.
        self.obstacle = ""  # Why this pod leaves it queued.
        self.stopping = asyncio.Event()
        self.changed = asyncio.Event()  # It is set once, and replaced.
        self._deadline: float | None = None
        self._timeout: asyncio.Timeout | None = None

    @property
    def status(self) -> JobStatus:
        return self.record.status

    @property
    def has_stepped(self) -> bool:
        """On this pod."""
        return self.progress.wall_seconds is not None

    def stop(self, grace_seconds: float) -> None:
        """Sets `stopping`, and after the grace breaks off whatever is `interruptible`."""
        if not self.stopping.is_set():
            self.stopping.set()
            self._deadline = asyncio.get_running_loop().time() + grace_seconds
            if self._timeout:
                self._timeout.reschedule(self._deadline)

    @contextlib.asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Raises Stopped if it is broken off."""
        timeout = asyncio.timeout_at(self._deadline)
        try:
            async with timeout:
                self._timeout = timeout
                yield
        except TimeoutError:
            if timeout.expired():
                raise Stopped from None
            raise
        finally:
            self._timeout = None

    def publish(self, *updates: Updates.Update) -> None:
        """Call it after any change to the record."""
        self.store.note(self.record, *updates)
        self.changed.set()
        self.changed = asyncio.Event()

    def note(self, text: str) -> None:
        if text in self.status.notes[-1:]:
            return
        self.status.notes.append(channels.fit_error(text))
        del self.status.notes[:-_KEPT_NOTES]
        self.publish()

    async def update_report(self) -> None:
        """Until a training job has made a step, its report is the estimate from its submission."""
        await self.recorder.settle()
        seen = self.recorder.to_report()
        if self.status.kind == "training":
            if not seen.programs:
                return
            # Steps that were made again, or before the controller was restarted, count once.
            steps = self.status.step - self.record.spec.steps_done
            seen.programs[0] = dataclasses.replace(seen.programs[0], executions=steps)
            seen = dataclasses.replace(seen, goodput=goodput.describe(self.record.times))
        if self.record.report:
            seen = dataclasses.replace(seen, sharding=report.from_json(self.record.report).sharding)
        self.record.report = report.to_json(seen)
        # A message keeps the memory of every string that it has held. A copy leaves that behind.
        self.record = copy.deepcopy(self.record)
        self.progress.status = self.record.status
        self.store.note(self.record)
