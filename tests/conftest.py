"""Pods take seconds to start, so tests share them, and attach the one that they ask for."""

import contextlib

import jax
import pytest

import podsim
from pod_controller.compiler import process

jax.config.update("jax_num_cpu_devices", 8)  # For references that need a mesh.

# Some tests partition in this process, where each reference compiled for the CPU counts as well.
process.MOST_PROGRAMS = 8192


@pytest.fixture(scope="session")
def pods():
    running = {}
    with contextlib.ExitStack() as stack:

        def get(name, **options):
            if name not in running:
                running[name] = stack.enter_context(podsim.launch(name, **options))
            return running[name]

        yield get


@pytest.fixture
def service(pods):
    return pods("v5e-8+wrap")


@pytest.fixture
def pod(service):
    return service.attach()


@pytest.fixture(scope="session")
def small_chip(tmp_path_factory):
    path = tmp_path_factory.mktemp("chip") / "small.toml"
    path.write_text("hbm_gib = 0.125\nvmem_mib = 0.25\n")
    return path


@pytest.fixture
def small_service(pods, small_chip):
    """Four chips without wraparound, of two devices that have 64 MiB of HBM and 256 KiB of VMEM."""
    return pods("v3-8", chip=small_chip, transport="grpc")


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
