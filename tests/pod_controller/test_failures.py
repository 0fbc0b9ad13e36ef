"""Failures come promptly and say what happened."""

import os
import signal
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax import lax
from jax.errors import JaxRuntimeError

import podsim
from helpers import chip_process, eventually, is_alive, make_mesh, per_device, pod_process, put
from pod_controller.runtime import host


def assert_usable():
    assert float(put(np.ones(8, np.float32), make_mesh(a=jax.device_count()), "a").sum()) == 8


def this_line(function):
    return rf"test_failures\.py:{function.__code__.co_firstlineno + 1}\b"


def test_an_unsupported_op_is_named_with_its_line(pod):
    def transform(x):
        return jax.ffi.ffi_call("my_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    with pytest.raises(JaxRuntimeError, match=f"UNIMPLEMENTED.*my_kernel.*{this_line(transform)}"):
        jax.jit(transform)(jnp.ones(4))
    assert_usable()


def test_what_the_partitioner_would_ask_the_client_is_refused(pod):
    def inspect(x):
        jax.debug.inspect_array_sharding(x, callback=print)
        return x + 1

    with pytest.raises(JaxRuntimeError, match=f"UNIMPLEMENTED.*inspecting.*{this_line(inspect)}"):
        jax.jit(inspect)(put(np.ones(8, np.float32), make_mesh(a=8), "a"))


def test_a_crashed_partitioner_is_reported_and_replaced(pod):
    worker = pod_process(pod, "pod_controller.compiler.worker")
    lowered = jax.jit(lambda x: x * 1234.5).lower(np.ones(3, np.float32))
    worker.suspend()  # So that it dies with the program in hand.
    threading.Timer(0.5, lambda: (worker.send_signal(signal.SIGABRT), worker.resume())).start()
    with pytest.raises(JaxRuntimeError, match=r"partitioner crashed \(SIGABRT\)"):
        lowered.compile()
    assert lowered.compile()(np.ones(3, np.float32)).tolist() == [1234.5] * 3

    worker = pod_process(pod, "pod_controller.compiler.worker")
    worker.kill()  # While it is idle, which nobody need notice.
    eventually(lambda: not worker.is_running())
    assert float(jax.jit(lambda x: x * 77.5)(2.0)) == 155


@pytest.mark.skipif(psutil.virtual_memory().total > 100 * 2**30, reason="this host has the RAM")
def test_an_array_that_fits_hbm_but_not_ram_is_refused(pod):
    sharding = jax.NamedSharding(make_mesh(a=8), jax.P("a"))
    with pytest.raises(JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*RAM.*120\.00 GiB"):
        jax.jit(
            lambda: jnp.ones((8 * 15, 2**14, 2**14)), out_shardings=sharding
        )().block_until_ready()
    assert chip_process(pod, 0).memory_info().rss < 2**30
    assert_usable()


def test_a_slice_that_the_host_cannot_hold_is_refused():
    with pytest.raises(podsim.PodsimError, match=r"RAM to emulate v5e:256x256.*at most \d+ chips"):
        podsim.launch("v5e:256x256")


def test_many_small_arrays_are_refused_too(monkeypatch):
    monkeypatch.setattr(host, "available_bytes", lambda: 0)
    ram = host.Ram()
    assert not all(ram.has_room(2**20) for _ in range(16))


def skips(x):
    return lax.cond(lax.axis_index("a") == 3, lambda: x, lambda: lax.psum(x, "a"))


def spins(x):
    return lax.psum(lax.while_loop(lambda y: lax.axis_index("a") == 3, lambda y: y + 1, x), "a")


def strays(x):
    return lax.pmax(skips(x), "a")


@pytest.mark.parametrize(
    ("function", "doing"),
    [(skips, "finished the program"), (spins, "still in the loop"), (strays, "another collective")],
)
def test_a_chip_that_never_joins_is_named(pod, function, doing):
    compiled = per_device(function, make_mesh(a=8)).lower(np.ones(8, np.float32)).compile()
    started = time.monotonic()
    with pytest.raises(JaxRuntimeError, match=rf"Device 3 \(chip 3 .*all_reduce at .*py:.*{doing}"):
        compiled(np.ones(8, np.float32)).block_until_ready()
    assert time.monotonic() - started < 10
    assert_usable()


@pytest.mark.slow
def test_a_chip_that_computes_for_long_is_waited_for(pod):
    """The others wait for twice the stall limit, and the busy chip gets a sliver of a core."""

    def late(x):
        turns = jnp.where(lax.axis_index("a") == 3, 40, 0)
        square = lax.fori_loop(0, turns, lambda _, y: y @ y, jnp.eye(1024) * x[0])
        return lax.psum(square[0, :1], "a")

    chip = chip_process(pod, 3)
    result = per_device(late, make_mesh(a=8))(np.ones(8, np.float32))
    try:
        for _ in range(10):
            chip.suspend()
            time.sleep(1)
            chip.resume()
            time.sleep(0.02)
    finally:
        chip.resume()
    assert not result.is_ready()
    assert result.tolist() == [8] * 8


@pytest.mark.slow
def test_a_long_loop_with_a_known_end_is_waited_for(pod):
    def late(x):
        turns = jnp.where(lax.axis_index("a") == 0, 100_000, 0)
        return lax.psum(lax.fori_loop(0, turns, lambda _, y: y / 2 + 1, x), "a")

    result = per_device(late, make_mesh(a=2))(np.zeros(2, np.float32))
    eventually(lambda: pod._client.status().chips[1].devices[0].HasField("wait"))
    time.sleep(0.2)
    device = pod._client.status().chips[0].devices[0]
    assert (device.run > 0, device.spins) == (True, 0)
    assert result.tolist() == [2, 2]


def average(x):
    return lax.fori_loop(0, x[0].astype(int), lambda _, y: lax.pmean(y, "a"), x)


@pytest.mark.parametrize(("fault", "cause"), [("kill", "process ended"), ("suspend", "frozen")])
def test_a_lost_chip_is_named_and_replaced(pod, fault, cause):
    mesh, chip = make_mesh(a=8), chip_process(pod, 2)
    x = put(np.ones(8, np.float32), mesh, "a")
    means = per_device(average, mesh)
    assert means(x).tolist() == [1] * 8
    result = means(x * 1e9)
    time.sleep(0.5)
    getattr(chip, fault)()
    started, complaint = time.monotonic(), rf"UNAVAILABLE: Lost chip 2 at \(0, 1\).*{cause}"
    with pytest.raises(JaxRuntimeError, match=complaint):
        result.block_until_ready()
    assert time.monotonic() - started < 10
    assert means(np.full(8, 2, np.float32)).tolist() == [2] * 8  # The new chip gets the program.
    with pytest.raises(JaxRuntimeError, match=complaint):
        np.asarray(x)
    eventually(lambda: not is_alive(chip))


def test_a_client_that_leaves_frees_its_devices_and_memory(pod):
    script = """
import os, jax
held = jax.numpy.ones(1 << 20).block_until_ready()
jax.jit(lambda x: jax.lax.while_loop(lambda y: y > 0, abs, x))(1.0)
os._exit(0)
"""
    before = jax.devices()[0].memory_stats()["bytes_in_use"]
    environment = os.environ | {"PODSIM_ADDRESS": pod.address}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert_usable()
    assert jax.devices()[0].memory_stats()["bytes_in_use"] < before + (1 << 20)
