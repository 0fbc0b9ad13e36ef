"""A TPU's floats, op by op. A program runs here on the chip's own code, with no pod."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import podsim
from chip_worker.errors import Code, PodError
from chip_worker.ops import arithmetic
from compiling import array, request_of
from helpers import make_mesh, per_device
from pod_controller.compiler import worker
from pod_controller.compiler.small_values import SmallValues

TYPES = ["float32", "bfloat16"]
TINY = 2.0**-126  # The smallest normal number of both.

UNARY = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf exp exp2 expm1 floor
is_finite log log1p logistic neg round rsqrt sign sin sinh sqrt square tan tanh"""
BINARY = "add atan2 div eq ge gt le lt max min mul ne pow rem sub"


def compiled(function, *arguments, is_ieee=False):
    request = request_of(jax.jit(function, keep_unused=True), *arguments)
    request.is_ieee = is_ieee
    return worker.compile_program(request)


def evaluator(function, *examples, is_ieee=False):
    """`function`, which returns a dictionary, as an estimate works it out."""
    program = SmallValues(compiled(function, *examples, is_ieee=is_ieee))
    names = sorted(jax.eval_shape(function, *examples))

    def evaluate(*arguments):
        results = program.results({at: (x,) for at, x in enumerate(arguments)})
        return {name: results[at][0] for at, name in enumerate(names)}

    return evaluate


def subnormals(dtype, count):
    """Of both signs, from the smallest to the largest. Then the zeros that they stand for."""
    info = jnp.finfo(dtype)
    least = float(info.smallest_subnormal)
    x = np.resize([least, -least, TINY - least, least - TINY, TINY / 3, -TINY / 5, TINY / 2], count)
    return x.astype(info.dtype), (x * 0).astype(info.dtype)


def differing(ours, theirs):
    """The names of those that differ in any bit, other than a NaN's."""

    def bits(x):
        return np.where(x != x, np.zeros_like(x), x).tobytes(), (x != x).tobytes()

    return [name for name in ours if bits(ours[name]) != bits(theirs[name])]


def everything(x, y):
    results = {name: getattr(lax, name)(x) for name in UNARY.split()} | {"log2": jnp.log2(x)}
    results |= {name: getattr(lax, name)(x, y) for name in BINARY.split()}
    results |= {f"reversed {name}": getattr(lax, name)(y, x) for name in BINARY.split()}
    results |= {f"own {name}": getattr(lax, name)(x, x[::-1]) for name in BINARY.split()}
    for name in {"bool", "float32", "bfloat16", "float16", "float8_e5m2", "int32"} - {x.dtype.name}:
        results[f"to {name}"] = x.astype(name)
        results[f"through {name}"] = x.astype(name).astype("float32") * 1e30
    for name in ("sum", "max", "min", "prod", "argmax"):
        results[f"reduced {name}"] = getattr(x, name)()
        results[f"reduced {name} of rows"] = getattr(jnp.stack([x, x[::-1]]), name)(0)
    for name in ("cumsum", "cummax", "cummin"):
        results[name] = getattr(lax, name)(x)
    for name in ("add", "max", "min", "multiply"):
        results[f"scattered {name}"] = getattr(x.at[jnp.arange(len(x))[::-1]], name)(x)
    for precision in ("default", "high", "highest"):
        left, right = jnp.stack([x, x]), jnp.full((len(x), 2), 1e30, x.dtype)
        results[precision] = jnp.dot(left, right, precision=precision)
        results[f"outer {precision}"] = jnp.dot(left.T, right[:2], precision=precision)
    results["clamp"] = lax.clamp(-jnp.ones_like(x), x, jnp.ones_like(x))
    results["precision"] = lax.reduce_precision(x, 8, 3)
    results["window"] = lax.reduce_window(
        x, np.array(-np.inf, x.dtype), lax.max, (2,), (1,), "SAME"
    )
    return results


