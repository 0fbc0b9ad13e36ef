"""The grid, its block pipelines, refs, DMAs and cores, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from chip_worker.errors import PodError
from chip_worker.ir import text
from helpers import assert_close, normal
from running_kernels import call, execute, run

X = normal(32, 256)
IN_HBM, IN_SMEM = (pl.BlockSpec(memory_space=space) for space in (pl.ANY, pltpu.SMEM))
ROWS = pl.BlockSpec((8, 256), lambda i: (i, 0))
DMA = pltpu.SemaphoreType.DMA


def double(x, result):
    result[...] = 2 * x[...]


def test_the_last_blocks_may_be_partial():
    x, spec = normal(3, 20, 200), pl.BlockSpec((None, 8, 128), lambda i, j, k: (i, j, k))
    assert_close(run(call(double, x, grid=(3, 3, 2), in_specs=[spec], out_specs=spec), x), 2 * x)


def test_a_result_stays_on_the_chip_while_its_block_does():
    def kernel(x, total):
        @pl.when(pl.program_id(0) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]

    one = pl.BlockSpec((8, 256), lambda i: (0, 0))
    summing = call(kernel, X[:8], grid=(4,), in_specs=[ROWS], out_specs=one)
    assert_close(run(summing, X), X.reshape(4, 8, 256).sum(0))


def test_what_a_kernel_never_wrote_is_not_a_number():
    def kernel(x, result, scratch):
        result[...] = jnp.where(pl.program_id(0) == 0, x[...], scratch[...])

    scratch = [pltpu.VMEM((8, 256), jnp.float32)]
    result = run(
        call(kernel, X, grid=(2,), in_specs=[ROWS], out_specs=ROWS, scratch_shapes=scratch), X
    )
    assert (result[:8] == X[:8]).all()
    assert np.isnan(result[8:]).all()


def test_windows_that_count_in_elements_overlap_and_pad():
    def kernel(x, result):
        result[...] = x[:8] + x[8:]

    halo = pl.BlockSpec((pl.Element(16, (8, 0)), pl.Element(256)), lambda i: (8 * i, 0))
    result = run(call(kernel, X, grid=(4,), in_specs=[halo], out_specs=ROWS), X)
    assert_close(result[8:], X[8:] + X[:-8])


def test_tables_pick_blocks_and_a_grid_may_be_dynamic():
    def kernel(order, x, old, result):
        result[...] = x[...] + pl.num_programs(0)

    def gather(count, order, x):
        picked = pl.BlockSpec((8, 256), lambda i, order: (order[i], 0))
        rows = pl.BlockSpec((8, 256), lambda i, order: (i, 0))
        spec = pltpu.PrefetchScalarGridSpec(1, (count[0],), [picked, IN_HBM], rows)
        return call(kernel, X, grid_spec=spec, input_output_aliases={2: 0})(order, x, -x)

    result = run(gather, np.array([3], np.int32), np.array([3, 3, 0, 1], np.int32), X)
    assert_close(result, np.concatenate([X[24:] + 3, X[24:] + 3, X[:8] + 3, -X[24:]]))


def test_an_aliased_argument_is_left_as_it_was():
    x = X.copy()
    in_place = call(
        double, X, grid=(2,), in_specs=[ROWS], out_specs=ROWS, input_output_aliases={0: 0}
    )
    assert_close(run(in_place, x), np.concatenate([2 * X[:16], X[16:]]))
    assert (x == X).all()


def test_a_batch_becomes_an_axis_of_the_grid():
    x = normal(3, 32, 256)
    assert_close(
        run(jax.vmap(call(double, X, grid=(4,), in_specs=[ROWS], out_specs=ROWS)), x), 2 * x
    )


def test_scalars_are_read_and_written_in_smem():
    def kernel(numbers, sums):
        def add(at, total):
            sums[at] = total + numbers[at]
            return sums[at]

        jax.lax.fori_loop(0, 5, add, jnp.uint32(0))

    numbers = np.array([1, 2**31, 3, 4, 2**31], np.uint32)
    summing = call(kernel, numbers, in_specs=[IN_SMEM], out_specs=IN_SMEM)
    assert_close(run(summing, numbers), np.cumsum(numbers, dtype=np.uint32))


def test_loads_and_stores_may_stride_and_be_masked():
    def kernel(x, result):
        result[...] = jnp.zeros_like(result)
        result[pl.ds(1, 8, stride=2)] = x[pl.ds(0, 8, stride=4)]
        pltpu.store(result.at[16:], x[:16], mask=x[:16] > 0)

    x = X[:, :128]
    expected = np.concatenate([np.zeros_like(x[:16]), np.maximum(x[:16], 0)])
    expected[1:16:2] = x[::4]
    assert_close(run(call(kernel, x), x), expected)


def test_a_load_with_a_stride_of_zero_repeats_a_row():
    def kernel(x, result):
        result[...] = x[pl.ds(7, 8, 0), :]

    x = normal(8, 128)
    assert_close(run(call(kernel, x), x), x[[7] * 8])


def test_a_ref_can_be_written_as_another_type():
    def narrow(x, result):
        result[...] = x[...]
        halves = result.bitcast(jnp.uint16)
        halves[16:32] = halves[:16]

    def wide(x, result):
        result.bitcast(jnp.uint32).reshape(2, 8, 256)[1] = x.bitcast(jnp.uint32)[:8]
        result[:16] = x[16:]

    assert_close(run(call(narrow, X), X), np.concatenate([X[:8], X[:8], X[16:]]))
    x = X.astype(jnp.bfloat16)
    assert_close(run(call(wide, x), x), np.roll(x, 16, 0))


def test_dmas_may_overlap_and_have_a_dynamic_size():
    def kernel(count, x, old, result, buffer, semaphores):
        copies = [
            pltpu.make_async_copy(x.at[pl.ds(8 * i, 8)], buffer.at[i], semaphores.at[0])
            for i in (0, 1)
        ]
        for copy in copies:
            copy.start()
        for copy in reversed(copies):
            copy.wait()
        buffer[0] += buffer[1]
        rows = pl.ds(0, count[0])
        pltpu.async_copy(buffer.at[0, rows], result.at[rows], semaphores.at[1]).wait()

    copying = call(
        kernel,
        X,
        in_specs=[IN_SMEM, IN_HBM, IN_HBM],
        out_specs=IN_HBM,
        scratch_shapes=[pltpu.VMEM((2, 8, 256), jnp.float32), DMA((2,))],
        input_output_aliases={2: 0},
    )
    result = run(copying, np.array([5], np.int32), X, -X)
    assert_close(result, np.concatenate([X[:5] + X[8:13], -X[5:]]))


@pytest.mark.parametrize("shape", [(32, 256), (20, 200)], ids=["whole", "ragged"])
def test_a_kernel_may_emit_its_own_pipeline(shape):
    def kernel(x, result):
        spec = pl.BlockSpec((8, 128), lambda i, j: (i, j))
        grid = pl.cdiv(shape[0], 8), 2
        pltpu.emit_pipeline(double, grid=grid, in_specs=[spec], out_specs=[spec])(x, result)

    x = normal(*shape)
    assert_close(run(call(kernel, x, in_specs=[IN_HBM], out_specs=IN_HBM), x), 2 * x)


def test_a_gathers_dmas_are_not_compared_with_all_the_others(monkeypatch):
    def kernel(order, x, result, semaphore):
        @pl.loop(0, len(rows))
        def _(i):
            pltpu.make_async_copy(
                x.at[pl.ds(order[i], 1)], result.at[pl.ds(i, 1)], semaphore
            ).start()

        pltpu.make_async_copy(x, result, semaphore).wait()

    rows, order, compared = normal(200, 128), np.arange(200, dtype=np.int32)[::-1], []
    monkeypatch.setattr(np, "shares_memory", lambda *pair: compared.append(pair))
    specs = [pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pl.ANY)]
    scratch = [pltpu.SemaphoreType.DMA]
    gather = call(kernel, rows, in_specs=specs, out_specs=specs[1], scratch_shapes=scratch)
    assert_close(run(gather, order, rows), rows[order])
    assert len(compared) < 4 * len(rows)


def test_a_later_kernel_may_await_a_dma():
    def start(x, result, semaphore):
        pltpu.make_async_copy(x, result, semaphore).start()

    def done(x, result, semaphore, _):
        pltpu.make_async_copy(x, result, semaphore).wait()

    def copy(x):
        semaphores = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)
        made = jax.ShapeDtypeStruct(x.shape, x.dtype), DMA(())
        pair = pl.pallas_call(start, made, in_specs=[IN_HBM], out_specs=(IN_HBM, semaphores))(x)
        specs = {"in_specs": [IN_HBM, IN_HBM, semaphores], "out_specs": IN_HBM}
        return call(done, x, input_output_aliases={1: 0}, **specs)(x, *pair)

    assert_close(run(copy, X), X)


def on_cores(body, *scratch):
    make_mesh = getattr(pltpu, "create_tensorcore_mesh", None)  # Until JAX 0.12.

    def function(x):
        x, result = jax.new_ref(x), jax.new_ref(jnp.zeros_like(x))

        @pl.core_map((make_mesh or pltpu.TensorCoreMesh)(axis_name="core", num_cores=2))
        def _():
            pl.run_scoped(lambda *refs: body(x, result, *refs), *scratch)

        return result[...]

    return function


def test_two_cores_share_a_pipeline():
    def body(x, result):
        options = {"core_axis_name": "core", "dimension_semantics": (pltpu.PARALLEL,)}
        pltpu.emit_pipeline(double, grid=(4,), in_specs=[ROWS], out_specs=[ROWS], **options)(
            x, result
        )

    assert_close(run(on_cores(body), X, slice="v5p:1x1x1"), 2 * X)


def test_each_core_of_a_megacore_has_its_own_tables():
    def kernel(steps, result):
        steps[0] += 1
        result[...] = jnp.full(result.shape, steps[0])

    like, block = (
        np.zeros((32, 128), np.int32),
        pl.BlockSpec((8, 128), lambda i, j, _: (2 * i + j, 0)),
    )
    count = call(
        kernel,
        like,
        grid_spec=pltpu.PrefetchScalarGridSpec(1, (2, 2), [], block),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    )
    for slice, expected in (("v5p-8", [1, 2, 1, 2]), ("v5e-1", [1, 2, 3, 4])):
        assert run(count, np.zeros(1, np.int32), slice=slice)[::8, 0].tolist() == expected


def test_two_cores_wait_for_each_other():
    def swap(x, result, own, theirs, sent, arrived, ready):
        core = jax.lax.axis_index("core")
        rows, other = pl.ds(16 * core, 16), {"core": 1 - core}
        pltpu.sync_copy(x.at[rows], own)
        pl.semaphore_signal(ready, device_id=other)
        pl.semaphore_wait(ready)
        pltpu.async_remote_copy(own, theirs, sent, arrived, device_id=other).wait()
        pltpu.sync_copy(theirs, result.at[rows])

    half = pltpu.VMEM((16, 256), jnp.float32)
    function = on_cores(swap, half, half, DMA, DMA, pltpu.SemaphoreType.REGULAR)
    x = np.concatenate([X, -X])
    expected = np.concatenate([np.roll(X, 16, 0), np.roll(-X, 16, 0)])
    assert_close(run(function, x, slice="v5p:2x1x1", devices=2), expected)
    with pytest.raises(PodError, match="is for 2 cores, and a device of v5e has 1"):
        run(function, x, slice="v5e-4", devices=2)


def test_a_kernel_is_part_of_the_programs_text():
    def kernel(x, result):
        @pl.when(pl.program_id(0) > 0)
        def _():
            result[...] = x[...]

    main = execute(call(kernel, X, grid=(4,), in_specs=[ROWS], out_specs=ROWS), X).plan.main
    written = text.to_text(main)
    assert "= pallas_call(" in written
    assert "= store(" in written
    assert text.to_text(text.parse(written)).count("\n") == written.count("\n")
