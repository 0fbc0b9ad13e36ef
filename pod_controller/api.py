"""The Pod API, which the SDK and the command line call."""

import json
from typing import Any

import grpc

from chip_worker import encoding
from chip_worker.errors import PodError
from chip_worker.hardware import Slice
from chip_worker.hbm import Hbm
from pod_controller.backend.service import BackendService
from pod_controller.compiler.process import Compiler
from pod_controller.report import Recorder
from pod_controller.runtime import shards
from pod_controller.runtime.runtime import Runtime
from pod_proto import channels, compiler_pb2, pod_pb2, pod_pb2_grpc

Context = grpc.aio.ServicerContext[Any, Any]


class PodService(pod_pb2_grpc.PodServicer):
    def __init__(
        self, runtime: Runtime, backend: BackendService, compiler: Compiler, token: str
    ) -> None:
        self._runtime = runtime
        self._backend = backend
        self._compiler = compiler
        self._token = token

    async def GetStatus(
        self, request: pod_pb2.StatusRequest, context: Context
    ) -> pod_pb2.PodStatus:
        await self._authorize(context)
        chips = await self._runtime.engine.probe()
        return pod_pb2.PodStatus(chips=chips, sessions_opened=self._backend.sessions_opened)

    async def GetMemory(
        self, request: pod_pb2.MemoryRequest, context: Context
    ) -> pod_pb2.DeviceMemory:
        await self._authorize(context)
        count = self._runtime.pod.devices
        if not 0 <= request.device < count:
            message = f"There is no device {request.device}: this pod has 0 to {count - 1}."
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)
        hbm = self._runtime.hbm[request.device]
        return pod_pb2.DeviceMemory(
            used_bytes=hbm.used,
            peak_bytes=hbm.peak,
            limit_bytes=hbm.capacity,
            allocations=hbm.allocations,
            largest_allocation_bytes=hbm.largest_allocation,
        )

    async def GetReport(self, request: pod_pb2.ReportRequest, context: Context) -> pod_pb2.Report:
        await self._authorize(context)
        return pod_pb2.Report(json=json.dumps(self._runtime.recorder.to_dict()))

    async def Estimate(
        self, request: compiler_pb2.CompileRequest, context: Context
    ) -> pod_pb2.Report:
        await self._authorize(context)
        try:
            compiled = await self._compiler.compile(request)
        except PodError as error:
            await context.abort(error.code, error.message)
        recorder = _alone(
            shards.Executable(compiled, request.devices), Slice.from_json(request.slice)
        )
        return pod_pb2.Report(json=json.dumps(recorder.to_dict()))

    async def _authorize(self, context: Context) -> None:
        if not channels.is_authorized(context.invocation_metadata(), self._token):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, channels.WRONG_TOKEN)


def _alone(executable: shards.Executable, pod: Slice) -> Recorder:
    """The account of one execution, on devices that hold nothing but its arguments."""
    compiled, recorder = executable.compiled, Recorder(pod)
    hbm = Hbm(executable.devices[0], pod.chip.hbm_bytes)
    for at, port in enumerate(compiled.parameters):
        value = encoding.decode_type(port.shard)
        hbm.allocate(shards.resident(value, port.memory_kind, f"argument {at}"))
    record = recorder.record(executable.fingerprint, compiled)
    record.note_need(compiled.memory.peak_bytes)
    record.note_execution()
    purpose, growth = f"the program {compiled.name}", compiled.memory.peak_bytes - hbm.used
    if error := hbm.overflow(growth, purpose, executable.temporaries):
        recorder.note_overflow(purpose, error.message, executable.temporaries)
    return recorder
