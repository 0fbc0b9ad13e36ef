"""Pods take seconds to start, so tests share them, and attach the one that they ask for."""

import contextlib
import os
import random
from unittest import mock

import jax
import pytest

import podsim
from pod_controller.compiler import process
from pod_proto import pod_pb2

jax.config.update("jax_num_cpu_devices", 8)  # For references that need a mesh.
# References are small, so optimising them would take far longer than running them.
jax.config.update("jax_disable_most_optimizations", True)

# Some tests partition in this process, where each reference compiled for the CPU counts as well.
process.MOST_PROGRAMS = 8192


# Tests in these mostly wait for jobs, faults and deadlines, so they get a pod and a worker apart.
WAITING = ("tests/jobs/", "tests/monitoring/", "test_failures.py", "test_service_commands.py")


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in a random order")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.shuffle is not None:
        random.Random(config.option.shuffle).shuffle(items)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


def group_of(item):
    """A group runs on one worker, which then starts its pod or makes its references only once."""
    if "pods" not in item.fixturenames:
        return item.path.stem
    if item.path.parent.name == "sparse_cores":  # These have a pod of their own.
        return "sparse_cores"
    is_waiting = any(place in item.nodeid for place in WAITING)
    return "waiting" if is_waiting or "small_service" in item.fixturenames else "computing"


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Pods must not meet the jobs and the compiled programs of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("PODSIM_CACHE_DIR", str(tmp_path_factory.mktemp("programs")))
        yield


@pytest.fixture(scope="session")
def pods():
    running = {}
    with contextlib.ExitStack() as stack:

        def get(name, arithmetic="tpu", **options):
            if (name, arithmetic) not in running:
                with mock.patch.dict(os.environ, PODSIM_ARITHMETIC=arithmetic):
                    running[name, arithmetic] = stack.enter_context(podsim.launch(name, **options))
            return running[name, arithmetic]

        yield get


@contextlib.contextmanager
def borrowed(pod):
    """A job that one test leaves running would add to what the next one counts."""
    yield pod
    client = pod._client
    for status in client.call(client.stub.ListJobs, pod_pb2.Empty()).jobs:
        if status.state in ("queued", "running"):
            pod.job(status.id).cancel()


@pytest.fixture
def service(pods):
    with borrowed(pods("v5e-8+wrap")) as pod:
        yield pod


@pytest.fixture
def pod(service):
    return service.attach()


@pytest.fixture
def ieee_pod(pods):
    """For what a TPU refuses, and where its numbers are not a CPU's."""
    return pods("v5e-1", "ieee").attach()


@pytest.fixture(scope="session")
def small_chip(tmp_path_factory):
    path = tmp_path_factory.mktemp("chip") / "small.toml"
    path.write_text("hbm_gib = 0.125\nvmem_mib = 0.25\n")
    return path


@pytest.fixture(scope="session")
def tiny_cubes(tmp_path_factory):
    """A chip file by which each chip is a cube."""
    path = tmp_path_factory.mktemp("chip") / "cubes.toml"
    path.write_text("cube_side = 1\n")
    return path


@pytest.fixture
def small_service(pods, small_chip):
    """Four chips without wraparound, of two devices that have 64 MiB of HBM and 256 KiB of VMEM."""
    with borrowed(pods("v3-8", chip=small_chip, transport="grpc")) as pod:
        yield pod


@pytest.fixture
def small_pod(small_service):
    return small_service.attach()


@pytest.fixture
def highest():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
