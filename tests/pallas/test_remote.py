"""DMAs and signals between devices, over real links within this process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import compiling
from chip_worker.errors import PodError
from helpers import assert_close, normal
from running_kernels import call, execute, line_of

X = normal(32, 128)
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR


def neighbour(by):
    return {"x": (lax.axis_index("x") + by) % lax.axis_size("x")}


def around(kernel, x=X, *, scratch=(), slice="v5e-4", devices=4, **options):
    def function(x):
        return call(kernel, x, scratch_shapes=[DMA, DMA, *scratch], **options)(x)

    return execute(function, x, slice=slice, devices=devices)


def modelled_links(outcome):
    (main, _), *_ = outcome.parts
    return {(link.chip, link.neighbour): link.bytes for link in main.links}


def shift(x, result, sent, arrived, by=1):
    pltpu.async_remote_copy(x, result, sent, arrived, device_id=neighbour(by)).wait()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int4])
def test_a_remote_dma_crosses_the_links_that_the_model_counts(dtype):
    x = (3 * normal(256, 128)).astype(dtype)
    outcome = around(shift, x, in_specs=[IN_HBM], out_specs=IN_HBM)
    assert_close(outcome.results, np.roll(x, 64, 0))
    assert outcome.link_bytes == modelled_links(outcome)
    size = 64 * 128 * jax.dtypes.itemsize_bits(dtype) // 8
    assert sum(outcome.link_bytes.values()) == (1 + 2 + 1 + 2) * size  # Two are diagonals.
    (dmas,) = outcome.plan.compiled.parts[0].collectives
    assert (dmas.op, dmas.count, dmas.bytes) == ("remote_dma", 1, size)


def test_a_chips_two_devices_reach_each_other():
    outcome = around(shift, slice="tpu7x:1x1x1", devices=2)
    assert_close(outcome.results, np.roll(X, 16, 0))


def ring_sum(x, result, sent, arrived, slots, free):
    barrier = pltpu.get_barrier_semaphore()
    for by in (-1, 1):
        pl.semaphore_signal(barrier, device_id=neighbour(by))
    pl.semaphore_wait(barrier, 2)
    result[...] = slots[0] = x[...]

    def step(turn, _):
        pl.semaphore_signal(free, device_id=neighbour(-1))
        pl.semaphore_wait(free)
        source, target = slots.at[turn % 2], slots.at[1 - turn % 2]
        pltpu.async_remote_copy(source, target, sent, arrived, device_id=neighbour(1)).wait()
        result[...] += target[...]

    lax.fori_loop(0, lax.axis_size("x") - 1, step, None)


def test_a_ring_with_a_barrier_and_back_pressure_runs_in_a_loop():
    def function(x):
        summing = call(
            ring_sum,
            x,
            scratch_shapes=[DMA, DMA, pltpu.VMEM((2, 8, 128), X.dtype), REGULAR],
            compiler_params=pltpu.CompilerParams(collective_id=3),
        )
        return lax.fori_loop(0, 3, lambda _, x: summing(x), x)

    outcome = execute(function, X, slice="v5e-4", devices=4)
    assert_close(outcome.results, np.tile(16 * X.reshape(4, 8, 128).sum(0), (4, 1)), 1e-4)
    assert outcome.link_bytes == modelled_links(outcome)


def one_way(x, result, sent, arrived):
    copy = pltpu.make_async_remote_copy(x, result, sent, arrived, device_id={"x": 3})

    @pl.when(lax.axis_index("x") == 0)
    def _():
        copy.start()
        copy.wait_send()

    @pl.when(lax.axis_index("x") < 3)
    def _():
        result[...] = x[...]

    pl.when(lax.axis_index("x") == 3)(copy.wait_recv)


def test_only_some_devices_may_send():
    outcome = around(one_way)
    assert_close(outcome.results, np.concatenate([X[:24], X[:8]]))
    assert outcome.link_bytes == modelled_links(outcome)
    assert sum(outcome.link_bytes.values()) == 2 * X[:8].nbytes


def read_before_it_arrives(x, result, sent, arrived, buffer, flag):
    copy = pltpu.async_remote_copy(x, buffer, sent, arrived, device_id=neighbour(1))
    result[...] = buffer[...]  # here
    copy.wait()


def signal_that_nobody_awaits(x, result, sent, arrived, buffer, flag):
    @pl.when(lax.axis_index("x") == 2)
    def _():
        pl.semaphore_signal(flag, device_id=neighbour(1))  # here


def wait_for_a_device_that_has_finished(x, result, sent, arrived, buffer, flag):
    @pl.when(lax.axis_index("x") > 0)
    def _():
        pl.semaphore_signal(flag, device_id=neighbour(1))

    @pl.when(lax.axis_index("x") != 9)
    def _():
        pl.semaphore_wait(flag)  # here


def send_off_the_mesh(x, result, sent, arrived, buffer, flag):
    pl.semaphore_signal(flag, device_id=9, device_id_type=pl.DeviceIdType.LOGICAL)  # here


FAULTS = {
    read_before_it_arrives: "before the remote DMA into it, started at .*, is awaited",
    signal_that_nobody_awaits: "leaves a semaphore non-zero, at 1",
    wait_for_a_device_that_has_finished: "has a wait that cannot end",
    send_off_the_mesh: "sends to device 9, and its mesh has 4",
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_fault_between_devices_names_its_line(kernel):
    with pytest.raises(PodError, match=FAULTS[kernel]) as caught:
        around(kernel, scratch=[pltpu.VMEM((8, 128), X.dtype), REGULAR])
    assert caught.match(line_of(kernel, "here"))


def test_a_remote_dma_takes_the_time_of_a_permute():
    mesh, rows = compiling.mesh_of(x=8), jax.P("x")
    x = compiling.array(8 * 8192, 4096, mesh=mesh, spec=rows)

    def cost(function):
        mapped = jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        return compiling.plan(mapped, x, slice="v5e-8")

    specs = {"in_specs": [IN_HBM], "out_specs": IN_HBM, "scratch_shapes": [DMA, DMA]}
    by_hand = cost(lambda x: call(shift, x, **specs)(x))
    permuted = cost(lambda x: lax.ppermute(x, "x", [(at, (at + 1) % 8) for at in range(8)]))
    assert by_hand.seconds == pytest.approx(permuted.seconds, rel=0.01)
    assert by_hand.total("exposed_seconds") == pytest.approx(by_hand.seconds, rel=0.01)
