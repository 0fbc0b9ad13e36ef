"""Jobs run side by side on the slices that they ask for, and wait in the order that they came."""

import asyncio
import contextlib
import functools
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from pod_controller.containment import contained
from pod_controller.fleet.faults import FaultInjector
from pod_controller.jobs import checks, files, hardware, slices, strategies, training
from pod_controller.jobs.job import CannotGoOn, Job, Progress, Stopped, has_ended
from pod_controller.jobs.slices import Carver
from pod_controller.jobs.store import Store
from pod_controller.reporting.recorder import Recorder
from pod_proto import channels, report
from pod_proto.job_pb2 import JobRecord, JobSpec, JobStatus
from pod_proto.pod_pb2 import Updates
from pod_proto.settings import SAVE_SECONDS

MOST_WAITING = 1000
MONITORED_JOBS = 10  # Unless more are running. Or the metrics would grow without end.

# For a cancelled job to finish its step, or a script to exit. A step that takes longer is broken
# off, and the one before it is saved.
_GRACE_SECONDS = 5
_CLOSING_GRACE_SECONDS = 2  # The same when the pod ends, for which Docker allows 10 s in all.


class Queue:
    def __init__(self, store: Store, carver: Carver, faults: FaultInjector) -> None:
        self.store = store
        self.jobs: dict[str, Job] = {}  # Those that have not ended.
        self.recent: list[Progress] = []  # Every running job's, and those of the last to end.
        self._carver = carver
        self._pod = carver.whole.slice
        self._faults = faults
        self._running: dict[Job, asyncio.Task[None]] = {}
        self._has_changed = asyncio.Event()  # A job has come or gone.
        self._is_closing = self._is_closed = False
        files.sweep(store.folder)
        for status in store.statuses():
            if has_ended(status):
                files.JobFiles(store.folder, status.id).delete_inputs()
            else:
                self._recover(store.record(status.id))

    def _recover(self, record: JobRecord) -> None:
        if has_ended(record.status):  # It is damaged, and so no longer agrees with the list.
            self.store.note(record)
            return
        slice_ = self._pod  # A part that this pod lacks then shows as a mismatch.
        with contextlib.suppress(PodError):
            slice_ = slices.asked_for(record.spec.slice, self._pod)
        job = self._admit(record, slice_, self._train)
        job.is_recovered = True
        if job.status.kind == "script":
            self._end(job, "failed", "The pod ended before the script did.")
        elif state := job.files.marked_state():
            self._end_as_marked(job, state)
        elif job.status.cancelling:
            self._end(job, "cancelled")
        else:
            with contained("to take the job up", functools.partial(self._hold, job)):
                self._take_up(job)

    def _end_as_marked(self, job: Job, state: str) -> None:
        if state == "succeeded":
            job.status.step = job.status.steps
        lost = "The disk was full when it ended, so its last metrics and notes were not stored."
        job.note(lost)
        self._end(job, state, lost if state == "failed" else "")

    def _take_up(self, job: Job) -> None:
        hardware.complete(job.record)
        if difference := hardware.mismatch(job.record, job.slice, self._pod):
            job.obstacle = (
                f"Job {job.status.id} {difference}. It goes on when such a pod is started on this "
                "state folder. To run it here, submit it again, with resume_from if it has a "
                "checkpoint."
            )
        if job.status.state == "running":  # An orderly end would have left it queued.
            job.status.state = "queued"
            try:
                training.count_restart(job, "The pod ended.")
            except PodError as error:
                self._end(job, "failed", error.message)

    def _hold(self, job: Job, why: str) -> None:
        job.status.state = "queued"
        job.obstacle = channels.fit_error(
            f"Job {job.status.id} waits for a later pod on this state folder, and has lost "
            f"nothing. It cannot go on here: {why}"
        )
        job.recorder = Recorder(job.slice)  # What was tried here is not its report.
        job.publish()

    async def _train(self, job: Job) -> None:
        await training.train(job, self._faults)

    async def submit(self, spec: JobSpec, module: bytes, pieces: AsyncIterator[bytes]) -> JobStatus:
        checks.check_spec(spec, module)
        slice_, compiler = slices.asked_for(spec.slice, self._pod), self._carver.whole.compiler
        record = self._new_record(spec.name, "training", slice_)
        sharding, estimate = await strategies.choose(spec, module, slice_, compiler)
        record.MergeFrom(JobRecord(spec=spec, sharding=sharding, report=report.to_json(estimate)))
        record.chip.CopyFrom(hardware.describe(slice_.chip))
        record.status.step, record.status.steps = spec.steps_done, spec.steps
        assert estimate.sharding
        record.status.notes.extend(estimate.sharding.notes)
        folder = files.JobFiles(self.store.folder, record.status.id)
        try:
            record.inputs_checksum = await folder.receive(spec, module, pieces)
            self.store.add(record)
        except OSError as error:
            shutil.rmtree(folder.folder, ignore_errors=True)
            raise self._cannot_store(error) from None
        return self._admit(record, slice_, self._train).status

    def add_script(self, name: str, part: str, work: Callable[[Job], Awaitable[None]]) -> Job:
        slice_ = slices.asked_for(part, self._pod)
        record = self._new_record(name[: checks.LONGEST_NAME], "script", slice_)
        try:
            self.store.add(record)
        except OSError as error:
            raise self._cannot_store(error) from None
        return self._admit(record, slice_, work)

    def _new_record(self, name: str, kind: str, slice_: Slice) -> JobRecord:
        if self._is_closing:
            raise PodError(Code.ABORTED, "The pod is shutting down, and takes no more jobs.")
        if len(self.jobs) >= MOST_WAITING:
            message = f"The queue is full, with {MOST_WAITING} jobs. Wait, or cancel some."
            raise PodError(Code.RESOURCE_EXHAUSTED, message)
        status = JobStatus(id=secrets.token_hex(6), name=name, kind=kind, state="queued")
        status.slice, status.submitted_at = hardware.name_of(slice_), time.time()
        return JobRecord(status=status)

    def _cannot_store(self, error: OSError) -> PodError:
        return PodError(
            Code.RESOURCE_EXHAUSTED,
            f"The job cannot be stored in {self.store.folder}: {error}. Free some disk space, as "
            "with `podsim jobs delete`, or start the pod with another state folder.",
        )

    def _admit(
        self, record: JobRecord, slice_: Slice, work: Callable[[Job], Awaitable[None]]
    ) -> Job:
        job = self.jobs[record.status.id] = Job(record, self.store, slice_, work)
        self._has_changed.set()
        return job

    def record(self, job: str) -> JobRecord:
        return self.jobs[job].record if job in self.jobs else self.store.record(job)

    def explained(self, status: JobStatus) -> JobStatus:
        """A copy, with a note if this pod leaves the job waiting. That is not for later pods."""
        copy = JobStatus()
        copy.CopyFrom(status)
        if (job := self.jobs.get(status.id)) and job.obstacle:
            copy.waits = True
            copy.notes.append(job.obstacle)
        return copy

    async def watch(self, job: str, after_step: int) -> AsyncIterator[Updates]:
        record = self.record(job)
        while True:
            if updates := self.store.updates(job, after_step):
                after_step = updates[-1].step
                yield Updates(names=record.spec.metrics, updates=updates)
            elif job not in self.jobs:
                return
            elif obstacle := self.jobs[job].obstacle:
                raise PodError(Code.FAILED_PRECONDITION, obstacle)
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
        unfinished = self.jobs.get(job)
        if unfinished and (unfinished.has_stepped or not unfinished.is_recovered):
            await unfinished.recorder.settle()
            return unfinished.recorder.to_trace()
        return files.JobFiles(self.store.folder, job).trace()

    async def close(self, *, saving: bool) -> None:
        """Leaves the running jobs queued, with checkpoints, and tells watchers not to wait."""
        self._is_closing = True
        savers = {job: x for job, x in self._running.items() if job.status.kind == "training"}
        if saving and savers:
            for job in savers:
                job.stop(_CLOSING_GRACE_SECONDS)
            await asyncio.wait(savers.values())
        self._is_closed = True
        for job in self.jobs.values():
            job.publish()
        self.store.settle()

    def cancel(self, job: Job) -> None:
        if job.status.state == "queued":
            self._end(job, "cancelled")
        elif job.status.state == "running":
            job.status.cancelling = True
            job.stop(_GRACE_SECONDS)
            job.publish()
            self.store.try_to_flush()

    async def delete(self, job: str) -> None:
        status = self.record(job).status
        if not has_ended(status):
            raise PodError(
                Code.FAILED_PRECONDITION,
                f"Job {job} is {status.state}, and only a job that has ended can be deleted. "
                f"Cancel it first, with `podsim jobs cancel {job}`.",
            )
        try:
            # The files go first: on a full disk, that makes room to change the store.
            await asyncio.to_thread(files.JobFiles(self.store.folder, job).delete)
            self.store.delete(job)
        except OSError as error:
            message = f"Job {job} cannot be deleted from {self.store.folder}: {error}."
            raise PodError(Code.FAILED_PRECONDITION, message) from None
        for progress in [each for each in self.recent if each.status.id == job]:
            self.recent.remove(progress)

    async def serve(self) -> None:
        """Runs for ever."""
        self._carver.whole.engine.spawn(self.store.flush_regularly())
        while await self._has_changed.wait():
            self._has_changed.clear()
            with contained("to start the next jobs"):
                self._start_what_fits()

    def _start_what_fits(self) -> None:
        queued = (job for job in self.jobs.values() if job.status.state == "queued")
        waiting = [(job, job.slice) for job in queued if not (job.obstacle or self._is_closing)]
        busy = [chip for job in self._running for chip in job.status.chips]
        for job, chips in slices.grant(self._carver.whole.engine.slice, waiting, busy):
            job.status.state, job.status.chips[:] = "running", chips
            self._running[job] = asyncio.create_task(self._run(job))

    async def _run(self, job: Job) -> None:
        with contained("to run the job", functools.partial(self._end, job, "failed")):
            async with self._carver.runtime(job.slice, list(job.status.chips)) as runtime:
                job.runtime = runtime.with_listener(job.recorder)
                await self._perform(job)
        del self._running[job]
        self._has_changed.set()

    async def _perform(self, job: Job) -> None:
        job.status.started_at = job.status.started_at or time.time()
        job.publish()
        self.store.try_to_flush()
        job.progress.at = time.time()
        self.recent.append(job.progress)
        ended = [each for each in self.recent if each.status.state != "running"]
        for progress in ended[: max(0, len(self.recent) - MONITORED_JOBS)]:
            self.recent.remove(progress)
        error = await self._work(job)
        if not isinstance(error, CannotGoOn):
            complaints = await self._keep_report_and_trace(job)
            # A script leaves nothing else here, whereas a training job still has its result.
            if complaints and not error and job.status.kind == "script":
                error = PodError(Code.INTERNAL, " ".join(complaints))
        if job.status.cancelling:
            self._end(job, "cancelled")
        elif isinstance(error, CannotGoOn):
            self._hold(job, str(error))
        elif error and job.stopping.is_set():  # The pod is ending.
            if not isinstance(error, Stopped):
                job.note(PodError.wrap(error, "to save the job").message)
            job.status.state = "queued"
            job.publish()
        elif error:
            self._end(job, "failed", PodError.wrap(error, "to run the job").message)
        else:
            self._end(job, "succeeded")

    async def _work(self, job: Job) -> BaseException | None:
        work = asyncio.ensure_future(job.work(job))
        stopping = asyncio.ensure_future(job.stopping.wait())
        await asyncio.wait([work, stopping], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([work], timeout=SAVE_SECONDS)
        for task in (work, stopping):
            task.cancel()
        await asyncio.wait([work])
        if work.cancelled():
            message = f"The job did not stop and save a checkpoint in {SAVE_SECONDS} s."
            return PodError(Code.DEADLINE_EXCEEDED, message)
        return work.exception()

    async def _keep_report_and_trace(self, job: Job) -> list[str]:
        """Returns what went wrong, which it also notes."""
        complaints: list[str] = []
        if job.is_recovered and not job.has_stepped:
            return complaints  # Those from its earlier pod say more.
        with contained("to make the job's report", complaints.append):
            await job.update_report()
        with contained("to store the job's trace", complaints.append):
            trace = job.recorder.to_trace()
            with contextlib.suppress(OSError):
                job.files.save_trace(trace)
        for complaint in complaints:
            job.note(complaint)
        return complaints

    def _end(self, job: Job, state: str, error: str = "") -> None:
        job.status.state, job.status.ended_at = state, time.time()
        job.status.error, job.status.cancelling = channels.fit_error(error), False
        self.jobs.pop(job.status.id, None)
        self._has_changed.set()  # It may have had a claim on chips.
        job.publish()
        # The record goes first, or a crash would leave a job without inputs. On a full disk,
        # deleting those may make room for it.
        with contained("to delete a job's inputs"):
            if not self.store.try_to_flush():
                job.files.mark_ended(state)
            if self.store.try_to_flush():
                job.files.delete_inputs()
