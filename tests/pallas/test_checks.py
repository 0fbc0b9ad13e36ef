"""What a TPU refuses, and what it would get wrong without a word. Each error names its line."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import compiling
from chip_worker.errors import PodError
from compiling import MIB, array
from helpers import normal
from running_kernels import call, line_of, run

X = normal(32, 128)
IN_HBM, IN_SMEM = (pl.BlockSpec(memory_space=space) for space in (pl.ANY, pltpu.SMEM))


def load_past_the_end(at, x, result, buffer, dma, flag):
    result[:8] = buffer[:8]
    result[8:16] = buffer[pl.ds(8 * at[0], 8)]
    result[16:24] = buffer[pl.ds(8 * at[1], 8)]  # here


def store_before_the_start(at, x, result, buffer, dma, flag):
    def step(i, _):
        result[pl.ds(8 * i + 8, 8)] = buffer[:8]
        result[pl.ds(8 * i - 8, 8)] = buffer[:8]  # here

    jax.lax.fori_loop(0, 2, step, None, unroll=True)


def scalar_past_the_end(at, x, result, buffer, dma, flag):
    result[...] = buffer[...] + at[at[1]]  # here


def stray_scalar_that_is_chosen(at, x, result, buffer, dma, flag):
    stray = at[at[1]]  # here
    pl.semaphore_signal(flag, jnp.where(at[0] > 0, stray + 1, 0))


def dma_past_the_end(at, x, result, buffer, dma, flag):
    copy = pltpu.make_async_copy(x.at[pl.ds(8 * at[1], 8)], buffer.at[:8], dma)
    copy.start()  # here
    copy.wait()


def read_before_the_wait(at, x, result, buffer, dma, flag):
    copy = pltpu.make_async_copy(x.at[:8], buffer.at[:8], dma)
    copy.start()
    result[8:16] = buffer[8:16]
    result[:8] = buffer[:8]  # here
    copy.wait()


def write_before_the_wait(at, x, result, buffer, dma, flag):
    copy = pltpu.make_async_copy(buffer, result, dma)
    copy.start()
    buffer[:8] = jnp.zeros((8, 128))  # here
    copy.wait()


def dma_never_awaited(at, x, result, buffer, dma, flag):
    pltpu.make_async_copy(x, buffer, dma).start()  # here


def signal_too_large(at, x, result, buffer, dma, flag):
    pl.semaphore_signal(flag, 3)  # here
    pl.semaphore_wait(flag, 2)


def wait_for_nothing(at, x, result, buffer, dma, flag):
    pl.semaphore_signal(flag, 1)
    pl.semaphore_wait(flag, 2)  # here


def wait_for_a_larger_dma(at, x, result, buffer, dma, flag):
    pltpu.make_async_copy(x.at[:8], buffer.at[:8], dma).start()
    pltpu.make_async_copy(x, buffer, dma).wait()  # here


FAULTS = {
    load_past_the_end: r"out of range: 32:40 along axis 0 of float32\[32,128\] in VMEM",
    store_before_the_start: "out of range: -8:0 along axis 0",
    scalar_past_the_end: r"out of range: 4 along axis 0 of int32\[2\] in SMEM",
    stray_scalar_that_is_chosen: "out of range: 4 along axis 0",
    dma_past_the_end: "out of range: 32:40 along axis 0 of .* in HBM",
    read_before_the_wait: "before the DMA into it, started at .*, is awaited",
    write_before_the_wait: "before the DMA out of it, started at .*, is awaited",
    dma_never_awaited: "leaves a semaphore non-zero, at 16384",
    signal_too_large: "leaves a semaphore non-zero, at 1",
    wait_for_nothing: "wait that cannot end: it needs its semaphore at 2, and that is at 1",
    wait_for_a_larger_dma: "wait that cannot end: .* at 16384, and that is at 4096",
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_fault_names_the_kernels_own_line(kernel):
    kinds = pltpu.SemaphoreType
    scratch = [pltpu.VMEM(X.shape, X.dtype), kinds.DMA, kinds.REGULAR]
    faulty = call(kernel, X, in_specs=[IN_SMEM, IN_HBM], scratch_shapes=scratch)
    with pytest.raises(PodError, match=FAULTS[kernel]) as caught:
        run(faulty, np.array([3, 4], np.int32), X)
    assert caught.match(line_of(kernel, "here"))
    assert caught.match(f"`{kernel.__name__}`")


def test_a_scalar_from_outside_its_table_may_be_discarded():
    def kernel(table, result):
        def step(i, _):
            is_last = (i == 3) | (table[i + 1] != table[i])
            result[i] = jnp.where(i > 0, 10 * table[i - 1], 0) + is_last

        jax.lax.fori_loop(0, 4, step, None)

    table = np.array([1, 1, 2, 2], np.int32)
    ends = run(call(kernel, table, in_specs=[IN_SMEM], out_specs=IN_SMEM), table)
    assert ends.tolist() == [0, 11, 10, 21]


def test_a_dma_of_nothing_may_name_a_slot_that_does_not_exist():
    def kernel(at, x, result, slots, semaphores):
        rows, slot = pl.ds(0, at[0]), at[1]
        nothing = pltpu.make_async_copy(x.at[rows], slots.at[slot, rows], semaphores.at[slot])
        nothing.start()
        nothing.wait()
        pltpu.sync_copy(x, result)

    scratch = [pltpu.VMEM((2, *X.shape), X.dtype), pltpu.SemaphoreType.DMA((2,))]
    copying = call(kernel, X, in_specs=[IN_SMEM, IN_HBM], scratch_shapes=scratch)
    assert np.array_equal(run(copying, np.array([0, -1], np.int32), X), X)
    with pytest.raises(PodError, match="out of range: -1 along axis 0"):
        run(copying, np.array([8, -1], np.int32), X)


def copy(x, result):
    result[...] = x[...]


def test_a_block_index_out_of_range_is_caught():
    rows, late = (pl.BlockSpec((8, 128), lambda i, by=by: (i + by, 0)) for by in (0, 1))
    with pytest.raises(PodError, match=r"test_checks\.py:\d+ has a block index out of .* 32:40"):
        run(call(copy, X, grid=(4,), in_specs=[late], out_specs=rows), X)


def test_a_kernels_own_check_stops_it():
    def kernel(x, result):
        pl.debug_check(x[...].max() < 0, "not negative")
        result[...] = x[...]

    with pl.enable_debug_checks(), pytest.raises(PodError, match="own check: not negative"):
        run(call(kernel, X), X)


def needs(kernel, rows, *, limit=None, slice="v5e-1", options=None, **more):
    """The VMEM of a kernel on blocks of `rows` x 4 KiB, in MiB, and what is found wrong."""
    x, spec = array(4 * rows, 1024, dtype=jnp.float32), pl.BlockSpec((rows, 1024), lambda i: (i, 0))
    settings = pltpu.CompilerParams(vmem_limit_bytes=limit)
    function = call(
        kernel, x, grid=(4,), in_specs=[spec], out_specs=spec, compiler_params=settings, **more
    )
    compiled = compiling.plan(jax.jit(function, compiler_options=options), x, slice=slice).compiled
    codes = [finding.code for finding in compiled.findings if "overflow" in finding.code]
    assert compiled.HasField("cannot_run") == bool(codes)
    return compiled.memory.vmem_bytes / MIB, codes


def test_each_generation_has_its_default_limit():
    assert needs(copy, 1024) == (16, [])
    assert needs(copy, 1032)[1] == ["vmem-overflow"]
    for slice in ("v6e-1", "tpu7x:1x1x1"):
        assert needs(copy, 2048, slice=slice) == (32, [])
        assert needs(copy, 2056, slice=slice)[1] == ["vmem-overflow"]


def test_the_limit_can_be_set_up_to_the_chips_own(monkeypatch):
    flag = "xla_tpu_scoped_vmem_limit_kib"
    assert needs(copy, 2048, limit=32 * MIB) == needs(copy, 2048, options={flag: 32768}) == (32, [])
    assert needs(copy, 8, limit=1000)[1] == needs(copy, 16384, limit=2**30)[1] == ["vmem-overflow"]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f" --xla_other=true --{flag}=32768")
    assert needs(copy, 2048) == (32, [])
    assert needs(copy, 2048, limit=16 * MIB)[1] == ["vmem-overflow"]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{flag}=32MiB")
    with pytest.raises(PodError, match=r"must be a whole number from 1.*'32MiB'"):
        needs(copy, 8)


def test_scratch_and_scoped_buffers_count():
    def kernel(x, result, scratch):
        def through(buffer):
            copy(x, buffer.at[:256])
            copy(buffer.at[:256], result)

        for rows in (256, 512):  # One after the other, so only the larger counts.
            pl.run_scoped(through, pltpu.VMEM((rows, 1024), jnp.float32))

    assert needs(kernel, 256, scratch_shapes=[pltpu.VMEM((768, 1024), jnp.float32)]) == (
        4 + 3 + 2,
        [],
    )


def test_a_value_counts_if_it_has_to_wait_for_a_reduction():
    def streaming(x, result):
        result[...] = jnp.exp(x[...]) * 2 + x[...]

    def softmax(x, result):
        result[...] = jax.nn.softmax(2 * x[...])

    assert needs(streaming, 1024) == (16, [])
    assert needs(softmax, 1024) == (20, ["vmem-overflow"])


def test_a_refusal_gives_the_sizes_and_the_remedy():
    def kernel(x, result):
        doubled = 2 * x[...]
        result[...] = doubled - doubled.max()

    x = np.zeros((2048, 1024), np.float32)
    with pytest.raises(PodError) as caught:
        run(call(kernel, x), x)
    assert caught.match(
        r"RESOURCE_EXHAUSTED: Out of VMEM: the Pallas kernel `kernel` at \S*test_checks.py:\d+ .* "
        r"needs 24.00 MiB and the limit is 16.00 MiB.* 16.00 MiB of blocks, 8.00 MiB of live values"
        r".*vmem_limit_bytes=24 \* 2\*\*20"
    )


@pytest.mark.parametrize(("entries", "fits"), [(2**18, True), (2**18 + 1, False)])
def test_smem_holds_a_mebibyte(entries, fits):
    def kernel(table, result):
        result[...] = jnp.full(X.shape, table[5], X.dtype)

    table = array(entries, dtype=jnp.int32)
    compiled = compiling.plan(call(kernel, X, in_specs=[IN_SMEM]), table).compiled
    assert [finding.code for finding in compiled.findings] == ([] if fits else ["smem-overflow"])
    assert compiled.HasField("cannot_run") != fits
