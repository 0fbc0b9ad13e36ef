"""The Pod API, which the SDK and the command line call."""

from typing import Any

import grpc

from pod_controller.backend.service import BackendService
from pod_controller.runtime.runtime import Runtime
from pod_proto import channels, pod_pb2, pod_pb2_grpc

Context = grpc.aio.ServicerContext[Any, Any]


class PodService(pod_pb2_grpc.PodServicer):
    def __init__(self, runtime: Runtime, backend: BackendService, token: str) -> None:
        self._runtime = runtime
        self._backend = backend
        self._token = token

    async def GetStatus(
        self, request: pod_pb2.StatusRequest, context: Context
    ) -> pod_pb2.PodStatus:
        await self._authorize(context)
        chips = await self._runtime.probe()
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

    async def _authorize(self, context: Context) -> None:
        if not channels.is_authorized(context.invocation_metadata(), self._token):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, channels.WRONG_TOKEN)
