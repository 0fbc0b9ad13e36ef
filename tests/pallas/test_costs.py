"""What kernels cost, against closed forms and against each other."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import matmul, megablox, paged_attention
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import compiling
import library_kernels
from compiling import MIB, array, plan
from helpers import normal
from pod_controller.compiler.timing.pallas import at_once, in_order
from running_kernels import call, execute

IN_HBM, IN_SMEM = (pl.BlockSpec(memory_space=space) for space in (pl.ANY, pltpu.SMEM))
SIDE = 4096
SQUARE = array(SIDE, SIDE)


def tiled_matmul(side, **options):
    function = functools.partial(matmul.matmul, block_shape=(side, side), block_k=side)
    return plan(function, SQUARE, SQUARE, **options)


def main_kernel(compiled_plan):
    kernels = (each for part in compiled_plan.compiled.parts for each in part.kernels)
    return max(kernels, key=lambda each: each.seconds)


def scale(x, result):
    result[...] = 2 * x[...]


def scaling(rows=256, kernel=scale, spec=None, **options):
    spec = spec or pl.BlockSpec((rows, SIDE), lambda i: (i, 0))
    return call(kernel, SQUARE, grid=(SIDE // rows,), in_specs=[spec], out_specs=spec, **options)


def test_a_block_moves_when_its_index_changes():
    large, small = tiled_matmul(1024), tiled_matmul(128)
    assert large.total("flops") == small.total("flops") == 2 * SIDE**3
    assert large.traffic == (2 * 4 + 1) * 32 * MIB
    assert small.traffic == (2 * 32 + 1) * 32 * MIB
    assert (main_kernel(large).unit, main_kernel(small).unit) == ("mxu", "hbm")
    assert main_kernel(large).vmem_bytes == (3 * 2 * 2 + 4) * MIB
    assert large.seconds == pytest.approx(plan(jnp.dot, SQUARE, SQUARE).seconds, rel=0.1)


def test_only_the_part_of_a_last_block_that_exists_moves():
    x, spec = array(1000, 128, dtype=jnp.float32), pl.BlockSpec((512, 128), lambda i: (i, 0))
    assert (
        plan(call(scale, x, grid=(2,), in_specs=[spec], out_specs=spec), x).traffic == 2 * 512_000
    )


def test_what_a_kernel_says_of_its_cost_is_not_believed():
    claim = pl.CostEstimate(flops=10**15, bytes_accessed=0, transcendentals=0)
    honest, boastful = plan(scaling(), SQUARE), plan(scaling(cost_estimate=claim), SQUARE)
    assert honest.seconds == boastful.seconds
    assert honest.seconds == pytest.approx(plan(lambda x: 2 * x, SQUARE).seconds, rel=0.1)


def test_vector_work_hides_behind_the_blocks_unless_they_have_one_buffer():
    def heavy(x, result):
        result[...] = lax.fori_loop(0, 12, lambda _, y: jnp.exp(y), x[...], unroll=True)

    single = pl.BlockSpec((256, SIDE), lambda i: (i, 0), pipeline_mode=pl.Buffered(1))
    moving, both = plan(scaling(), SQUARE).seconds, plan(scaling(kernel=heavy), SQUARE)
    serial = plan(scaling(kernel=heavy, spec=single), SQUARE)
    assert main_kernel(both).unit == "vector"
    assert both.seconds == pytest.approx(both.total("vector_seconds"), rel=0.1)
    assert serial.seconds == pytest.approx(both.total("vector_seconds") + moving, rel=0.05)


def test_a_megacore_shares_a_parallel_axis():
    def sines(x, result):
        result[...] = jnp.sin(x[...])

    def seconds(kind):
        function = scaling(kernel=sines, compiler_params=pltpu.CompilerParams([kind]))
        return plan(function, SQUARE, slice="v5p:1x1x1").seconds

    assert seconds("arbitrary") / seconds("parallel") == pytest.approx(2, rel=0.02)


def test_a_pipeline_of_dmas_costs_what_the_grids_does():
    def kernel(x, result):
        spec = pl.BlockSpec((256, SIDE), lambda i: (i, 0))
        pltpu.emit_pipeline(scale, grid=(16,), in_specs=[spec], out_specs=[spec])(x, result)

    by_hand = plan(call(kernel, SQUARE, in_specs=[IN_HBM], out_specs=IN_HBM), SQUARE)
    assert by_hand.traffic == 64 * MIB
    assert by_hand.seconds == pytest.approx(plan(scaling(), SQUARE).seconds, rel=0.05)
    assert main_kernel(by_hand).vmem_bytes == 8 * MIB


def test_an_alias_saves_memory_if_the_array_is_not_needed_again():
    function = scaling(input_output_aliases={0: 0})
    donated, kept = plan(jax.jit(function, donate_argnums=0), SQUARE), plan(function, SQUARE)
    assert (donated.peak, donated.traffic) == (32 * MIB, 64 * MIB)
    assert (kept.peak, kept.traffic) == (64 * MIB, 128 * MIB)


def attention(mask, *, fused=False):
    sizes = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv"), 512)
    sizes |= {} if fused else dict.fromkeys(("block_q_dq", "block_kv_dq"), 512)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask((SIDE, SIDE))] * 4),
        block_sizes=splash.BlockSizes(**sizes, use_fused_bwd_kernel=fused),
    )
    return jax.vmap(kernel)


QKV = [array(8, 4, SIDE, 128)] * 3
ONE_PRODUCT = 2 * 8 * 4 * SIDE**2 * 128


def test_steps_that_a_table_skips_cost_no_products():
    full, causal = (plan(attention(mask), *QKV) for mask in (splash.FullMask, splash.CausalMask))
    assert full.total("flops") == 2 * ONE_PRODUCT
    assert causal.total("flops") == 2 * ONE_PRODUCT * 36 / 64  # A triangle of 8 x 8 blocks.
    assert full.seconds > 1.4 * causal.seconds
    assert len(causal.compiled.parts) == 1


@pytest.mark.parametrize(("fused", "products"), [(False, 2 + 3 + 4), (True, 2 + 5)])
def test_a_gradient_has_the_products_that_its_kernels_hold(fused, products):
    kernel = attention(splash.FullMask, fused=fused)
    gradient = jax.grad(lambda *qkv: kernel(*qkv).astype(jnp.float32).sum(), (0, 1, 2))
    assert plan(gradient, *QKV).total("flops") == pytest.approx(products * ONE_PRODUCT, rel=0.01)


def test_tables_are_found_through_loops_and_shards():
    mesh, rows = compiling.mesh_of(data=8), jax.P("data")
    kernel = attention(splash.CausalMask)
    layer = jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)

    def layers(q, k, v):
        return lax.fori_loop(0, 3, lambda _, q: layer(q, k, v), q)

    found = plan(layers, *[array(8, 4, SIDE, 128, mesh=mesh, spec=rows)] * 3, slice="v5e-8")
    assert len(found.compiled.parts) == 1
    assert found.total("flops") == 3 * 2 * ONE_PRODUCT * 36 / 64 / 8


def test_following_steps_in_order_and_at_once_agree(monkeypatch):
    def cost():
        found = plan(attention(splash.CausalMask), *QKV, slice="v5p:1x1x1")
        return found.seconds, found.total("flops"), found.traffic

    together, can_follow = cost(), at_once.can_follow
    monkeypatch.setattr(
        at_once, "can_follow", lambda x, y: y is not x.call.body and can_follow(x, y)
    )
    assert cost() == pytest.approx(together, rel=1e-9)


def test_a_million_steps_are_counted_exactly():
    side = 12800
    function = functools.partial(matmul.matmul, block_shape=(128, 128), block_k=128)
    found = plan(function, *[array(side, side)] * 2)
    assert (found.total("flops"), found.compiled.assumptions) == (2 * side**3, [])


def test_a_loop_too_long_to_follow_is_extrapolated_and_says_so(monkeypatch):
    def kernel(x, result):
        spec = pl.BlockSpec((8, SIDE), lambda i: (i, 0))
        pltpu.emit_pipeline(scale, grid=(512,), in_specs=[spec], out_specs=[spec])(x, result)

    function = call(kernel, SQUARE, in_specs=[IN_HBM], out_specs=IN_HBM)
    whole = plan(function, SQUARE)
    monkeypatch.setattr(in_order, "MOST_EFFORT", 15_000)
    cut = plan(function, SQUARE)
    assert (cut.seconds, cut.traffic) == pytest.approx((whole.seconds, whole.traffic), rel=0.02)
    assert not whole.compiled.assumptions
    assert "too long to follow" in cut.compiled.assumptions[0]


def tokamax_gmm(x, weights, sizes):
    return library_kernels.import_tokamax().ragged_dot(x, weights, sizes, implementation="mosaic")


@pytest.mark.parametrize(
    "grouped", [functools.partial(megablox.gmm, tiling=(256, 1024, 512)), tokamax_gmm]
)
def test_unknown_groups_are_taken_to_share_the_rows_evenly(grouped):
    arrays = array(16384, 1024), array(8, 1024, 1024)
    uneven = np.array([2100, 2000, 2050, 2040, 2020, 2060, 2070, 2044], np.int32)
    known = plan(lambda *xs: grouped(*xs, uneven), *arrays)
    guessed = plan(grouped, *arrays, array(8, dtype=jnp.int32))
    assert main_kernel(guessed).flops == main_kernel(known).flops
    assert main_kernel(guessed).seconds == pytest.approx(main_kernel(known).seconds, rel=0.05)
    assert not any("Pallas" in part.assumption for part in known.compiled.parts)
    assert any("spread evenly" in part.assumption for part in guessed.compiled.parts)


def test_unknown_lengths_are_taken_to_fill_their_pages():
    def attend(lengths, q, k, v, tables):
        return paged_attention.paged_attention(q, k, v, lengths, tables, pages_per_compute_block=8)

    cache = array(4, 1024, 16, 128)
    arrays = array(8, 16, 128), cache, cache, array(8, 64, dtype=jnp.int32)
    full = plan(functools.partial(attend, np.full(8, 64 * 16, np.int32)), *arrays)
    half = plan(functools.partial(attend, np.full(8, 32 * 16, np.int32)), *arrays)
    guessed = plan(attend, array(8, dtype=jnp.int32), *arrays)
    assert main_kernel(guessed).hbm_bytes == main_kernel(full).hbm_bytes
    assert main_kernel(full).hbm_bytes == pytest.approx(2 * 4 * 8 * 1024 * 128 * 2, rel=0.04)
    assert half.seconds == pytest.approx(full.seconds / 2, rel=0.1)


def test_an_unknown_schedule_is_not_taken_to_write_the_result_over_and_over(monkeypatch):
    def kernel(steps, schedule, x, result, rows):
        pltpu.sync_copy(schedule, rows)

        @pl.loop(0, steps[0])
        def _(step):
            pl.when(rows[step] > 0)(lambda: pltpu.sync_copy(x, result))

    def traffic(room):
        x, tables = array(8, 128), [array(side, dtype=jnp.int32) for side in (1, room)]
        specs = {"in_specs": [IN_SMEM, IN_HBM, IN_HBM], "out_specs": IN_HBM}
        scratch = [pltpu.SMEM((room,), jnp.int32)]
        return plan(call(kernel, x, scratch_shapes=scratch, **specs), *tables, x).traffic

    monkeypatch.setattr(in_order, "MOST_EFFORT", 1000)
    assert 0 < traffic(4096) < 2 * traffic(1)


def test_a_run_costs_what_an_estimate_with_its_tables_does():
    kernel, _, (*arrays, lengths, tables) = library_kernels.paged()
    ran = execute(kernel, *arrays, lengths, tables)
    estimated = plan(lambda *xs: kernel(*xs, lengths, tables), *arrays)
    (part, count), assumed = ran.parts[1], ran.plan.compiled.parts[1]
    assert (count, part.seconds) == (1, pytest.approx(main_kernel(estimated).seconds))
    assert part.seconds < 0.8 * assumed.seconds


def test_a_branch_on_a_vector_is_costed_as_it_went():
    def kernel(x, result):
        result[...] = x[...]

        @pl.when(x[...].max() < 0)
        def _():
            result[...] = x[...] @ x[...]

    x, spec = normal(4, 128, 128), pl.BlockSpec((None, 128, 128), lambda i: (i, 0, 0))
    x[2] = -1
    ran = execute(call(kernel, x, grid=(4,), in_specs=[spec], out_specs=spec), x)
    assert (ran.total("flops"), ran.plan.total("flops")) == (2 * 128**3, 4 * 2 * 128**3)


def test_a_transfer_hides_behind_a_kernel_that_depends_on_data():
    mesh, rows = compiling.mesh_of(x=4), jax.P("x")

    def step(x, weights, sizes, other):
        return megablox.gmm(x, weights, sizes, tiling=(512, 512, 512)), lax.psum(other, "x")

    shapes = (4 * 8192, 2048), (4 * 8, 2048, 2048), (4 * 8,), (4 * 1024, 1024)
    types = jnp.bfloat16, jnp.bfloat16, jnp.int32, jnp.bfloat16
    arrays = [array(*x, dtype=y, mesh=mesh, spec=rows) for x, y in zip(shapes, types, strict=True)]
    mapped = jax.shard_map(step, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    found = plan(mapped, *arrays, slice="v5e-4", flags=compiling.ASYNCHRONOUS_SUMS)
    assert found.total("exposed_seconds") < 0.1 * found.compiled.parts[0].collectives[0].seconds
    for part in found.compiled.parts:
        own = sum(each.seconds for each in part.kernels)
        assert own + part.exposed_seconds == pytest.approx(part.seconds)
