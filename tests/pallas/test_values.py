"""What a kernel computes from values, against the same function outside a kernel, on the CPU."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helpers import assert_close, normal, run_on
from pod_controller.compiler.frontend.pallas.rules import RULES
from running_kernels import call, run

BF16, F32, I32, U32 = jnp.bfloat16, jnp.float32, jnp.int32, jnp.uint32
X, Y = normal(16, 256), normal(16, 256, seed=1)
WORDS = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 16, 256)).astype(np.int32)
needs_newer_jax = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX 0.10 lacks this")


def in_kernel(function, *arguments, **options):
    types, structure = jax.tree.flatten(jax.eval_shape(function, *arguments))

    def kernel(*refs):
        results = function(*(ref[...] for ref in refs[: len(arguments)]))
        for ref, x in zip(refs[len(arguments) :], jax.tree.leaves(results), strict=True):
            ref[...] = x

    return jax.tree.unflatten(structure, run(pl.pallas_call(kernel, types), *arguments, **options))


def floats(x, y):
    positive = jnp.abs(x) + 0.5
    unary = jnp.exp, jnp.exp2, jnp.log, jnp.log1p, jnp.log2, jnp.sqrt, lax.rsqrt, jnp.sin, jnp.cos
    more = jnp.tanh, jax.nn.sigmoid, jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, lax.erf
    binary = jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum, lax.rem
    return [
        *(f(positive) for f in unary),
        *(f(3 * x) for f in more),
        *(f(x, y) for f in binary),
        *(positive**y, x**3, -x, jnp.tan(x / 4), jnp.nextafter(x, y), jax.nn.gelu(x)),
        jnp.where(x < y, x, jnp.clip(y, -0.5, 0.5)),
    ]


def comparisons(x, y):
    x = jnp.where(x > 1, jnp.nan, jnp.where(x < -1, jnp.inf, x))
    return [x == y, x != y, x < y, x <= y, x > y, x >= y, ~(x < y), jnp.isfinite(x), jnp.isnan(x)]


def integers(x, y):
    small = y & 15
    return [
        *(x + y, x - y, x * y, x // (small + 1), x % (small + 1), lax.rem(x, y), lax.div(x, y)),
        *(x & y, x | y, x ^ y, ~x, x << small, x >> small, lax.shift_right_logical(x, small)),
        *(jnp.maximum(x, y), jnp.minimum(x, y), x < y, x >= y, x == y, (x < y) ^ (x > 0)),
        *(lax.population_count(x), lax.clz(x), x.astype(F32), x.astype(jnp.int8).astype(I32)),
        x.astype(jnp.uint8).astype(I32),
    ]


def conversions(x, y):
    narrow = BF16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8, jnp.int16, jnp.int4, I32
    return [
        *((3 * x).astype(dtype) for dtype in narrow),
        *(x.astype(dtype).astype(F32) for dtype in narrow),
        (jnp.abs(x) * 1e9).astype(U32),
        lax.bitcast_convert_type(x, U32),
        (x > y).astype(F32),
    ]


def reductions(x, y):
    return [
        *(f(x, axis, keepdims=True) for f in (jnp.sum, jnp.max, jnp.min) for axis in (0, 1, None)),
        *(f(x, 1, keepdims=True) for f in (jnp.argmax, jnp.argmin)),
        *(f(x > y + 3, 1, keepdims=True) for f in (jnp.any, jnp.all)),
        x / jnp.sum(y * y),
        jnp.max((9 * x).astype(I32), 0, keepdims=True),
    ]


def rearrangements(x, y):
    places = lax.broadcasted_iota(I32, x.shape, 1)
    return [
        *(x.T, x.reshape(32, 128), x[8:, 100:200], jnp.concatenate([x, y], 1), jnp.stack([x, y])),
        *(jnp.tile(x, (2, 2)), jnp.pad(x, ((8, 0), (0, 128))), *jnp.split(x, 2), jnp.tril(x)),
        *(x + y[:1], x + y[:, :1], x + y[3, 5], x.reshape(2, 8, 256).swapaxes(0, 1)),
        jnp.take_along_axis(x, places * 7 % 256, 1),
    ]


def products(x, y):
    batched = x.reshape(2, 8, 256), y.reshape(2, 8, 256)
    narrow = [(40 * each).astype(jnp.int8) for each in (x, y)]
    eighth = [each.astype(jnp.float8_e4m3fn) for each in (x, y)]
    return [
        jnp.dot(x, y.T, precision="highest"),
        jnp.einsum("km,kn->mn", x, y, precision="highest"),
        jnp.einsum("bmk,bnk->bmn", *batched, precision="highest"),
        jnp.einsum("mk,nk->mn", x.astype(BF16), y.astype(BF16), preferred_element_type=F32),
        jnp.einsum("mk,nk->mn", *narrow, preferred_element_type=I32),
        jnp.einsum("mk,nk->mn", *eighth, preferred_element_type=F32),
    ]


def control_flow(x, y):
    count = jnp.sum((x > 2).astype(I32))
    doubled = lax.while_loop(lambda z: z.max() < 100, lambda z: 2 * z, x)
    branches = [lambda: x, lambda: y, lambda: x * y]
    return [
        lax.fori_loop(0, count, lambda i, z: z + i, x),
        lax.fori_loop(2, 7, lambda i, z: z * 0.5 + i, x, unroll=True),
        lax.cond(count > 3, lambda: x + 1, lambda: y),
        *(lax.switch(count % 3 + shift, branches) for shift in (-1, 0, 1)),
        doubled,
    ]


@pytest.mark.parametrize(
    "function",
    [floats, comparisons, conversions, reductions, rearrangements, products, control_flow],
)
def test_ops_on_floats(function):
    assert_close(in_kernel(function, X, Y), run_on("cpu", function, X, Y), 2e-5)


@pytest.mark.parametrize("dtype", [I32, U32])
def test_ops_on_integers_keep_their_sign(dtype):
    x, y = WORDS.view(dtype)
    assert_close(in_kernel(integers, x, y), run_on("cpu", integers, x, y), 0)


@needs_newer_jax
def test_ops_that_newer_jax_has():
    def function(x, words):
        return [
            lax.mulhi(words, words + 7),
            lax.mulhi(words.astype(U32), U32(4_000_000_000) + 0 * words.astype(U32)),
            lax.reduce_precision(x, 5, 4),
            jnp.arctan2(x, 1 - x),
            lax.conv(x.reshape(2, 8, 256), x.reshape(2, 8, 256)[..., :3], (1,), "SAME", "highest"),
        ]

    expected = run_on("cpu", function, X, WORDS[0])
    assert_close(in_kernel(function, X, WORDS[0], slice="v6e-1"), expected, 2e-5)


def test_a_product_of_f32_takes_one_pass_of_bf16_by_default():
    rounded = [each.astype(BF16).astype(np.float32) for each in (X, Y)]
    assert_close(in_kernel(lambda x, y: x @ y.T, X, Y), rounded[0] @ rounded[1].T, 2e-5)


def test_a_roll_may_turn_each_row_further():
    def rolls(x):
        return [pltpu.roll(x, 3, 0), pltpu.roll(x, 5, 1, stride=2, stride_axis=0)]

    staggered = np.stack([np.roll(row, 5 + 2 * at) for at, row in enumerate(X)])
    assert_close(in_kernel(rolls, X), [np.roll(X, 3, 0), staggered], 0)


@pytest.mark.parametrize(("dtype", "bits"), [(jnp.uint16, 16), (jnp.uint8, 8), (jnp.uint4, 4)])
def test_a_bitcast_packs_neighbouring_rows(dtype, bits):
    words = WORDS[0].view(np.uint32)
    rows = np.stack([(words >> shift) % 2**bits for shift in range(0, 32, bits)], 1)
    narrow = rows.reshape(-1, 256).astype(dtype)
    assert_close(in_kernel(lambda x: pltpu.bitcast(x, dtype), words), narrow)
    assert_close(in_kernel(lambda x: pltpu.bitcast(x, U32), narrow), words)


def test_elements_pack_into_a_word_from_its_lowest_bits():
    def function(x, y):
        packed = pltpu.pack_elementwise([x, y], packed_dtype=BF16)
        options = {"packed_dtype": BF16, "unpacked_dtype": F32}
        return [packed, pltpu.unpack_elementwise(packed, index=1, **options)]

    low, high = (each.astype(BF16).view(np.uint16).astype(np.uint32) for each in (X, Y))
    assert_close(in_kernel(function, X, Y), [low | high << 16, Y.astype(BF16).astype(F32)], 0)


def test_random_bits_follow_their_seed():
    def draw(seed):
        def kernel(result):
            pltpu.prng_seed(seed)
            for half in (0, 1):
                result[half] = pltpu.prng_random_bits((64, 128)).astype(I32)

        return run(call(kernel, np.zeros((2, 64, 128), np.int32)))

    first = draw(1)
    assert (first == draw(1)).all()
    assert (first != draw(2)).mean() > 0.99 < (first[0] != first[1]).mean()
    assert np.unpackbits(first.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.01)


def test_a_key_for_the_chips_own_generator_samples_uniformly():
    def kernel(key, result):
        result[...] = jax.random.uniform(key[...], result.shape)

    def sample(seed):
        key = pltpu.to_pallas_key(jax.random.key(seed[0]))
        return call(kernel, X, in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM)])(key)

    counts, _ = np.histogram(run(sample, np.array([3], np.int32)), 4, (0, 1))
    assert np.abs(counts - X.size / 4).max() < 100


@pytest.mark.parametrize("dtype", [BF16, jnp.float8_e4m3fn])
def test_stochastic_rounding_is_right_on_average(dtype):
    step = float(jnp.finfo(dtype).eps)
    x = np.full(X.shape, -1 - step / 4, np.float32)

    def function(x, bits):
        return pltpu.stochastic_round(x, bits, target_dtype=dtype)

    rounded = in_kernel(function, x, WORDS[0].view(np.uint32)).astype(np.float32)
    assert set(rounded.ravel()) == {-1, -1 - step}
    assert (rounded < -1).mean() == pytest.approx(0.25, abs=0.03)


@needs_newer_jax
def test_an_mxu_can_be_driven_by_hand():
    def kernel(x, y, result):
        def multiply(total):
            pltpu.matmul_push_rhs(y[...], staging_register=0, mxu_index=0)
            pltpu.matmul_acc_lhs(total, x[...], load_staged_rhs=0)
            pltpu.matmul_acc_lhs(total, x[...])
            result[...] = pltpu.matmul_pop(total)

        pl.run_scoped(multiply, pltpu.ACC(0)((16, 256), F32))

    x, y = X.astype(BF16), normal(256, 256).astype(BF16)
    expected = 2 * x.astype(np.float32) @ y.astype(np.float32)
    assert_close(run(call(kernel, X), x, y, slice="tpu7x:1x1x1"), expected, 1e-4)


def test_reading_a_kernel_does_not_search_for_a_module_for_each_op(monkeypatch):
    def function(x):
        for _ in range(100):
            x = x * x
        return x

    searched = []
    finder = types.SimpleNamespace(find_spec=lambda name, *_: searched.append(name))
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    run(call(lambda x, result: result.set(function(x[...])), X), X)
    assert max(map(searched.count, searched), default=0) < 100


def test_an_op_that_is_not_supported_is_named(monkeypatch):
    monkeypatch.delitem(RULES, "math.tanh")
    with pytest.raises(Exception, match=r"`math\.tanh`, which the Pallas kernel .*test_values\.py"):
        in_kernel(lambda x: jnp.tanh(x + 17), X)
