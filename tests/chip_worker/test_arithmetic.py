"""Where a TPU's numbers differ from a CPU's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from chip_worker.ir import dtypes
from helpers import assert_close, assert_matches_cpu, make_mesh, normal, per_device, put, run_on

pytestmark = pytest.mark.usefixtures("pod")


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


def test_a_default_matmul_gives_the_digits_that_a_tpu_gave():
    # Reported in jax-ml/jax issue 9973.
    left = jnp.array([[0.3744, 0.1656], [0.4707, 0.1663]])
    right = jnp.array([[0.3946, 0.1186], [0.1569, 0.3145]])
    expected = np.array([[0.17405128, 0.09669876], [0.21180916, 0.10805416]], np.float32)
    np.testing.assert_array_equal(left @ right, expected)


def test_a_row_alone_keeps_full_precision():
    x, weights = normal(8, 64), normal(64, 32)
    exact = x.astype(np.float64) @ weights
    np.testing.assert_allclose(jnp.dot(x[0], weights), exact[0], atol=1e-5)
    np.testing.assert_allclose(jnp.dot(x, weights[:, :1]), exact[:, :1], atol=1e-5)
    np.testing.assert_allclose(jnp.dot(x, weights), rounded(x) @ rounded(weights), atol=1e-5)
    # What counts is the shape on one device.
    np.testing.assert_allclose(jnp.dot(put(x, make_mesh(a=8), "a"), weights), exact, atol=1e-5)


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [
        ("default", 1e-3, 1e-2),
        ("high", 1e-6, 2e-5),
        ("highest", 0, 1e-6),
        ("BF16_BF16_F32", 1e-3, 1e-2),
        ("BF16_BF16_F32_X3", 1e-6, 2e-5),
        ("BF16_BF16_F32_X6", 0, 1e-6),
    ],
)
def test_each_precision_has_its_own_error(precision, least, most):
    x = normal(64, 64)
    exact = x.astype(np.float64) @ x
    error = np.asarray(jnp.dot(x, x, precision=precision)) - exact
    assert least < np.linalg.norm(error) / np.linalg.norm(exact) < most


def test_three_passes_keep_infinities():
    x = np.array([[np.inf, 1], [1, 1]], np.float32)
    product = jnp.dot(x, np.ones((2, 2), np.float32), precision="high")
    assert product.tolist() == [[np.inf, np.inf], [2, 2]]


def test_a_convolution_rounds_its_inputs():
    x, kernel = normal(1, 1, 30), normal(1, 1, 5)
    expected = np.correlate(rounded(x[0, 0]), rounded(kernel[0, 0]))
    np.testing.assert_allclose(lax.conv(x, kernel, (1,), "VALID")[0, 0], expected, atol=1e-5)


def test_splitting_the_contracted_axis_changes_the_result_the_same_way_each_time(highest):
    x, y, mesh = normal(1024, 2048), normal(2048, 256), make_mesh(a=8)
    split = [np.asarray(put(x, mesh, None, "a") @ put(y, mesh, "a")) for _ in range(2)]
    assert 1e-5 < np.abs(split[0] - np.asarray(jnp.dot(x, y))).max() < 1e-3
    assert split[0].tobytes() == split[1].tobytes()


def test_bf16_rounds_on_leaving_a_kernel_and_at_converts():
    a, b, c = (normal(999, seed=seed, dtype=jnp.bfloat16) for seed in range(3))
    product = a.astype(np.float32) * b.astype(np.float32)
    once = rounded(product + c.astype(np.float32))
    twice = rounded(rounded(product) + rounded(c))
    assert (once != twice).any()

    def result(function):
        return np.asarray(jax.jit(function)(a, b, c), np.float64)

    np.testing.assert_array_equal(result(lambda a, b, c: a * b + c), once)
    np.testing.assert_array_equal(
        result(lambda a, b, c: lax.optimization_barrier(a * b) + c), twice
    )
    np.testing.assert_array_equal(result(lambda a, b, c: (a * b).astype("f4")), rounded(product))


def test_a_bf16_sum_accumulates_in_f32():
    ones = jnp.ones(1000, jnp.bfloat16)
    assert lax.reduce(ones, jnp.bfloat16(0), lax.add, (0,)) == 1000


def test_bf16_rounds_at_each_hop_of_a_collective():
    # Along x first: 256 + 1 rounds back to 256 before it meets -256. Summed in f32 it would not.
    x = np.array([256, 1, -256, 0], jnp.bfloat16)
    total = per_device(lambda x: lax.psum(x, "a"), make_mesh(a=4))(x)
    assert np.asarray(total, float).tolist() == [0] * 4


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_floats_with_a_short_range_overflow_and_underflow_at_every_op(dtype):
    info = jnp.finfo(dtype)
    x = np.array([info.max, info.smallest_subnormal, 1.5], dtype)

    def square(x):
        y = x * x
        return jnp.isfinite(y), jnp.isinf(y), jnp.isnan(y), y == 0, y / x, jnp.where(y > x, y, x)

    assert_matches_cpu(square, x, tolerance=0)


def test_a_test_of_a_bf16_value_sees_it_rounded():
    # In f32, the first sum is finite and the second is above 1.
    x = np.array([jnp.finfo(jnp.bfloat16).max, 1], jnp.bfloat16)
    y = np.array([1.5 * 2.0**119, 2.0**-9], jnp.bfloat16)
    results = run_on("tpu", lambda x, y: (jnp.isinf(x + y), x + y > 1, jnp.ceil(x + y)), x, y)
    assert [each.tolist() for each in results] == [[True, False], [True, False], [np.inf, 1]]
    total, excess = run_on("tpu", lambda x, y: (x + y, (x + y) - x), x, y)
    assert (total.tolist(), excess.tolist()) == ([np.inf, 1], [np.inf, 0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_negative_zero_is_less_than_zero(dtype):
    x = np.array([[0.0, -0.0] * 20, [-0.0, 0.0] * 20], dtype)

    def extremes(x, combine, reduce, scan, scatter, across, initial):
        results = [
            combine(x, x[::-1]),
            reduce(x, 0),
            reduce(x, 1),
            scan(x, 1)[:, 1:],
            lax.reduce_window(x, np.array(initial, dtype), combine, (2, 1), (1, 1), "VALID"),
            lax.reduce_window(x, np.array(initial, dtype), combine, (1, 39), (1, 1), "VALID"),
            getattr(x.at[np.array([1, 0])], scatter)(x),
            per_device(lambda x: across(x, "a"), make_mesh(a=2))(x),
        ]
        return jnp.signbit(jnp.concatenate([each.ravel() for each in results]))

    @jax.jit
    def signs(x):
        high = extremes(x, lax.max, jnp.max, lax.cummax, "max", lax.pmax, -np.inf)
        low = extremes(x, lax.min, jnp.min, lax.cummin, "min", lax.pmin, np.inf)
        clamped = lax.clamp(x, x[::-1], jnp.ones_like(x)), lax.clamp(-jnp.ones_like(x), x, x[::-1])
        return high.any(), low.all(), jnp.signbit(clamped[0]).any(), jnp.signbit(clamped[1]).all()

    assert [bool(each) for each in signs(x)] == [False, True, False, True]


def test_long_scans_and_segment_sums_are_as_accurate_as_on_a_cpu():
    x = np.full((50_000, 2), 0.1, np.float32)
    counts = np.arange(1, len(x) + 1)[:, None]
    totals, logs = run_on("tpu", lambda x: (x.cumsum(0), lax.cumlogsumexp(x, 0, reverse=True)), x)
    assert_close(totals, (counts * x).astype("f4"), 1e-6)
    assert_close(logs, (np.log(counts[::-1]) + x).astype("f4"), 1e-6)
    assert_matches_cpu(lambda x: jax.ops.segment_sum(x, counts[:, 0] % 2, 2), x, tolerance=0)


@pytest.mark.parametrize("has_nan", [False, True])
def test_large_arrays_convert_to_and_from_bf16_as_ml_dtypes_does(has_nan):
    words = np.random.default_rng(0).integers(1 << 32, size=(512, 512), dtype=np.uint32)
    words[0] = words[0] & 0xFFFF0000 | 0x8000  # Ties.
    floats = words.view(np.float32).T
    floats = floats if has_nan else np.where(np.isnan(floats), np.float32("inf"), floats)
    with np.errstate(invalid="ignore"):
        ours, theirs = dtypes.narrow(floats, dtypes.BFLOAT16), floats.astype(jnp.bfloat16)
    assert ours.tobytes() == theirs.tobytes()
    np.testing.assert_array_equal(dtypes.widen(ours), theirs.astype(np.float32))
