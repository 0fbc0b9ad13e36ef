"""Calls to a controller's Pod API."""

from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from pod_proto import channels, pod_pb2, pod_pb2_grpc
from podsim._errors import PodsimError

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

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Callable[..., Reply], request: Any) -> Reply:
        try:
            metadata = channels.credentials(self.token)
            return method(request, metadata=metadata, timeout=_DEADLINE_SECONDS)
        except grpc.RpcError as error:
            raise PodsimError(
                f"The pod at {self.address} failed a call: {error.details()}"
            ) from None