@pytest.mark.parametrize("count", [7, 300])  # NumPy has other loops for short arrays.
@pytest.mark.parametrize("dtype", TYPES)
def test_a_subnormal_operand_counts_as_zero_with_its_sign(dtype, count):
    x, zeros = subnormals(dtype, count)
    y = np.resize([0.0, -0.0, 1e30, -1, 0.5, np.inf, TINY, -TINY], count).astype(x.dtype)
    evaluate = evaluator(everything, x, y)
    assert differing(evaluate(x, y), evaluate(zeros, y)) == []


@pytest.mark.parametrize("dtype", TYPES)
def test_a_subnormal_result_is_zero_with_its_sign(dtype):
    def underflow(x, half, power):
        return {
            "product": x * half,
            "quotient": x / (1 / half),
            "difference": x * (1 + half) - x,
            "remainder": lax.rem(x * (1 + half), x),
            "exp": jnp.exp(power) * jnp.sign(x),
            "power": jnp.copysign(half**-power * half**40, x),
            "angle": lax.atan2(x, 1 / half),
            "sum": jnp.stack([x * (1 + half), -x]).sum(0),
            "matmul": jnp.dot(jnp.stack([x, x], 1), jnp.full((2, 2), 0.25, x.dtype))[:, 0],
        }

    arguments = [np.resize(x, 100).astype(jnp.dtype(dtype)) for x in ([TINY, -TINY], 0.5, -90)]
    results = evaluator(underflow, *arguments)(*arguments)
    assert [name for name, x in results.items() if x.any()] == []
    for name in results.keys() - {"sum", "matmul"}:  # Those start from +0.
        assert np.signbit(results[name]).tolist() == [False, True] * 50, name
    kept = evaluator(underflow, *arguments, is_ieee=True)(*arguments)
    assert [name for name in kept if not kept[name].all()] == []


@pytest.mark.parametrize("exponent", [0, 1, 127, 238, 239, 254, 255])
def test_rounding_to_bf16_flushes_first_and_takes_ties_to_even(exponent):
    endings = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF, *range(5, 0xFFFF, 251)], np.uint32)
    leading = np.arange(128, dtype=np.uint32)[:, None] << 16
    x = (exponent << 23 | leading | endings).view(np.float32)
    x = np.stack([x, -x])
    with np.errstate(invalid="ignore"):
        expected = np.where(abs(x) < TINY, x * 0, x).astype(jnp.bfloat16).astype(np.float32)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[:, ::-1, 1:], lambda x: x[0, 127]):
        with arithmetic.computing(is_ieee=False):
            rounded = arithmetic.round_to_bfloat16(view(x))
        assert differing({"x": rounded}, {"x": view(expected)}) == []


@pytest.mark.parametrize("dtype", TYPES)
def test_moving_a_subnormal_keeps_its_bits(dtype):
    def moves(x):
        words = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
        return {
            "reverse": x[::-1][::-1],
            "gather": x[np.arange(len(x))],
            "pad": jnp.pad(x, 1)[1:-1],
            "select": jnp.where(words > 0, x, 1),
            "bitcast": lax.bitcast_convert_type(words, x.dtype),
        }

    x, _ = subnormals(dtype, 20)
    results = evaluator(moves, x)(x)
    assert differing(results, dict.fromkeys(results, x)) == []


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2"])
def test_subnormals_of_a_short_range_are_normal_in_f32_and_stay(dtype):
    def double(x):
        return {
            "narrow": x + x,
            "wide": x.astype("f4") * 2,
            "back": (x.astype("f4") * 2).astype(dtype),
        }

    least = float(jnp.finfo(dtype).smallest_subnormal)
    x = np.full(40, least, dtype)
    assert {float(y) for each in evaluator(double, x)(x).values() for y in each} == {2 * least}


