"""Causal attention in blocks, as FlashAttention-2 computes it (Dao 2023, arXiv:2307.08691).

No sequence-by-sequence matrix is stored, and blocks above the diagonal are skipped.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

# The most positions and heads in a block, so that its scores stay in VMEM.
_BLOCK = 1024
_GROUP = 4
_MASKED = -1e30


def attention(q: Array, k: Array, v: Array) -> Array:
    """q is [batch, position, head, width]. k and v may have fewer heads, each shared by a group."""
    batch, length, heads, width = q.shape
    if copies := heads // k.shape[2] // math.gcd(heads // k.shape[2], _GROUP) - 1:
        k, v = (jnp.repeat(x, 1 + copies, 2) for x in (k, v))
    count = -(-length // _BLOCK)
    size = -(-length // count)

    def blocks(x: Array) -> Array:  # [batch * key head, block, group, position, width]
        x = jnp.pad(x, ((0, 0), (0, count * size - length), (0, 0), (0, 0)))
        x = x.reshape(batch, count, size, k.shape[2], -1, width).transpose(0, 3, 1, 4, 2, 5)
        return x.reshape(-1, *x.shape[2:])

    result = _attend(blocks(q / math.sqrt(width)), blocks(k)[:, :, 0], blocks(v)[:, :, 0])
    result = result.reshape(batch, -1, *result.shape[1:]).transpose(0, 2, 4, 1, 3, 5)
    return jnp.reshape(result, (batch, -1, heads, width))[:, :length]


def _scores(q: Array, k: Array, row: Array, column: Array) -> Array:
    """[group, query, key], for one block of queries and one of keys."""
    positions = jnp.arange(len(k))
    is_visible = (row - column) * len(k) + positions[:, None] >= positions
    scores = jnp.einsum("gqd,kd->gqk", q, k, preferred_element_type=jnp.float32)
    return jnp.where(is_visible, scores, _MASKED)


def _up_to_diagonal(row: Array, count: int, visit: Callable[[Array, Any], Any], start: Any) -> Any:
    def turn(column: Array, carried: Any) -> Any:
        return lax.cond(column <= row, visit, lambda _, carried: carried, column, carried)

    return lax.fori_loop(0, count, turn, start)


def _forward(q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    """One key head. It also returns the logarithm of each query's total weight."""

    def one_row(row: Array) -> tuple[Array, Array]:
        def visit(column: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, ...]:
            peak, total, mixed = carried
            scores = _scores(q[row], k[column], row, column)
            new_peak = jnp.maximum(peak, scores.max(-1))
            weights, fade = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
            added = _product("gqk,kd->gqd", weights.astype(v.dtype), v[column])
            return new_peak, fade * total + weights.sum(-1), fade[..., None] * mixed + added

        nothing = jnp.zeros(q.shape[1:3], jnp.float32)
        start = nothing + _MASKED, nothing, jnp.zeros(q.shape[1:], jnp.float32)
        peak, total, mixed = _up_to_diagonal(row, len(k), visit, start)
        return (mixed / total[..., None]).astype(q.dtype), peak + jnp.log(total)

    results: tuple[Array, Array] = lax.map(one_row, jnp.arange(len(q)))
    return results


def _backward(
    q: Array, k: Array, v: Array, result: Array, log_total: Array, d_result: Array
) -> tuple[Array, Array, Array]:
    """One key head. The weights are computed again, a block at a time."""

    def one_row(d_keys: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        mean = (d_result[row].astype(jnp.float32) * result[row]).sum(-1, keepdims=True)

        def visit(column: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, ...]:
            d_q, d_k, d_v = carried
            weights = jnp.exp(_scores(q[row], k[column], row, column) - log_total[row][..., None])
            d_weights = _product("gqd,kd->gqk", d_result[row], v[column])
            d_scores = (weights * (d_weights - mean)).astype(q.dtype)
            return (
                d_q + _product("gqk,kd->gqd", d_scores, k[column]),
                _add_at(d_k, column, _product("gqk,gqd->kd", d_scores, q[row])),
                _add_at(
                    d_v, column, _product("gqk,gqd->kd", weights.astype(q.dtype), d_result[row])
                ),
            )

        start = jnp.zeros(q.shape[1:], jnp.float32), *d_keys
        d_q, d_k, d_v = _up_to_diagonal(row, len(k), visit, start)
        return (d_k, d_v), d_q.astype(q.dtype)

    nothing = jnp.zeros(k.shape, jnp.float32)
    (d_k, d_v), d_q = lax.scan(one_row, (nothing, nothing), jnp.arange(len(q)))
    return d_q, d_k.astype(k.dtype), d_v.astype(v.dtype)


def _product(pattern: str, x: Array, y: Array) -> Array:
    return jnp.einsum(pattern, x, y, preferred_element_type=jnp.float32)


def _add_at(blocks: Array, at: Array, block: Array) -> Array:
    return jnp.asarray(lax.dynamic_update_index_in_dim(blocks, blocks[at] + block, at, 0))


def _each_head(function: Callable[..., Any], *arrays: Array) -> Any:
    """`lax.map`, as a while loop. From a scan, JAX would lift every block's mask, and store it."""

    def turn(carried: tuple[Array, Any]) -> tuple[Array, Any]:
        at, stacks = carried
        results = function(*(x[at] for x in arrays))
        store = functools.partial(lax.dynamic_update_index_in_dim, index=at, axis=0)
        return at + 1, jax.tree.map(store, stacks, results)

    shapes = jax.eval_shape(jax.vmap(function), *arrays)
    start = jnp.int32(0), jax.tree.map(jnp.zeros_like, shapes)
    return lax.while_loop(lambda carried: carried[0] < len(arrays[0]), turn, start)[1]


@jax.custom_vjp
def _attend(q: Array, k: Array, v: Array) -> Array:
    return _attend_and_keep(q, k, v)[0]


def _attend_and_keep(q: Array, k: Array, v: Array) -> tuple[Array, tuple[Array, ...]]:
    result, log_total = checkpoint_name(_each_head(_forward, q, k, v), "context")
    return result, (q, k, v, result, log_total)


_attend.defvjp(_attend_and_keep, lambda kept, d: _each_head(_backward, *kept, d))
