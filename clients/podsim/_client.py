"""Calls to a controller's Pod API."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from pod_proto import channels, compiler_pb2, pod_pb2, pod_pb2_grpc
from podsim._errors import PodsimError
from podsim._report import Report

_DEADLINE_SECONDS = 30

Reply = TypeVar("Reply")


class Client:
    def __init__(self, address: str, token: str) -> None:
        self.address = address
        self.token = token
        self._channel = grpc.insecure_channel(address, channels.OPTIONS)
        self._stub = pod_pb2_grpc.PodStub(self._channel)

    def status(self) -> pod_pb2.PodStatus:
        return self._call(self._stub.GetStatus, pod_pb2.StatusRequest())

    def memory(self, device: int) -> pod_pb2.DeviceMemory:
        return self._call(self._stub.GetMemory, pod_pb2.MemoryRequest(device=device))

    def report(self) -> Report:
        reply = self._call(self._stub.GetReport, pod_pb2.ReportRequest())
        return Report._from_dict(json.loads(reply.json))

    def estimate(self, request: compiler_pb2.CompileRequest) -> Report:
        # The controller has its own deadline for compiling, and says more when that passes.
        reply = self._call(self._stub.Estimate, request, 60 * _DEADLINE_SECONDS)
        return Report._from_dict(json.loads(reply.json))

    def close(self) -> None:
        self._channel.close()

    def _call(
        self, method: Callable[..., Reply], request: Any, seconds: float = _DEADLINE_SECONDS
    ) -> Reply:
        try:
            metadata = channels.credentials(self.token)
            return method(request, metadata=metadata, timeout=seconds)
        except grpc.RpcError as error:
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise PodsimError(error.details()) from None
            raise PodsimError(
                f"The pod at {self.address} failed a call: {error.details()}"
            ) from None
