"""A job that has not ended, as the queue, its own work and its watchers share it."""

import asyncio
import dataclasses
import json
import time
from collections.abc import Awaitable, Callable

from pod_controller.jobs.files import JobFiles
from pod_controller.jobs.store import Store
from pod_controller.runtime.runtime import Runtime
from pod_proto.job_pb2 import JobRecord, JobStatus
from pod_proto.pod_pb2 import Updates

_KEPT_NOTES = 20


def has_ended(status: JobStatus) -> bool:
    return status.state not in ("queued", "running")


@dataclasses.dataclass
class Progress:
    """What this controller has seen of a job, for the metrics."""

    status: JobStatus
    at: float = dataclasses.field(default_factory=time.time)  # Of its start, or its last step.
    checkpoints: int = 0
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
        runtime: Runtime,
        work: Callable[["Job"], Awaitable[None]],
    ) -> None:
        """`work` returns soon after `cancelling` is set, and raises PodError if the job fails."""
        self.record = record
        self.status = record.status
        self.store = store
        self.files = JobFiles(store.folder, record.status.id)
        self.runtime = runtime.with_own_report()
        self.work = work
        self.progress = Progress(record.status)
        self.cancelling = asyncio.Event()
        self.changed = asyncio.Event()  # It is set once, and replaced.

    def publish(self, *updates: Updates.Update) -> None:
        """Call it after any change to the record."""
        self.store.note(self.record, *updates)
        self.changed.set()
        self.changed = asyncio.Event()

    def note(self, text: str) -> None:
        self.status.notes.append(text)
        del self.status.notes[:-_KEPT_NOTES]
        self.publish()

    async def update_report(self) -> None:
        """Until a training job has made a step, its report is the estimate from its submission."""
        await self.runtime.recorder.settle()
        seen = self.runtime.recorder.to_dict()
        if self.status.kind == "training":
            if not seen["programs"]:
                return
            # Steps that were made again, or before the controller was restarted, count once.
            seen["programs"][0]["executions"] = self.status.step - self.record.spec.steps_done
        self.record.report = json.dumps(json.loads(self.record.report or "{}") | seen)
        self.store.note(self.record)
