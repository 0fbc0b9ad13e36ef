"""The Pod API, which the SDK and the command line call."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.ir import layouts
from pod_controller.fleet.faults import FaultInjector
from pod_controller.fleet.fleet import Fleet
from pod_controller.jobs import strategies
from pod_controller.jobs.files import JobFiles
from pod_controller.jobs.job import Job, has_ended
from pod_controller.jobs.queue import Queue
from pod_controller.monitoring.snapshot import Monitor
from pod_controller.reporting.recorder import Recorder, alone
from pod_controller.runtime.runtime import Runtime
from pod_controller.runtime.tenants import Tenants
from pod_proto import channels, compiler_pb2, pod_pb2, pod_pb2_grpc, report
from pod_proto.job_pb2 import JobStatus
from pod_proto.pod_pb2 import Empty, JobName
from pod_proto.program_pb2 import Callback
from pod_proto.settings import Settings

Context = grpc.aio.ServicerContext[Any, Any]


def _pieces(content: bytes) -> Iterator[pod_pb2.Piece]:
    for start in range(0, len(content), channels.PIECE_BYTES):
        yield pod_pb2.Piece(data=content[start : start + channels.PIECE_BYTES])


class EstimatingService(pod_pb2_grpc.PodServicer):
    """What a controller without chips can answer."""

    def __init__(self, runtime: Runtime, recorder: Recorder, tenants: Tenants, token: str) -> None:
        """`recorder` listens to the clients that are not jobs."""
        self._runtime = runtime
        self._recorder = recorder
        self._tenants = tenants
        self._token = token

    @contextlib.asynccontextmanager
    async def _answering(self, context: Context) -> AsyncIterator[None]:
        """Around every call: it checks the token, and passes errors on."""
        if not channels.is_authorized(context.invocation_metadata(), self._token):
            await context.abort(Code.UNAUTHENTICATED, channels.WRONG_TOKEN)
        try:
            yield
        except Exception as cause:
            error = PodError.wrap(cause, "to answer a call")
            await context.abort(error.code, channels.fit_error(error.message))

    async def GetStatus(
        self, request: pod_pb2.StatusRequest, context: Context
    ) -> pod_pb2.PodStatus:
        async with self._answering(context):
            return pod_pb2.PodStatus(
                chips=await self._runtime.engine.probe(),
                sessions_opened=self._tenants.sessions_opened,
                slice=self._runtime.engine.slice.to_json(),
            )

    async def GetMemory(
        self, request: pod_pb2.MemoryRequest, context: Context
    ) -> pod_pb2.DeviceMemory:
        async with self._answering(context):
            accounts = self._tenants.runtime_of(request.job).hbm
            if not 0 <= request.device < (count := len(accounts)):
                message = f"There is no device {request.device}: this pod has 0 to {count - 1}."
                raise PodError(Code.INVALID_ARGUMENT, message)
            return accounts[request.device].to_proto()

    async def GetReport(self, request: pod_pb2.ReportRequest, context: Context) -> pod_pb2.Report:
        async with self._answering(context):
            await self._settle()
            return pod_pb2.Report(json=report.to_json(self._recorder.to_report()))

    async def GetTrace(
        self, request: pod_pb2.ReportRequest, context: Context
    ) -> AsyncIterator[pod_pb2.Piece]:
        async with self._answering(context):
            for piece in _pieces(await self._trace(request.job)):
                yield piece

    async def _trace(self, job: str) -> bytes:
        await self._settle()
        return self._recorder.to_trace()

    async def _settle(self) -> None:
        await self._runtime.engine.settle()
        await self._recorder.settle()

    async def Estimate(
        self, request: compiler_pb2.CompileRequest, context: Context
    ) -> pod_pb2.Report:
        async with self._answering(context):
            executable = await self._runtime.load(request)
            with layouts.tiling_of(slice_ := Slice.from_json(request.slice)):
                estimate = alone(executable, slice_)
            return pod_pb2.Report(
                json=report.to_json(estimate.to_report()), trace=estimate.to_trace()
            )

    async def ServeCallbacks(
        self, request_iterator: AsyncIterator[Callback], context: Context
    ) -> AsyncIterator[Callback]:
        async with self._answering(context):
            callbacks = self._tenants.callbacks((await anext(request_iterator)).client)
            async for call in callbacks.serve(request_iterator):
                yield call

    async def Plan(self, request: pod_pb2.PlanRequest, context: Context) -> pod_pb2.Report:
        async with self._answering(context):
            slice_, compiler = Slice.from_json(request.slice), self._runtime.compiler
            trials = await strategies.search(request.spec, request.module, slice_, compiler)
            rows = [{"mesh": x.mesh, "report": x.estimate} for x in trials if x.estimate]
            if not rows:
                raise strategies.why_none(trials, slice_)
            return pod_pb2.Report(json=report.to_json(rows))


class PodService(EstimatingService):
    def __init__(
        self,
        runtime: Runtime,
        recorder: Recorder,
        tenants: Tenants,
        token: str,
        fleet: Fleet,
        faults: FaultInjector,
        queue: Queue,
        monitor: Monitor,
        settings: Settings,
    ) -> None:
        super().__init__(runtime, recorder, tenants, token)
        self.is_shutting_down = asyncio.Event()
        self.has_closed = asyncio.Event()  # Its jobs are stored.
        self.ports = pod_pb2.Ports()
        self._fleet = fleet
        self._faults = faults
        self._queue = queue
        self._monitor = monitor
        self._settings = settings

    async def GetStatus(
        self, request: pod_pb2.StatusRequest, context: Context
    ) -> pod_pb2.PodStatus:
        status = await super().GetStatus(request, context)
        status.replacements.extend(self._fleet.replacements)
        status.chip_addresses.extend(chip.address for chip in self._fleet.chips)
        status.waiting_faults.extend(self._faults.waiting)
        status.state_folder = str(self._queue.store.folder)
        return status

    async def GetReport(self, request: pod_pb2.ReportRequest, context: Context) -> pod_pb2.Report:
        if not request.job:
            return await super().GetReport(request, context)
        async with self._answering(context):
            if job := self._queue.jobs.get(request.job):
                await job.update_report()
            nothing = Recorder(self._runtime.slice).to_report()
            return pod_pb2.Report(
                json=self._queue.record(request.job).report or report.to_json(nothing)
            )

    async def Submit(
        self, request_iterator: AsyncIterator[pod_pb2.Submission], context: Context
    ) -> JobStatus:
        async with self._answering(context):
            messages = aiter(request_iterator)
            first = await anext(messages, pod_pb2.Submission())
            pieces = (message.data async for message in messages)
            return await self._queue.submit(first.spec, first.module, pieces)

    async def RunScript(
        self, request_iterator: AsyncIterator[pod_pb2.ScriptEvent], context: Context
    ) -> AsyncIterator[JobStatus]:
        async with self._answering(context):
            events = aiter(request_iterator)
            first = await anext(events, pod_pb2.ScriptEvent())
            exit_event = asyncio.ensure_future(anext(events, None))

            async def work(job: Job) -> None:
                with self._tenants.admitting(job.status.id, job.runtime, job.note):
                    async with job.interruptible():
                        await asyncio.wait([exit_event])
                if exit_event.cancelled() or not (event := exit_event.result()):
                    job.status.cancelling = True  # Its command has gone.
                elif event.exit_status:
                    message = f"The script exited with status {event.exit_status}."
                    raise PodError(Code.ABORTED, message)

            job = self._queue.add_script(first.name, first.slice, work)
            try:
                while not has_ended(job.status):
                    self._queue.require_open(job.status.id)
                    changed = job.changed
                    yield job.status
                    await changed.wait()
                yield job.status
            finally:
                exit_event.cancel()
                self._queue.cancel(job)

    async def ListJobs(self, request: Empty, context: Context) -> pod_pb2.JobList:
        async with self._answering(context):
            return pod_pb2.JobList(jobs=map(self._queue.explained, self._queue.store.statuses()))

    async def GetJob(self, request: JobName, context: Context) -> JobStatus:
        async with self._answering(context):
            return self._status(request.id)

    def _status(self, job: str) -> JobStatus:
        status = self._queue.explained(self._queue.record(job).status)
        status.checkpoints.extend(map(str, JobFiles(self._queue.store.folder, job).checkpoints()))
        return status

    async def WatchJob(
        self, request: pod_pb2.Watch, context: Context
    ) -> AsyncIterator[pod_pb2.Updates]:
        async with self._answering(context):
            async for updates in self._queue.watch(request.id, request.after_step):
                yield updates

    async def CancelJob(self, request: JobName, context: Context) -> JobStatus:
        async with self._answering(context):
            if job := self._queue.jobs.get(request.id):
                self._queue.cancel(job)
                while not has_ended(job.status):
                    await job.changed.wait()
            return self._status(request.id)

    async def DeleteJob(self, request: JobName, context: Context) -> Empty:
        async with self._answering(context):
            await self._queue.delete(request.id)
            return Empty()

    async def ReadCheckpoint(
        self, request: JobName, context: Context
    ) -> AsyncIterator[pod_pb2.Piece]:
        async with self._answering(context):
            for piece in _pieces(await self._queue.newest_checkpoint(request.id)):
                yield piece

    async def _trace(self, job: str) -> bytes:
        return await (self._queue.trace(job) if job else super()._trace(job))

    async def GetSnapshot(self, request: Empty, context: Context) -> pod_pb2.Report:
        async with self._answering(context):
            return pod_pb2.Report(json=json.dumps(self._monitor.snapshot()))

    async def GetPorts(self, request: Empty, context: Context) -> pod_pb2.Ports:
        async with self._answering(context):
            return self.ports

    async def InjectFault(self, request: pod_pb2.Fault, context: Context) -> Empty:
        async with self._answering(context):
            await self._faults.inject(request)
            return Empty()

    async def ShutDown(self, request: Empty, context: Context) -> pod_pb2.JobList:
        async with self._answering(context):
            if self._settings.for_script:
                raise PodError(Code.FAILED_PRECONDITION, channels.BELONGS_TO_SCRIPT)
            self.is_shutting_down.set()  # The pod ends even if this caller leaves.
            await self.has_closed.wait()
            return pod_pb2.JobList(jobs=map(self._status, self._queue.jobs))
