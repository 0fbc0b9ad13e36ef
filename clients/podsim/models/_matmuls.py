"""Plain and grouped matmuls, in bf16 or quantised."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu import megablox

from podsim.models._setup import Setup

NARROW = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn, "int4": jnp.int4}
PRECISIONS = ("bf16", "fp8", "int8")

_TILES = (512, 1024, 1024)  # MaxText's: rows, depth and columns.
_OVER_ROWS = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


class Quantised(NamedTuple):
    values: Any
    scales: Any  # They broadcast to the values.


def quantise(x: Array, name: str, axis: int | None) -> Quantised:
    """With one scale along the axis, or for all."""
    dtype = NARROW[name]
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    most = float((jnp.iinfo if is_integer else jnp.finfo)(dtype).max)
    scales = jnp.maximum(jnp.abs(x).max(axis, keepdims=axis is not None), 1e-20) / most
    scaled = jnp.clip(x * (1 / scales), -most, most)
    return Quantised((jnp.round(scaled) if is_integer else scaled).astype(dtype), scales)


def matmul(x: Array, weight: Any, setup: Setup) -> Array:
    if isinstance(weight, Quantised):
        return jnp.multiply(_with_stored(x, weight.values, None, setup), weight.scales[0])
    if setup.precision == "bf16":
        return jnp.asarray(x @ weight.astype(x.dtype))
    return _narrow(x, weight.astype(x.dtype), None, setup.precision)


def grouped(x: Array, weights: Any, sizes: Array, setup: Setup) -> Array:
    """Each group of rows by its own matrix. Rows after the last group are undefined."""
    if isinstance(weights, Quantised):  # megablox takes only bf16 and f32.
        scales = by_row(weights.scales[:, 0], sizes, len(x))
        return _with_stored(x, weights.values, sizes, setup) * scales
    if setup.precision != "bf16":
        return _narrow(x, weights, sizes, setup.precision)
    if not setup.rules["queries"]:  # A server's rows are mostly too few to fill the kernel's tiles.
        return _product(x, weights, sizes, x.dtype)
    rows = _tiles(len(x), 1, 1)[0]
    padded = jnp.pad(x, ((0, -len(x) % rows), (0, 0)))
    result = megablox.gmm(padded, weights, sizes, x.dtype, _tiles, interpret=not setup.is_on_tpu)
    return jnp.asarray(result[: len(x)])


def by_row(vectors: Array, sizes: Array, rows: int) -> Array:
    """Each group's vector in each of its rows, and zeros after the last."""
    ends, at = jnp.cumsum(sizes), jnp.arange(rows)[:, None]
    return ((ends - sizes <= at) & (at < ends)).astype(vectors.dtype) @ vectors


def _tiles(*sides: int) -> tuple[int, ...]:
    return tuple(min(most, -(-side // 128) * 128) for side, most in zip(sides, _TILES, strict=True))


def _product(x: Array, y: Array, sizes: Array | None, dtype: Any) -> Array:
    if sizes is None:
        return jnp.dot(x, y, preferred_element_type=dtype)
    return lax.ragged_dot(x, y, sizes, preferred_element_type=dtype)


def _with_stored(x: Array, values: Array, sizes: Array | None, setup: Setup) -> Array:
    if setup.precision == "bf16":
        return _product(x, values.astype(x.dtype), sizes, x.dtype)
    narrow = quantise(x, setup.precision, -1)
    return jnp.asarray(_product(narrow.values, values, sizes, x.dtype) * narrow.scales)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _narrow(x: Array, y: Array, sizes: Array | None, precision: str) -> Array:
    """The product and both its gradients, each of operands with one scale for a whole array."""
    return _narrow_and_keep(x, y, sizes, precision)[0]


def _narrow_and_keep(x: Array, y: Array, sizes: Array | None, precision: str) -> tuple[Array, Any]:
    left, right = quantise(x, precision, None), quantise(y, precision, None)
    result = _product(left.values, right.values, sizes, x.dtype) * (left.scales * right.scales)
    return result, (left, right, sizes)


def _narrow_gradients(precision: str, kept: Any, d_result: Array) -> tuple[Array, Array, None]:
    (left, right, sizes), dtype = kept, d_result.dtype
    d = quantise(d_result, precision, None)
    d_left = _product(d.values, right.values.mT, sizes, dtype)
    if sizes is None:
        rows = range(d_result.ndim - 1)
        d_right = lax.dot_general(left.values, d.values, ((rows, rows), ((), ())), None, dtype)
    else:
        d_right = lax.ragged_dot_general(left.values, d.values, sizes, _OVER_ROWS, None, dtype)
    return d_left * (d.scales * right.scales), d_right * (d.scales * left.scales), None


_narrow.defvjp(_narrow_and_keep, _narrow_gradients)
