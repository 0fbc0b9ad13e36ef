"""Pallas kernels: interpreted ones run, and compiled ones are costed."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, NamedSharding

import podsim
from helpers import assert_close, normal, podsim_command, write_script

HEADS, LENGTH, WIDTH, BLOCK = 4, 4096, 128, 512


def matmul(x, y, **options):
    def kernel(x, y, result):
        result[...] = x[...] @ y[...]

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), y.shape[1]), x.dtype),
        grid=(len(x) // 128,),
        in_specs=[pl.BlockSpec((128, len(y)), lambda i: (i, 0)), pl.BlockSpec(y.shape)],
        out_specs=pl.BlockSpec((128, y.shape[1]), lambda i: (i, 0)),
        **options,
    )(x, y)


@pytest.mark.parametrize("interpret", [True, pltpu.InterpretParams()], ids=["plain", "tpu"])
def test_an_interpreted_kernel_runs(pod, highest, interpret):
    x, y = normal(256, 128), normal(128, 128)
    assert_close(jax.jit(functools.partial(matmul, interpret=interpret))(x, y), x @ y, 1e-4)


def test_a_compiled_kernel_is_refused_with_the_remedy(pod):
    with pytest.raises(JaxRuntimeError, match=r"test_pallas\.py:\d+.*interpret=True"):
        jax.jit(matmul)(normal(256, 128), normal(128, 128))


@pytest.mark.parametrize(
    ("flops", "size", "seconds"), [(197e12, 0, 1), (0, 819e9, 1)], ids=["compute", "memory"]
)
def test_a_kernel_takes_the_time_that_it_declares(flops, size, seconds):
    cost = pl.CostEstimate(flops=int(flops), bytes_accessed=int(size), transcendentals=0)
    function = functools.partial(matmul, cost_estimate=cost)
    (program,) = podsim.estimate(
        function, normal(256, 128), normal(128, 128), slice="v5e-1"
    ).programs
    assert (program.flops, program.assumptions) == (flops, [])
    assert 0.99 * seconds < program.seconds < 1.4 * seconds  # v5e's published peaks.


def test_any_other_kernel_is_reported_as_not_costed(tmp_path):
    script = """
        import jax, jax.numpy as jnp
        from jax.experimental import pallas as pl

        def double(x, result):
            result[...] = 2 * x[...]

        x = jnp.ones((8, 128))
        pl.pallas_call(double, out_shape=x, name="splash_mha_fwd_of_my_own")(x).block_until_ready()
    """
    report = tmp_path / "report.json"
    options = "--slice", "v5e-1", "--report", report
    result = podsim_command("estimate", *options, write_script(tmp_path, script))
    assert result.returncode == 0, result.stderr
    assert "script.py:9 is not costed" in result.stderr
    programs = json.loads(report.read_text())["programs"]
    assert any("not costed" in note for each in programs for note in each["assumptions"])


def test_a_script_keeps_the_mask_that_it_closes_over(tmp_path):
    script = """
        import jax, jax.numpy as jnp
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        mask = splash.MultiHeadMask([splash.CausalMask((1024, 1024))] * 4)
        kernel = splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1)

        @jax.jit
        def layers(x):
            return jax.lax.fori_loop(0, 3, lambda _, x: kernel(x, x, x), x)

        print(int(layers(jnp.ones((4, 1024, 128), "bfloat16"))[0, 0, 0]), int(jnp.array(3)))
    """
    report = tmp_path / "report.json"
    options = "--slice", "v5e-1", "--report", report
    result = podsim_command("estimate", *options, write_script(tmp_path, script))
    assert result.stdout == "0 3\n", result.stderr
    flops = json.loads(report.read_text())["programs"][0]["flops"]
    assert flops == 3 * (4 * 4 * 1024**2 * 128) * 36 / 64


def attention(mask, *, fused=False):
    sizes = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv"), BLOCK)
    sizes |= {} if fused else dict.fromkeys(("block_q_dq", "block_kv_dq"), BLOCK)
    return jax.vmap(
        splash.make_splash_mha(
            splash.MultiHeadMask([mask((LENGTH, LENGTH))] * HEADS),
            block_sizes=splash.BlockSizes(**sizes, use_fused_bwd_kernel=fused),
            head_shards=1,
            q_seq_shards=1,
        )
    )


def cost_of(function, sharding=None):
    x = jax.ShapeDtypeStruct((8, HEADS, LENGTH, WIDTH), jnp.bfloat16, sharding=sharding)
    return podsim.estimate(function, x, x, x, slice="v5e-8").programs[0]


def test_splash_attention_is_costed_from_its_blocks():
    def with_gradients(kernel):
        return jax.grad(lambda *qkv: kernel(*qkv).astype(np.float32).sum(), (0, 1, 2))

    one_product = 2 * 8 * HEADS * LENGTH**2 * WIDTH
    full, causal = (cost_of(attention(mask)) for mask in (splash.FullMask, splash.CausalMask))
    assert full.flops == 2 * one_product
    assert causal.flops == full.flops * 36 / 64  # A triangle of 8 x 8 blocks.
    assert full.seconds > 1.5 * causal.seconds
    assert 0.3 < causal.mxu_utilization < 1
    for fused, products in ((False, 2 + 3 + 4), (True, 2 + 5)):
        training = cost_of(with_gradients(attention(splash.FullMask, fused=fused)))
        assert training.flops == pytest.approx(products * one_product, rel=0.01)


def test_splash_attention_keeps_its_mask_in_sharded_and_scanned_layers():
    mesh, kernel = AbstractMesh((8,), ("data",)), attention(splash.CausalMask)
    rows = jax.P("data")
    layer = jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)

    def layers(q, k, v):
        return jax.lax.scan(lambda q, _: (layer(q, k, v), None), q, length=3)[0]

    program = cost_of(layers, NamedSharding(mesh, rows))
    assert (program.flops, program.assumptions) == (cost_of(kernel).flops * 3 / 8, [])
