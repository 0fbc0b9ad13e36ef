"""How the cost of each kind of op grows, and how the kinds compare."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from compiling import array, plan, slice_with
from pod_controller.compiler.cost import mxu, vector

CHIP = slice_with("v5e-1").chip
F32, S32 = jnp.float32, jnp.int32
SHAPE = 256, 1024


def ops_of(name, function, *arguments):
    return [op for op in plan(function, *arguments).main.walk() if op.name == name]


def cycles(name, function, *arguments, chip=CHIP):
    return sum(vector.cycles(op, chip) for op in ops_of(name, function, *arguments))


def slots(name, function, *types):
    with jax.enable_x64():
        (op,) = ops_of(name, function, *(array(*SHAPE, dtype=dtype) for dtype in types))
    return vector.slots(op, CHIP)


def alu_seconds(function, *arguments):
    """On a chip so slow that only its ALUs count."""
    return plan(function, *arguments, clock_ghz=0.001).seconds


def read(table, at):
    return table[at]


def add_at(table, at):
    return table.at[at].add(1)


@pytest.mark.parametrize(
    ("name", "function", "width", "steps"),
    [
        ("gather", read, (), 2),
        ("gather", read, (128,), 1),
        ("gather", read, (512,), 4),
        ("scatter", add_at, (128,), 2),
    ],
)
def test_indices_are_taken_one_at_a_time(name, function, width, steps):
    (op,) = ops_of(name, function, array(512, *width, dtype=F32), array(8, 500, dtype=S32))
    assert vector.serial_indices(op) == 4000
    each = steps * CHIP.index_nanoseconds * CHIP.clock_ghz
    assert vector.cycles(op, CHIP) == pytest.approx(4000 * each)


def test_two_cores_share_a_gather_but_not_a_scatter():
    arguments = array(512, dtype=F32), array(4000, dtype=S32)
    megacore = slice_with("v5e-1", cores=2).chip
    for name, function, share in (("gather", read, 0.5), ("scatter", add_at, 1)):
        (op,) = ops_of(name, function, *arguments)
        assert vector.cycles(op, megacore) == share * vector.cycles(op, CHIP)


def test_a_gather_of_whole_tiles_goes_nearly_as_fast_as_a_copy():
    gather = plan(read, array(32768, 16, 512), array(8192, dtype=S32))
    assert gather.seconds < 1.1 * plan(jnp.negative, array(8192, 8192)).seconds


def test_top_k_costs_a_whole_sort_unless_k_is_one():
    x = array(*SHAPE, dtype=F32)
    best, few, many = (cycles("topk", lambda x, k=k: lax.top_k(x, k), x) for k in (1, 2, 100))
    assert few == many == cycles("sort", jnp.argsort, x)
    assert best < few / 50


def test_a_sort_takes_the_rounds_of_a_bitonic_network():
    short, long = (cycles("sort", jnp.sort, array(2**20 // n, n, dtype=F32)) for n in (256, 4096))
    assert long / short == pytest.approx((12 * 13) / (8 * 9))


def test_a_stable_sort_carries_positions():
    x = array(*SHAPE, dtype=F32)
    unstable = cycles("sort", lambda x: jnp.sort(x, stable=False), x)
    assert cycles("sort", jnp.sort, x) == cycles("sort", jnp.argsort, x) > 1.5 * unstable


def test_a_running_total_is_quadratic_only_within_a_piece():
    short, piece, long = (
        cycles("reduce_window", lambda x: x.cumsum(0), array(n, 2**22 // n, dtype=F32))
        for n in (16, 128, 8192)
    )
    assert piece == 8 * short
    assert piece < long < 1.02 * piece


def test_a_pool_reads_the_whole_of_each_window():
    def pool(side):
        return lambda x: lax.reduce_window(x, 0.0, lax.add, (side, 1, 1), (side, 1, 1), "VALID")

    x = array(256, 8, 128, dtype=F32)
    assert cycles("reduce_window", pool(2), x) == cycles("reduce_window", pool(128), x)


def test_a_fourier_transform_takes_a_matmul_for_each_stage():
    one, two, three = (
        cycles("fft", jnp.fft.fft, array(2**24 // n, n, dtype=jnp.complex64))
        for n in (128, 128**2, 128**3)
    )
    assert (two, three) == pytest.approx((2 * one, 3 * one))
    flops = 24 * 2 * 128 * 2**24
    assert one / (CHIP.clock_ghz * 1e9) == pytest.approx(flops / mxu.peak_flops(CHIP), rel=0.15)


def test_special_functions_run_beside_the_alus():
    x = array(*SHAPE, dtype=F32)
    alone = alu_seconds(jnp.tanh, x)
    assert alu_seconds(lambda x: jnp.tanh(x * x + x), x) == pytest.approx(alone)
    assert alu_seconds(lambda x: jnp.tanh(jnp.tanh(x)), x) == pytest.approx(2 * alone, rel=0.01)


def test_integers_multiply_in_pieces_and_divide_bit_by_bit():
    assert slots("multiply", lax.mul, F32, F32) == slots("multiply", lax.mul, jnp.int8, jnp.int8)
    assert slots("multiply", lax.mul, S32, S32) == 4 * slots("add", lax.add, S32, S32)
    assert slots("divide", lax.div, S32, S32) > 32 * slots("divide", lax.div, F32, F32)


@pytest.mark.parametrize(("name", "function"), [("divide", lax.div), ("remainder", jnp.remainder)])
def test_dividing_by_a_scalar_takes_no_long_division(name, function):
    by_scalar = slots(name, lambda x: function(x, jnp.int32(7)), S32)
    assert by_scalar < slots(name, function, S32, S32) / 10


@pytest.mark.parametrize(
    ("name", "function", "narrow", "wide", "least"),
    [
        ("add", jnp.add, S32, jnp.int64, 3),
        ("multiply", jnp.multiply, S32, jnp.int64, 3),
        ("compare", jnp.less, S32, jnp.int64, 3),
        ("add", jnp.add, F32, jnp.float64, 10),
        ("exponential", lambda x, y: jnp.exp(x), F32, jnp.float64, 50),
        ("multiply", jnp.multiply, F32, jnp.complex64, 6),
    ],
)
def test_wide_types_are_imitated_with_pairs(name, function, narrow, wide, least):
    assert slots(name, function, wide, wide) >= least * slots(name, function, narrow, narrow)


def test_rbg_draws_bits_more_cheaply_than_threefry():
    def draw(impl):
        return lambda key: jax.random.bits(jax.random.wrap_key_data(key, impl=impl), (1024, 1024))

    threefry = alu_seconds(draw("threefry2x32"), array(2, dtype=jnp.uint32))
    assert alu_seconds(draw("rbg"), array(4, dtype=jnp.uint32)) < 0.8 * threefry
    # Twenty rounds, each of an addition, a rotation in three steps, and an exclusive or.
    assert threefry > 100 * alu_seconds(jnp.negative, array(1024, 1024, dtype=F32))


@pytest.mark.parametrize(
    ("operands", "result", "passes"), [(S32, S32, 10), (jnp.int16, S32, 4), (jnp.int16, None, 3)]
)
def test_the_mxu_multiplies_wide_integers_a_byte_at_a_time(operands, result, passes):
    x = array(256, 256, dtype=operands)
    (op,) = ops_of("dot_general", lambda x: lax.dot(x, x, preferred_element_type=result), x)
    assert mxu.speed(op, CHIP) == 1 / passes


def test_only_long_work_meets_the_power_limit():
    def slowdown(side):
        arrays = array(side, side), array(side, side)
        held, free = (plan(jnp.dot, *arrays, slice="v6e-1", power_share=x) for x in (0.8, 1))
        return held.seconds / free.seconds

    assert slowdown(4096) == 1
    assert 1.15 < slowdown(16384) < slowdown(32768) == pytest.approx(1.25, rel=0.02)
