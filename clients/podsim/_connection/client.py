"""Calls to a controller's Pod API."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from pod_proto import channels, compiler_pb2, pjrt_pb2_grpc, pod_pb2, pod_pb2_grpc
from pod_proto.security import Secrets
from podsim import _environment
from podsim._connection import folders
from podsim._errors import PodsimError, Unreachable
from podsim._report import Report

_DEADLINE_SECONDS = 30

_OPTIONS = (
    *channels.OPTIONS,
    ("grpc.max_reconnect_backoff_ms", 1000),  # So that a pod that comes back is soon noticed.
    ("grpc.keepalive_time_ms", 30_000),  # Or a watcher would wait for ever on a host that has gone.
)

Reply = TypeVar("Reply")


class Client:
    def __init__(self, address: str, token: str, *, may_return: bool = False) -> None:
        """A pod `may_return` if somebody else runs it, and could start it again."""
        self.address = address
        self.token = token
        self.may_return = may_return
        self._folder = folders.folder_of(address) if may_return else None
        self.certificate = folders.find_certificate(address)
        self._channel = Secrets(token, self.certificate).channel(address, _OPTIONS)
        self._may_need_certificate = bool(self.certificate) or not folders.folder_of(address)
        self._is_closed = False
        self.stub = pod_pb2_grpc.PodStub(self._channel)
        self.processes = pjrt_pb2_grpc.ProcessesStub(self._channel)

    def status(self) -> pod_pb2.PodStatus:
        return self.call(self.stub.GetStatus, pod_pb2.StatusRequest())

    def memory(self, device: int) -> pod_pb2.DeviceMemory:
        """In a script that has a turn, devices have the numbers of its own slice."""
        request = pod_pb2.MemoryRequest(device=device, job=_environment.job_at(self.address))
        return self.call(self.stub.GetMemory, request)

    def report(self, job: str = "") -> Report:
        # It may have to wait for the compiler, which has its own deadline and says more then.
        reply = self.call(self.stub.GetReport, pod_pb2.ReportRequest(job=job), None)
        return Report._from_dict(json.loads(reply.json))

    def trace(self, job: str = "") -> bytes:
        pieces = self.stream(self.stub.GetTrace, pod_pb2.ReportRequest(job=job))
        return b"".join(piece.data for piece in pieces)

    def metrics_url(self) -> str:
        port = self.call(self.stub.GetPorts, pod_pb2.Empty()).metrics
        return f"{'https' if self.certificate else 'http'}://{self._host}:{port}/metrics"

    def tpu_info_address(self) -> str:
        """With TLS, it is served only on the pod's own machine."""
        port = self.call(self.stub.GetPorts, pod_pb2.Empty()).tpu_info
        return f"{channels.LOOPBACK if self.certificate else self._host}:{port}"

    @property
    def _host(self) -> str:
        return self.address.rpartition(":")[0]

    def estimate(self, request: compiler_pb2.CompileRequest) -> Report:
        report, trace = self.estimate_with_trace(request)
        return report._with_trace(trace)

    def estimate_with_trace(self, request: compiler_pb2.CompileRequest) -> tuple[Report, bytes]:
        reply = self.call(self.stub.Estimate, request, None)
        return Report._from_dict(json.loads(reply.json)), reply.trace

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()

    def call(
        self, method: Callable[..., Reply], request: Any, seconds: float | None = _DEADLINE_SECONDS
    ) -> Reply:
        with self._explaining():
            return method(request, metadata=self._credentials(), timeout=seconds)

    def stream(self, method: Callable[..., Iterator[Reply]], request: Any) -> Iterator[Reply]:
        with self._explaining():
            replies: Any = method(request, metadata=self._credentials())
            try:
                yield from replies
            finally:
                replies.cancel()

    def wait_for_return(self, seconds: float) -> bool:
        """Whether a pod answers at this address again."""
        deadline = time.monotonic() + seconds
        while not self._is_closed and time.monotonic() < deadline:
            time.sleep(0.5)
            with contextlib.suppress(PodsimError):
                self.memory(0)
                return True
        return False

    def _credentials(self) -> tuple[tuple[str, str], ...]:
        """A pod that is started again has a new folder, and a new token in it."""
        is_gone = self._folder and not self._folder.exists()
        if is_gone and (folder := folders.folder_of(self.address)):
            self._folder, self.token = folder, folders.find_token(self.address)
        return channels.credentials(self.token)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        closed = PodsimError("This pod has been closed. Use podsim.launch or podsim.connect.")
        if self._is_closed:
            raise closed
        try:
            yield
        except grpc.RpcError as error:
            if self._is_closed:
                raise closed from None
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise PodsimError(error.details()) from None
            message = f"The pod at {self.address} failed a call: {error.details()}"
            if self._may_need_certificate:
                message += f". If it is up, check {folders.CERTIFICATE_VARIABLE} against its own."
            raise Unreachable(message) from None
