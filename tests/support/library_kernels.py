"""The kernels that JAX and tokamax ship, at small sizes, each with its meaning in `jax.numpy`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import (
    flash_attention,
    matmul,
    megablox,
    paged_attention,
    ragged_paged_attention,
    splash_attention,
)

from helpers import normal

GROUP_SIZES = np.array([70, 0, 190, 124], np.int32)  # They straddle the tiles of 128 rows.


class Case(NamedTuple):
    kernel: Callable
    reference: Callable
    arguments: tuple


def operand(*shape, seed=0):
    return (0.4 * normal(*shape, seed=seed)).astype(jnp.bfloat16)


def wide(*arrays):
    return [x.astype(jnp.float32) for x in arrays]


def attention(q, k, v, is_visible):
    q, k, v = wide(q, k, v)
    return jax.nn.softmax(q @ k.mT, where=is_visible) @ v


def causal(q, k, v):
    return attention(q, k, v, np.tri(q.shape[-2], dtype=bool))


def grouped(x, weights, sizes):
    groups = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(x))
    x, weights = wide(x, weights)
    return jnp.einsum("mk,mkn->mn", x, weights[groups])


def differentiated(case, count):
    """Also the gradients of the first `count` arguments."""

    def transform(function):
        def both(*arguments):
            def partial(*floats):
                return function(*floats, *arguments[count:]).astype(jnp.float32)

            result, backward = jax.vjp(partial, *arguments[:count])
            return result, backward(normal(*result.shape, seed=7))

        return both

    return Case(transform(case.kernel), transform(case.reference), case.arguments)


def queries_keys_values(*shape):
    return tuple(operand(*shape, seed=seed) for seed in range(3))


def jax_matmul():
    kernel = functools.partial(matmul.matmul, block_shape=(128, 256), block_k=128)
    return Case(kernel, lambda x, y: jnp.dot(*wide(x, y)), (operand(256, 512), operand(512, 256)))


def flash():
    kernel = functools.partial(flash_attention.flash_attention, causal=True)
    return differentiated(Case(kernel, causal, queries_keys_values(2, 1, 256, 128)), 3)


def splash():
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((384, 384))] * 2)

    def kernel(*arrays):
        return splash_attention.make_splash_mha_single_device(mask)(*arrays)

    return differentiated(Case(kernel, causal, queries_keys_values(2, 384, 128)), 3)


def megablox_gmm():
    kernel = functools.partial(megablox.gmm, tiling=(128, 128, 128))
    arguments = operand(384, 256), operand(4, 256, 128), GROUP_SIZES
    return differentiated(Case(kernel, grouped, arguments), 2)


def page_tables(sequences, pages):
    order = np.random.default_rng(1).permutation(sequences * pages)
    return order.astype(np.int32).reshape(sequences, pages)


def paged():
    """Three sequences of up to 8 pages of 16 tokens, with 4 query heads to each of 2 key heads."""

    def reference(q, keys, values, lengths, tables):
        k, v = (x[:, tables].reshape(2, 3, 128, 128).swapaxes(0, 1) for x in (keys, values))
        is_visible = (jnp.arange(128) < lengths[:, None])[:, None, None]
        return attention(q.reshape(3, 2, 4, 128), k, v, is_visible).reshape(q.shape)

    kernel = functools.partial(paged_attention.paged_attention, pages_per_compute_block=2)
    cache = operand(2, 24, 16, 128, seed=1), operand(2, 24, 16, 128, seed=2)
    lengths = np.array([5, 128, 77], np.int32)
    return Case(kernel, reference, (operand(3, 8, 128), *cache, lengths, page_tables(3, 8)))


def ragged_paged():
    """One token of a long sequence, and 23 that end a short one. Keys and values alternate."""
    ends, lengths = np.array([0, 1, 24], np.int32), np.array([121, 30], np.int32)

    def kernel(q, cache, lengths, tables, ends):
        return ragged_paged_attention.ragged_paged_attention(
            q, cache, lengths, tables, ends, jnp.array([2]), num_kv_pages_per_block=4
        )

    def reference(q, cache, lengths, tables, ends):
        owner = (jnp.arange(24) >= ends[1]).astype(int)
        seen = lengths[owner] - (ends[owner + 1] - 1 - jnp.arange(24))
        tokens = cache[tables[owner]].reshape(24, 128, 2, 2, 128)
        k, v = tokens.transpose(3, 0, 2, 1, 4)
        is_visible = (jnp.arange(128) < seen[:, None])[:, None, None]
        return attention(q.reshape(24, 2, 4, 128), k, v, is_visible).reshape(q.shape)

    arrays = operand(24, 8, 128), operand(16, 16, 4, 128, seed=1)
    return Case(kernel, reference, (*arrays, lengths, page_tables(2, 8), ends))


def import_tokamax():
    import tokamax
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Or it would take pytest's command line for its own.
    return tokamax


def tokamax_attention():
    def kernel(*arrays):
        options = {"is_causal": True, "scale": 1.0, "implementation": "mosaic"}
        return import_tokamax().dot_product_attention(*arrays, **options)

    def reference(*arrays):
        return causal(*(x.swapaxes(1, 2) for x in arrays)).swapaxes(1, 2)

    return differentiated(Case(kernel, reference, queries_keys_values(1, 256, 2, 128)), 3)


def tokamax_gmm():
    def kernel(*arrays):
        return import_tokamax().ragged_dot(*arrays, implementation="mosaic")

    arguments = operand(384, 256), operand(4, 256, 128), GROUP_SIZES
    return differentiated(Case(kernel, grouped, arguments), 2)


CASES = [
    jax_matmul,
    flash,
    splash,
    megablox_gmm,
    paged,
    ragged_paged,
    tokamax_attention,
    tokamax_gmm,
]


def assert_near(results, expected):
    """Within what bf16 products allow, as a share of each array's largest element."""
    for ours, theirs in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        np.testing.assert_allclose(ours, theirs, atol=0.015 * np.abs(theirs).max())
