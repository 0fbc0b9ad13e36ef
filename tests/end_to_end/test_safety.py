"""A pod keeps to this machine and to its owner, and leaves nothing behind."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import grpc
import jax
import numpy as np
import psutil
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from helpers import (
    PODSIM,
    chip_process,
    eventually,
    is_alive,
    make_mesh,
    put,
    write_script,
)
from pod_proto import (
    channels,
    chip_pb2,
    chip_pb2_grpc,
    ifrt_pb2,
    ifrt_pb2_grpc,
    pjrt_pb2,
    pod_pb2,
)
from safety import LOOPBACK, contacts_beyond_loopback, killed_afterwards, listening


def refusal(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code()


@pytest.mark.parametrize("metadata", [(), channels.credentials("wrong")], ids=["none", "wrong"])
def test_the_pod_api_and_chips_need_the_token(pod, metadata):
    options, denied = {"metadata": metadata, "timeout": 10}, grpc.StatusCode.UNAUTHENTICATED
    with grpc.insecure_channel(pod.address, channels.OPTIONS) as channel:
        services = [x for y in (pod_pb2, pjrt_pb2) for x in y.DESCRIPTOR.services_by_name.values()]
        for method in (method for service in services for method in service.methods):
            call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
            assert refusal(lambda call=call: list(call(iter([b""]), **options))) == denied

    def answers(port):
        with grpc.insecure_channel(f"127.0.0.1:{port}", channels.OPTIONS) as channel:
            control = chip_pb2_grpc.ChipStub(channel).Control
            carry = channel.stream_unary("/podsim.Link/Carry")
            return (
                refusal(lambda: next(control(iter([chip_pb2.Command(probe={})]), **options))),
                refusal(lambda: carry(iter([]), **options)),
            )

    # The other port of a chip's process is Ray's, which has neither method.
    ports = [address.port for address in listening(chip_process(pod, 0))]
    assert (denied, denied) in map(answers, ports)


def test_health_and_reflection_are_open(pod):
    with grpc.insecure_channel(pod.address, channels.OPTIONS) as channel:
        for service in ("", "podsim.Pod"):
            request = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(channel).Check(request)
            assert reply.status == reply.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"podsim.Pod", "grpc.health.v1.Health"} <= set(database.get_services())
        assert "Submit" in DescriptorPool(database).FindServiceByName("podsim.Pod").methods_by_name


def test_the_backend_needs_the_token_or_a_live_session(pod):
    with grpc.insecure_channel(pod.address, channels.OPTIONS) as channel:
        backend = ifrt_pb2_grpc.GrpcIfrtServiceStub(channel)
        assert backend.GetVersion(ifrt_pb2.VersionRange()).version.protocol == 25

        def start_session(token):
            header = ifrt_pb2.SessionHeader(attributes={"entries": {"token": {"text": token}}})
            metadata = [("ifrt-proxy-grpc-ifrt-session-metadata-bin", header.SerializeToString())]
            (reply,) = backend.IfrtSession(iter([ifrt_pb2.Request(init={})]), metadata=metadata)
            return reply

        refused = start_session(b"wrong")
        assert (refused.header.status.code, refused.HasField("init")) == (16, False)
        ended = start_session(pod._controller.token.encode()).init.session
        assert ended > 2**32  # Random, not counted.

        name = ifrt_pb2.HostBufferName(session=ended, handle=1)
        header = [("ifrt-proxy-grpc-host-buffer-store-metadata-bin", name.SerializeToString())]
        for call in (
            lambda: backend.HostBufferStore(iter([]), metadata=header),
            lambda: next(backend.HostBufferLookup(name)),
            lambda: backend.HostBufferDelete(name),
        ):
            assert refusal(call) == grpc.StatusCode.UNAUTHENTICATED


def test_jax_with_a_wrong_token_is_told_so(pod):
    environment = os.environ | {"PODSIM_ADDRESS": pod.address, "PODSIM_TOKEN": "wrong"}
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    assert (
        "refused the token"
        in subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    )


def test_only_the_owner_can_read_the_token(pod):
    folder = pod._controller.folder
    assert stat.S_IMODE((folder / "token").stat().st_mode) == 0o600
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for process in psutil.Process(pod._controller.process.pid).children(recursive=True):
        assert pod._controller.token not in " ".join(process.cmdline())


def test_a_pod_listens_on_loopback_only(pod):
    family = psutil.Process(pod._controller.process.pid).children(recursive=True)
    addresses = [address.ip for process in family for address in listening(process)]
    assert len(addresses) > 8
    assert all(map(LOOPBACK.fullmatch, addresses)), addresses


def test_ray_starts_no_helper_that_a_pod_has_no_use_for(pod):
    family = psutil.Process(pod._controller.process.pid).children(recursive=True)
    words = [word for process in family if is_alive(process) for word in process.cmdline()[:3]]
    assert any("raylet" in word for word in words)
    assert [x for x in words if x.endswith(("monitor.py", "dashboard.py", "agent.py"))] == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the nursery")
def test_chips_are_forks_of_one_process(pod):
    chips = [psutil.Process(chip.process_id) for chip in pod._client.status().chips]
    (nursery,) = {chip.parent() for chip in chips}
    assert "pod_controller.fleet.nursery" in nursery.cmdline()


def test_two_pods_at_once(pod, small_pod):
    assert pod.address != small_pod.address
    for each, kind in ((pod, "TPU v5 lite"), (small_pod, "TPU v3")):
        each.attach()
        assert jax.devices()[0].device_kind == kind
        assert float(put(np.ones(8, np.float32), make_mesh(a=8), "a").sum()) == 8


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [(), ("--processes", "2")], ids=["one process", "two"])
def test_a_pod_contacts_nothing_beyond_loopback(tmp_path, hosts):
    script = write_script(
        tmp_path,
        """
        import time, jax
        jax.distributed.initialize()
        ones = jax.numpy.ones(jax.local_device_count())
        print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(ones).tolist()[0])
        time.sleep(5)  # Ray's helpers start their own business a little later.
        """,
    )
    output, contacts = contacts_beyond_loopback(tmp_path, "--slice", "v5e:2x1", *hosts, script)
    assert (output.count("2.0\n"), contacts) == (2 if hosts else 1, [])


def kill_member(family, module):
    next(process for process in family if module in process.cmdline()).kill()


ENDINGS = {
    "exit": (lambda command, family: command.stdin.close(), 0),
    "Ctrl-C": (lambda command, family: os.killpg(command.pid, signal.SIGINT), 130),
    "SIGTERM": (lambda command, family: command.terminate(), 143),
    "SIGKILL": (lambda command, family: command.kill(), -9),
    "controller killed": (
        lambda command, family: kill_member(family, "pod_controller.server.main"),
        None,
    ),
    "its parent killed": (lambda command, family: kill_member(family, "pod_controller"), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_left_behind(tmp_path, ending):
    script = write_script(
        tmp_path, "import sys, jax; print(jax.numpy.ones(2).sum(), flush=True); sys.stdin.read()"
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs pass on "ignore".
    shared_memory = set(Path("/dev/shm").glob("*"))
    arguments = [*PODSIM, "run", "--slice", "v5e-1", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(arguments, start_new_session=True, **pipes) as command:
        assert command.stdout.readline() == b"2.0\n"
        family = psutil.Process(command.pid).children(recursive=True)
        (folder,) = {
            Path(each.cmdline()[-1])
            for each in family
            if "pod_controller.server.main" in each.cmdline()
        }
        end, status = ENDINGS[ending]
        if status is None:  # The script goes on until it next uses the pod.
            family = [each for each in family if script not in each.cmdline()]
        assert len(family) > 5
        assert folder.exists()
        end(command, family)
        with killed_afterwards(family):
            eventually(lambda: not any(map(is_alive, family)) and not folder.exists(), seconds=10)
    assert status in (command.returncode, None)
    assert set(Path("/dev/shm").glob("*")) <= shared_memory


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGKILL"])
def test_hosts_listen_on_loopback_alone_and_are_not_left_behind(tmp_path, ending):
    script = write_script(
        tmp_path,
        """
        import jax
        jax.distributed.initialize()
        print(jax.numpy.ones(2).sum())
        while True:
            jax.numpy.ones(2).sum().block_until_ready()
        """,
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)
    arguments = [*PODSIM, "run", "--slice", "v5e:2x1", "--processes", "2", script]
    with subprocess.Popen(arguments, start_new_session=True, stdout=subprocess.PIPE) as command:
        assert all(command.stdout.readline().endswith(b"] 2.0\n") for _ in range(2))
        family = psutil.Process(command.pid).children(recursive=True)
        end, status = ENDINGS[ending]
        with killed_afterwards(family):
            addresses = [address.ip for process in family for address in listening(process)]
            assert all(map(LOOPBACK.fullmatch, addresses)), addresses
            end(command, family)
            eventually(lambda: not any(map(is_alive, family)), seconds=10)
    assert command.returncode == status
