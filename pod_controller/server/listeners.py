"""The controller's ports, and what it serves on each."""

import contextlib
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from chip_worker.errors import Code, PodError
from pod_controller.backends.ifrt.service import IfrtService
from pod_controller.backends.pjrt.service import PjrtService
from pod_controller.monitoring import prometheus, tpu_info
from pod_controller.monitoring.snapshot import Monitor
from pod_controller.runtime.tenants import Tenants
from pod_controller.server import certificate
from pod_proto import (
    channels,
    ifrt_pb2,
    ifrt_pb2_grpc,
    pjrt_pb2,
    pjrt_pb2_grpc,
    pod_pb2,
    pod_pb2_grpc,
)
from pod_proto.security import Secrets
from pod_proto.settings import Settings

_USUAL_METRICS_PORT = 9464
_USUAL_TPU_INFO_PORT = 8431

# JAX sends each shard of each array as a call of its own, and does not retry a refused one.
_SERVER_OPTIONS = (
    *channels.OPTIONS,
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
)


def _socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")


def require_free_ports(settings: Settings) -> None:
    """Better now than after the user has waited for the chips."""
    host = settings.host
    with contextlib.ExitStack() as held:
        for port in (settings.port, settings.metrics_port or 0, settings.tpu_info_port or 0):
            try:
                held.enter_context(_socket(host, port))
            except (OSError, TypeError) as error:
                raise PodError(
                    Code.FAILED_PRECONDITION,
                    f"Cannot listen on {channels.join_address(host, port)}: {error}. "
                    "Choose another host or port.",
                ) from None


async def grpc_server(
    settings: Settings, secrets: Secrets, service: pod_pb2_grpc.PodServicer, tenants: Tenants
) -> tuple[grpc.aio.Server, int]:
    """Call it after Ray has started: that forks, which can deadlock once gRPC has its threads."""
    server, checks = grpc.aio.server(options=_SERVER_OPTIONS), health.aio.HealthServicer()
    ifrt_pb2_grpc.add_GrpcIfrtServiceServicer_to_server(IfrtService(tenants), server)
    pjrt_pb2_grpc.add_ProcessesServicer_to_server(PjrtService(tenants), server)
    pod_pb2_grpc.add_PodServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    files = (pod_pb2.DESCRIPTOR, ifrt_pb2.DESCRIPTOR, pjrt_pb2.DESCRIPTOR, health_pb2.DESCRIPTOR)
    names = [each.full_name for file in files for each in file.services_by_name.values()]
    reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], server)
    for name in ("", *names):
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    return server, secrets.listen(server, channels.join_address(settings.host, settings.port))


async def serve_monitors(
    settings: Settings, server: grpc.aio.Server, port: int, monitor: Monitor, identity: Path | None
) -> pod_pb2.Ports:
    """tpu-info's service is on `server`, which can listen on a second port for it.

    `identity` is the file of the key and certificate, if the pod speaks TLS. tpu-info cannot, and
    is then served on loopback.
    """
    tls = certificate.server_context(identity) if identity else None

    async def for_metrics(wanted: int) -> int:
        listener = _socket(settings.host, wanted)
        await prometheus.serve(monitor, listener, tls)
        return int(listener.getsockname()[1])

    async def for_tpu_info(wanted: int) -> int:
        address = channels.join_address(channels.LOOPBACK if tls else settings.host, wanted)
        return server.add_insecure_port(address) if wanted or tls else port

    server.add_generic_rpc_handlers([tpu_info.handler(monitor)])
    return pod_pb2.Ports(
        metrics=await _listen(for_metrics, settings.metrics_port, _USUAL_METRICS_PORT),
        tpu_info=await _listen(for_tpu_info, settings.tpu_info_port, _USUAL_TPU_INFO_PORT),
    )


async def _listen(bind: Callable[[int], Awaitable[int]], wanted: int | None, usual: int) -> int:
    if wanted is None:
        with contextlib.suppress(OSError, RuntimeError):  # Another pod has it.
            return await bind(usual)
    return await bind(wanted or 0)
