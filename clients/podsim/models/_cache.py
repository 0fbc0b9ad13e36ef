"""A layer's cache of keys and values, and attention of one new token to it.

An entry is [batch, head, slot, width]. A position's slot is its remainder by the number of slots,
so a layer with a window needs no more than that. Latent attention has one entry, of one head.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from podsim.models import _attention, _layers, _matmuls
from podsim.models._config import Kind, Latent
from podsim.models._layers import Layer
from podsim.models._matmuls import Quantised
from podsim.models._setup import Setup


def shapes(kind: Kind, batch: int, capacity: int, setup: Setup) -> list[tuple[int, ...]]:
    config, slots = setup.config, min(capacity, kind.window or capacity)
    if config.latent:
        return [(batch, 1, slots, config.latent.rank + config.latent.rotary_width)]
    return [(batch, _layers.key_heads(setup), slots, config.head_width)] * 2


def stored(x: Array, type_name: str, setup: Setup) -> Any:
    entry = x if type_name == "bf16" else _matmuls.quantise(x, type_name, -1)
    return jax.tree.map(lambda each: setup.split(each, "batch", "columns"), entry)


def prefill(layer: Layer, h: Array, capacity: int, type_name: str) -> tuple[Array, list[Any]]:
    """Attention over a whole prompt, and the entries that it leaves."""
    if latent := layer.setup.config.latent:
        q, *kept = layer.queries_and_latent(h, latent)
        k, v = layer.keys_and_values(kept[0], latent)
    else:
        q, k, v = layer.queries_keys_values(h)
        kept = [k, v]
    length, slots = h.shape[1], min(capacity, layer.kind.window or capacity)

    def entry(x: Array) -> Any:
        x = x.swapaxes(1, 2)
        if length > slots:
            x = jnp.roll(x[:, :, -slots:], length, 2)
        padding = [(0, 0), (0, 0), (0, slots - x.shape[2]), (0, 0)]
        return stored(jnp.pad(x, padding), type_name, layer.setup)

    return layer.attention(q, k, v), list(map(entry, kept))


def decode(layer: Layer, h: Array, entries: list[Any], type_name: str) -> tuple[Array, list[Any]]:
    """Attention of the one position that `h` has, and the entries with that in them."""
    latent, position = layer.setup.config.latent, layer.positions[0]
    q, *new = layer.queries_and_latent(h, latent) if latent else layer.queries_keys_values(h)

    def put(old: Array, x: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(old, x, position % old.shape[2], 2)

    entries = [
        jax.tree.map(put, old, stored(x.swapaxes(1, 2), type_name, layer.setup))
        for old, x in zip(entries, new, strict=True)
    ]
    if latent:
        return _attend_to_latent(layer, q[:, 0], entries[0], latent), entries
    return _attend(layer, q[:, 0], *entries), entries


def _attend_to_latent(layer: Layer, q: Array, entry: Any, latent: Latent) -> Array:
    """The matrices that would make keys and values are applied to the query and the result."""

    def by_head(name: str) -> Array:
        weight = layer.weights[name]
        if isinstance(weight, Quantised):
            weight = weight.values.astype(q.dtype) * weight.scales
        return jnp.reshape(weight, (latent.rank, q.shape[1], -1))

    plain, rotary = jnp.split(q, [q.shape[-1] - latent.rotary_width], -1)
    q = jnp.concatenate([jnp.einsum("bhd,rhd->bhr", plain, by_head("k")), rotary], -1)
    vectors = jax.tree.map(lambda x: x[..., : latent.rank], entry)
    return jnp.einsum("bhr,rhd->bhd", _attend(layer, q, entry, vectors), by_head("v"))


def _attend(layer: Layer, q: Array, keys: Any, values: Any) -> Array:
    """`q` and the result are [batch, head, width]."""
    config, position = layer.setup.config, layer.positions[0]
    (k, k_scales), (v, v_scales) = (
        (x.values.astype(q.dtype), x.scales.mT) if isinstance(x, Quantised) else (x, 1)
        for x in (keys, values)
    )
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    scores = jnp.einsum("bkgd,bksd->bkgs", grouped, k, preferred_element_type="f4") * k_scales
    if config.attention_cap:
        scores = config.attention_cap * jnp.tanh(scores / config.attention_cap)
    held = position - (position - jnp.arange(k.shape[2])) % k.shape[2]
    first = _attention.first_visible(position, layer.kind.window, config.chunked)
    scores = jnp.where(held >= jnp.maximum(first, 0), scores, -jnp.inf)
    total = jax.nn.logsumexp(scores, -1, keepdims=True)
    if config.sinks:
        total = jnp.logaddexp(total, layer.weights["sinks"].reshape(total.shape[1:]))
    shares = (jnp.exp(scores - total) * v_scales).astype(q.dtype)
    result = jnp.einsum("bkgs,bksd->bkgd", shares, v).reshape(*q.shape[:2], -1)
    return layer.setup.split(result, "batch", "columns")
