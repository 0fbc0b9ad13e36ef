"""Jobs take turns on the pod, in the order in which they came."""

import asyncio
import collections
import contextlib
import json
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from chip_worker.errors import Code, PodError
from pod_controller.faults import Faults
from pod_controller.jobs import checks, files, strategies, training
from pod_controller.jobs.job import Job, Progress, has_ended
from pod_controller.jobs.store import Store
from pod_controller.runtime.runtime import Runtime
from pod_proto.job_pb2 import JobRecord, JobSpec, JobStatus
from pod_proto.pod_pb2 import Updates

MOST_WAITING = 1000
MONITORED_JOBS = 10  # The last to have started. More would make the metrics grow without end.

# For a cancelled job to finish its step and save it, or a script to exit.
_GRACE_SECONDS = 5


class Queue:
    def __init__(self, store: Store, runtime: Runtime, faults: Faults) -> None:
        self.store = store
        self.jobs: dict[str, Job] = {}  # Those that have not ended.
        self.recent = collections.deque[Progress](maxlen=MONITORED_JOBS)
        self._runtime = runtime
        self._faults = faults
        self._waiting: asyncio.Queue[Job] = asyncio.Queue()
        self._is_closed = False
        pod = runtime.pod
        self._slice = pod.name if pod.num_slices == 1 else f"{pod.num_slices} x {pod.name}"
        files.sweep(store.folder)
        for status in store.statuses():
            if has_ended(status):
                files.JobFiles(store.folder, status.id).delete_inputs()
            else:
                self._recover(store.record(status.id))

    def _recover(self, record: JobRecord) -> None:
        job = self._admit(record, self._train)
        if job.status.kind == "script":
            self._end(job, "failed", "The pod ended before the script did.")
        elif job.status.cancelling:
            self._end(job, "cancelled")
        elif job.status.state == "running":
            job.status.state = "queued"
            try:
                training.count_restart(job, "The pod ended.")
            except PodError as error:
                self._end(job, "failed", error.message)

    async def _train(self, job: Job) -> None:
        await training.train(job, self._faults)

    async def submit(self, spec: JobSpec, module: bytes, pieces: AsyncIterator[bytes]) -> JobStatus:
        checks.check_spec(spec, module)
        record = self._new_record(spec.name, "training")
        runtime = self._runtime
        sharding, report = await strategies.choose(spec, module, runtime.pod, runtime.compiler)
        report["programs"][0]["executions"] = 0
        record.MergeFrom(JobRecord(spec=spec, sharding=sharding, report=json.dumps(report)))
        record.status.step, record.status.steps = spec.steps_done, spec.steps
        record.status.notes.extend(report["sharding"]["notes"])
        folder = files.JobFiles(self.store.folder, record.status.id)
        try:
            record.inputs_checksum = await folder.receive(spec, module, pieces)
            self.store.add(record)
        except OSError as error:
            shutil.rmtree(folder.folder, ignore_errors=True)
            raise self._cannot_store(error) from None
        return self._admit(record, self._train).status

    def add_script(self, name: str, work: Callable[[Job], Awaitable[None]]) -> Job:
        record = self._new_record(name[: checks.LONGEST_NAME], "script")
        try:
            self.store.add(record)
        except OSError as error:
            raise self._cannot_store(error) from None
        return self._admit(record, work)

    def _new_record(self, name: str, kind: str) -> JobRecord:
        if len(self.jobs) >= MOST_WAITING:
            message = f"The queue is full, with {MOST_WAITING} jobs. Wait, or cancel some."
            raise PodError(Code.RESOURCE_EXHAUSTED, message)
        status = JobStatus(id=secrets.token_hex(6), name=name, kind=kind, state="queued")
        status.slice, status.submitted_at = self._slice, time.time()
        return JobRecord(status=status)

    def _cannot_store(self, error: OSError) -> PodError:
        return PodError(
            Code.RESOURCE_EXHAUSTED,
            f"The job cannot be stored in {self.store.folder}: {error}. Free some disk space, or "
            "start the pod with another state folder.",
        )

    def _admit(self, record: JobRecord, work: Callable[[Job], Awaitable[None]]) -> Job:
        job = self.jobs[record.status.id] = Job(record, self.store, self._runtime, work)
        if record.status.slice == self._slice:  # Otherwise it waits for a pod like its own.
            self._waiting.put_nowait(job)
        return job

    def record(self, job: str) -> JobRecord:
        return self.jobs[job].record if job in self.jobs else self.store.record(job)

    async def watch(self, job: str, after_step: int) -> AsyncIterator[Updates]:
        record = self.record(job)
        while True:
            if updates := self.store.updates(job, after_step):
                after_step = updates[-1].step
                yield Updates(names=record.spec.metrics, updates=updates)
            elif job not in self.jobs:
                return
            elif record.status.slice != self._slice:
                raise PodError(
                    Code.FAILED_PRECONDITION,
                    f"Job {job} is for {record.status.slice}, and this pod is {self._slice}. It "
                    "goes on when such a pod is started on this state folder. To continue it "
                    "here, submit it again with resume_from.",
                )
            else:
                self.require_open(job)
                await self.jobs[job].changed.wait()

    def require_open(self, job: str) -> None:
        if self._is_closed:
            raise PodError(Code.ABORTED, f"The pod was shut down before job {job} ended.")

    async def newest_checkpoint(self, job: str) -> bytes:
        record = self.record(job)
        notes: list[str] = []
        found = await asyncio.to_thread(files.JobFiles(self.store.folder, job).newest, notes.append)
        if notes:
            record = self.record(job)
            record.status.notes.extend(notes)
            self.store.note(record)
        if not found:
            why = f"It is {record.status.state} at step {record.status.step}."
            message = f"Job {job} has no checkpoint. {' '.join(notes) or why}"
            raise PodError(Code.FAILED_PRECONDITION, message)
        return found[1]

    async def trace(self, job: str) -> bytes:
        self.record(job)  # It refuses what is not a job's id.
        if unfinished := self.jobs.get(job):
            await unfinished.runtime.recorder.settle()
            return unfinished.runtime.recorder.to_trace()
        return files.JobFiles(self.store.folder, job).trace()

    def close(self) -> None:
        """Stores what there is, and tells watchers not to wait."""
        self._is_closed = True
        for job in self.jobs.values():
            job.publish()
        with contextlib.suppress(OSError):
            self.store.flush()

    def cancel(self, job: Job) -> None:
        if job.status.state == "queued":
            self._end(job, "cancelled")
        elif job.status.state == "running":
            job.status.cancelling = True
            job.cancelling.set()
            job.publish()
            with contextlib.suppress(OSError):
                self.store.flush()

    async def serve(self) -> None:
        """Runs for ever."""
        self._runtime.engine.spawn(self.store.flush_regularly())
        while job := await self._waiting.get():
            if job.status.state == "queued":
                await self._perform(job)

    async def _perform(self, job: Job) -> None:
        job.status.state, job.status.started_at = "running", job.status.started_at or time.time()
        job.publish()
        with contextlib.suppress(OSError):
            self.store.flush()
        job.progress.at = time.time()
        self.recent.append(job.progress)
        work = asyncio.ensure_future(job.work(job))
        cancelling = asyncio.ensure_future(job.cancelling.wait())
        await asyncio.wait([work, cancelling], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([work], timeout=_GRACE_SECONDS)
        for task in (work, cancelling):
            task.cancel()
        await asyncio.wait([work])
        await job.update_report()
        with contextlib.suppress(OSError):
            job.files.save_trace(job.runtime.recorder.to_trace())
        if work.cancelled() or job.status.cancelling:
            self._end(job, "cancelled")
        elif error := work.exception():
            self._end(job, "failed", PodError.wrap(error, "to run the job").message)
        else:
            self._end(job, "succeeded")

    def _end(self, job: Job, state: str, error: str = "") -> None:
        job.status.state, job.status.error, job.status.ended_at = state, error, time.time()
        job.status.cancelling = False
        del self.jobs[job.status.id]
        job.publish()
        # The record goes first, or a crash would leave a job without inputs. On a full disk,
        # deleting those makes room for it.
        with contextlib.suppress(OSError):
            self.store.flush()
        job.files.delete_inputs()
        with contextlib.suppress(OSError):
            self.store.flush()
