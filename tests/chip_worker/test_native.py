"""Machine code gives NumPy's very bits."""

import ctypes
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from chip_worker import native
from chip_worker.ir import dtypes
from chip_worker.native import emitting, loops, machine
from chip_worker.ops import arithmetic, elementwise, fusing, inlining
from chip_worker.ops.combiners import COMBINERS
from chip_worker.ops.kernel import Kernel
from chip_worker.scratchpad import Scratchpad
from compiling import plan

SHAPE = (5, 37, 41)
EDGES = [0, 1e-45, 1e-39, 1.1754942e-38, 1.1754944e-38, 1, 1.00390625, 1.01171875]


@pytest.fixture
def answers(monkeypatch):
    """Whether each call of a loop did its work. No loop is compiled yet."""
    found, call = [], native.Loop.__call__
    monkeypatch.setattr(loops, "_code_of", loops.functools.cache(loops._Code))
    monkeypatch.setattr(loops, "_binder", loops._binder.__wrapped__)

    def noting(self, *arrays):
        found.append(is_on[0] and call(self, *arrays))
        return found[-1]

    is_on = [True]
    monkeypatch.setattr(native.Loop, "__call__", noting)
    monkeypatch.setattr(loops, "_hot_work", 0)
    monkeypatch.setattr(native, "is_on", is_on, raising=False)
    return found


def both_ways(function, *, is_ieee):
    """The bytes and strides of its results: with machine code, and with NumPy alone."""
    found = []
    for native.is_on[0] in (True, False):
        with arithmetic.computing(is_ieee=is_ieee):
            found.append([(x.tobytes(), x.strides) for x in map(np.asarray, function())])
    return found


def operand(value, seed, with_nan=False):
    """Dense, transposed or repeated, and a third of it at the edges of the floats."""
    random = np.random.default_rng(seed)
    shape = value.shape[::-1] if seed % 3 == 1 else value.shape
    if dtypes.kind(value.dtype) == "f":
        edges = random.choice(EDGES + [np.nan] * with_nan, shape) * random.choice([1, -1], shape)
        x = np.where(random.random(shape) < 0.3, edges, random.normal(size=shape))
    else:
        x = random.integers(0, 2 if value.dtype == bool else 1 << 32, shape)
    x = np.asarray(x).astype(value.dtype)
    repeated = np.broadcast_to(x[..., :1], shape) if shape else x
    return (x, x.T, repeated)[seed % 3]


def floats(x, y, z):
    ordered = [x == y, x != y, x < y, x <= y, x > y, x >= y]
    safe = jnp.exp(y)
    exact = [x + y, x - y, x * y + z, x / safe, -x, lax.sqrt(jnp.abs(x)), lax.rsqrt(safe)]
    chosen = [lax.max(x, y), lax.min(x, y), jnp.where(x > y, x, y), jnp.where(z < 0, x, y)]
    cast = [x.astype("f4"), (x * y).astype(jnp.bfloat16), (x > z).astype(x.dtype)]
    return ordered, exact, chosen, cast


def integers(x, y, z):
    bits = [x & y, x | y, x ^ y, ~x, x + y, x - y, x * y, jnp.where(x < z, x, y), x.astype("f4")]
    return bits, (x < y) & (y >= z), (x == y) | ~(x > z), (x <= y) ^ (x != z), (x < y) < (y < z)


def staged(x, y, z):
    """NumPy's own ops and reductions come between the stages."""
    weights = jnp.exp(x * y - z)
    smooth = jnp.tanh(weights * x) * (weights + y)
    return weights, smooth, (smooth * z).sum(-1), (x + y).max(0), weights.astype("f2") * 2


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        *((function, dtype) for function in (floats, staged) for dtype in ("f4", jnp.bfloat16)),
        *((integers, dtype) for dtype in ("i4", "u4")),
    ],
)
def test_kernels_have_the_same_bits_either_way(answers, function, dtype):
    main = inlining.inline(plan(function, *[jax.ShapeDtypeStruct(SHAPE, dtype)] * 3).main)
    kernels = [op for op in main.walk() if op.name == "vector_loop"]
    for op in kernels:
        op = op.with_attributes(tile=tuple(min(side, 32) for side in op["tile"]))
        kernel = Kernel(op, Scratchpad(1 << 27))
        for first, is_ieee, with_nan in ((0, False, False), (0, True, False), (0, False, True)):
            operands = [operand(x, first + at, with_nan) for at, x in enumerate(op.operands)]
            del answers[:]
            ours, numpys = both_ways(lambda: kernel(*operands), is_ieee=is_ieee)  # noqa: B023
            assert ours == numpys
            has_code = any(stage.recipe for stage in fusing.stages(op.body))
            assert with_nan or any(answers) or not has_code
    assert any(stage.recipe for op in kernels for stage in fusing.stages(op.body))


@pytest.mark.parametrize("is_ieee", [False, True])
def test_casts_and_extrema_have_the_same_bits_either_way(answers, is_ieee):
    halves = np.arange(1 << 16, dtype=np.uint32)
    x = ((halves << 16)[:, None] + np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")).view(
        "f4"
    )
    x = x[~np.isnan(x).any(1)]

    def results():
        narrow = dtypes.narrow(x.T, dtypes.BFLOAT16)
        extrema = [COMBINERS[name](x.T, -x.T[::-1]) for name in ("maximum", "minimum")]
        rounded = arithmetic.round_to_bfloat16(x[::-2]), dtypes.round_to(x.T, dtypes.BFLOAT16)
        chosen = elementwise.select(x > 1, x, x[::-1])
        return narrow, dtypes.widen(narrow), *rounded, *extrema, chosen

    ours, numpys = both_ways(results, is_ieee=is_ieee)
    assert ours == numpys
    assert all(answers[:7])


def test_every_op_that_is_fused_has_a_rule():
    assert {(name, kind) for name, kinds in fusing.PLAIN.items() for kind in kinds} <= {
        *emitting.RULES
    }


def test_arrays_and_tuples_have_their_addresses_where_the_code_looks():
    x = np.arange(8)[3:]
    pair = (None, x)
    second = id(pair) + emitting.ITEMS_OFFSET + tuple.__itemsize__
    assert ctypes.c_void_p.from_address(second).value == id(x)
    assert ctypes.c_void_p.from_address(id(x) + emitting.DATA_OFFSET).value == x.ctypes.data


def copies(x):
    """As a new process would, which has compiled nothing."""
    loops._code_of.cache_clear()
    out = np.zeros_like(x)
    return native.Loop(native.Recipe(1, (), (0,)))(x, out) and (out == x).all()


def test_one_process_compiles_a_loop_for_all_and_none_waits(answers, monkeypatch, tmp_path):
    monkeypatch.setattr(loops, "_shared_folder", tmp_path)
    x = np.arange(100, dtype="f4")
    assert copies(x)
    monkeypatch.setattr(machine, "compile_module", None)
    assert copies(x)
    next(file for file in tmp_path.iterdir() if not file.suffix).unlink()  # Only its claim is left.
    assert not copies(x)


def test_numpy_does_what_is_cold_or_cannot_be_loaded(answers, monkeypatch):
    def refuse():
        raise PermissionError("This host lets no process make code.")

    x = np.arange(100, dtype="f4")
    with monkeypatch.context() as patch:
        patch.setattr(loops, "_hot_work", math.inf)
        assert not copies(x)
    monkeypatch.setattr(machine, "_engine", refuse)
    assert not copies(x)