@pytest.mark.parametrize("is_ieee", [False, True])
@pytest.mark.parametrize("dtype", [*TYPES, "float16", "float64"])
def test_casts_saturate_and_nan_gives_the_largest_integer(x64, dtype, is_ieee):
    names = ["int4", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
    x = np.array([np.nan, -np.nan, np.inf, -np.inf, 2.75], jnp.dtype(dtype))
    results = evaluator(lambda x: {name: x.astype(name) for name in names}, x, is_ieee=is_ieee)(x)
    for name, result in results.items():
        info = jnp.iinfo(name)
        nan = 0 if is_ieee else info.max
        assert result.tolist() == [nan, nan, info.max, info.min, 2]


def test_the_mode_is_one_threads_and_ends_with_its_block():
    x, elsewhere = np.array(TINY / 2, np.float32), []
    go = threading.Event()
    other = threading.Thread(target=lambda: go.wait() and elsewhere.append(bool(x * 2 > 0)))
    other.start()
    with pytest.raises(KeyError), arithmetic.computing(is_ieee=False):
        here = bool(x * 2 > 0)
        go.set()
        other.join()
        raise KeyError
    assert (here, elsewhere, bool(x * 2 > 0)) == (False, [True], True)


def test_a_host_whose_mode_is_unknown_is_refused(monkeypatch):
    monkeypatch.setattr(arithmetic, "_HOST", ("Linux", "riscv64"))
    with pytest.raises(PodError, match=r"riscv64.*PODSIM_ARITHMETIC=ieee"):
        compiled(jnp.sin, array(4))
    compiled(jnp.sin, array(4), is_ieee=True)


def in_a_loop(x):
    return lax.fori_loop(0, 3, lambda _, x: jnp.fft.fft(x).real, x)


REFUSED = {
    "fft": (lambda x: jnp.fft.fft(x), "complex128"),
    "in a loop": (in_a_loop, "complex128"),
    "bitcast": (lambda x: lax.bitcast_convert_type(x, "int64"), "bits of a float64"),
    "halves": (lambda x: lax.bitcast_convert_type(x, "uint32"), "bits of a float64"),
    "signbit": (lambda x: jnp.signbit(x), "bits of a float64"),
    "nextafter": (lambda x: jnp.nextafter(x, 2 * x), "bits of a float64"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_tpu_refuses_is_refused_with_its_line(x64, name):
    function, what = REFUSED[name]
    with pytest.raises(PodError, match=rf"test_subnormals.py:\d+ .*{what}.*=ieee") as raised:
        compiled(function, array(4, dtype="float64"))
    assert raised.value.code == Code.INVALID_ARGUMENT
    compiled(function, array(4, dtype="float64"), is_ieee=True)


def test_a_complex128_argument_is_refused_even_if_nothing_reads_it(x64):
    with pytest.raises(PodError, match=r"argument `z` .* complex128\[4\]"):
        compiled(lambda x, z: x + 1, array(4), array(4, dtype="complex128"))


def test_the_rest_of_float64_is_accepted(x64):
    def ordinary(key, x):
        noise = jax.random.uniform(key, x.shape, x.dtype)  # It bitcasts integers to f64.
        return jnp.sort(x + noise), jnp.linalg.qr(x)[0], jax.scipy.special.erf(x), x.argmax()

    assert compiled(ordinary, jax.random.key(0), array(4, 4, dtype="float64")).results


@pytest.mark.parametrize("dtype", TYPES)
def test_chips_flush_in_kernels_and_in_the_sums_of_collectives(pod, dtype):
    def spread(x):
        return x * 2, lax.psum(x, "a"), lax.pmax(x, "a"), lax.ppermute(x, "a", [(0, 1), (1, 0)])

    x, zeros = subnormals(dtype, 14)
    *computed, moved = per_device(spread, make_mesh(a=2))(x)
    assert [np.asarray(each).tobytes() for each in computed] == [zeros.tobytes()] * 3
    assert np.asarray(moved).tobytes() == x.tobytes()


def test_an_unknown_arithmetic_is_refused(monkeypatch):
    monkeypatch.setenv("PODSIM_ARITHMETIC", "cpu")
    with pytest.raises(podsim.PodsimError, match="must be 'tpu' or 'ieee', not 'cpu'"):
        podsim.launch("v5e-1")
