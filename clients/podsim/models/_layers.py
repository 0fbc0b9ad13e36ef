"""The parts of a decoder-only transformer that training and serving share."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from podsim.models import _attention, _experts, _matmuls
from podsim.models._config import Kind, Latent
from podsim.models._setup import Setup
from podsim.models._weights import Weights


@dataclasses.dataclass
class Layer:
    """Activations are [batch, position, ...]."""

    weights: Weights
    kind: Kind
    positions: Array
    setup: Setup

    def __call__(self, x: Array, attend: Callable[[Array], Array]) -> Array:
        """`attend` makes each head's result of the normalised input."""
        config = self.setup.config
        x = checkpoint_name(x, "layer_input")
        h = self._normalized(x, "attention_norm")
        attended = self._by_row(attend(h).reshape(*h.shape[:2], -1), "out")
        after = x + self._post_norm(checkpoint_name(attended, "attn_out"), "attention_post_norm")
        if not config.shared_norm:
            h = self._normalized(x if config.parallel else after, "mlp_norm")
        return after + self._post_norm(checkpoint_name(self._mlp(h), "mlp_out"), "mlp_post_norm")

    def attend(self, h: Array) -> Array:
        return self.attention(*self.queries_keys_values(h))

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        sinks = self.weights.get("sinks")
        sinks = sinks if sinks is None else sinks.astype(jnp.float32)
        return _attention.attention(q, k, v, sinks, self.kind.window, self.setup)

    def queries_keys_values(self, h: Array) -> tuple[Array, Array, Array]:
        config = self.setup.config
        if config.latent:
            q, shared = self.queries_and_latent(h, config.latent)
            return checkpoint_name(q, "q"), *self.keys_and_values(shared, config.latent)
        own = dataclasses.replace(self, weights=with_key_heads(self.weights, self.setup))
        q, k, v = (own._heads(h, name, config.head_width) for name in "qkv")
        if config.head_norms:
            q, k = normalize(q, self.weights, "q_norm"), normalize(k, self.weights, "k_norm")
        if not config.positions:
            q, k = self._rotate(q), self._rotate(k)
        q, k, v = map(checkpoint_name, (q * config.head_width**-0.5, k, v), "qkv")
        return q, k, v

    def queries_and_latent(self, h: Array, latent: Latent) -> tuple[Array, Array]:
        """The second has one head: the latent vector, and then the rotary part of the key."""
        width, source = self.setup.config.head_width, h
        if latent.query_rank:
            source = normalize(self._linear(h, "q_down"), self.weights, "q_down_norm")
        plain, rotary = jnp.split(
            self._heads(source, "q", width), [width - latent.rotary_width], -1
        )
        q = jnp.concatenate([plain, self._rotate(rotary)], -1) * width**-0.5
        vector, rotary = jnp.split(self._linear(h, "kv_down")[:, :, None], [latent.rank], -1)
        vector = normalize(vector, self.weights, "kv_down_norm")
        return q, jnp.concatenate([vector, self._rotate(rotary)], -1)

    def keys_and_values(self, shared: Array, latent: Latent) -> tuple[Array, Array]:
        vector, rotary = shared[:, :, 0, : latent.rank], shared[..., latent.rank :]
        plain = self._heads(vector, "k", self.setup.config.head_width - latent.rotary_width)
        k = jnp.concatenate(
            [plain, jnp.broadcast_to(rotary, (*plain.shape[:3], latent.rotary_width))], -1
        )
        v = self._heads(vector, "v", latent.value_width)
        return checkpoint_name(k, "k"), checkpoint_name(v, "v")

    def _mlp(self, h: Array) -> Array:
        config, parts = self.setup.config, []
        if self.kind.has_experts and config.experts:
            parts.append(_experts.mixture(h, self.weights["experts"], config.experts, self.setup))
        if "up" in self.weights:
            up = checkpoint_name(self._by_column(h, "up"), "mlp_in")
            if config.gated:
                hidden = jax.nn.silu(checkpoint_name(self._by_column(h, "gate"), "mlp_in")) * up
            else:
                hidden = jax.nn.gelu(up)
            parts.append(self._by_row(hidden, "down"))
        return sum(parts[1:], parts[0])

    def _linear(self, x: Array, name: str, *split: str | None) -> Array:
        y = _matmuls.matmul(x, self.weights[name], self.setup)
        y = self.setup.split(y, "batch", *(split or ["queries"]))
        return _with_bias(y, self.weights, name)

    def _by_column(self, x: Array, name: str) -> Array:
        return self._linear(x, name, "queries", "columns")

    def _by_row(self, x: Array, name: str) -> Array:
        return self._linear(x, name, "positions")

    def _heads(self, x: Array, name: str, width: int) -> Array:
        return self._by_column(x, name).reshape(*x.shape[:2], -1, width)

    def _normalized(self, x: Array, name: str) -> Array:
        x = self.setup.split(normalize(x, self.weights, name), "batch", "positions")
        return self.setup.split(x, "batch", "queries")

    def _post_norm(self, x: Array, name: str) -> Array:
        return normalize(x, self.weights, name) if name in self.weights else x

    def _rotate(self, x: Array) -> Array:
        """Rotary positions (Su et al., arXiv:2104.09864), on [batch, position, head, width]."""
        half = x.shape[-1] // 2
        angles = self.positions[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
        cosine, sine = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        first, second = x[..., :half], x[..., half:]
        return jnp.concatenate([first * cosine - second * sine, second * cosine + first * sine], -1)


def key_heads(setup: Setup) -> int:
    """They are repeated until each device has one."""
    return math.lcm(setup.config.key_heads, setup.parts("columns"))


def with_key_heads(weights: Weights, setup: Setup) -> Weights:
    """A layer's weights, with those of keys and values repeated so. A server's are already."""
    width, heads = setup.config.head_width, key_heads(setup)

    def repeated(x: Array) -> Array:
        if x.shape[-1] == heads * width:
            return x
        whole = setup.split(x.reshape(*x.shape[:-1], -1, width), *["width"][: x.ndim - 1])
        return jnp.repeat(whole, heads // whole.shape[-2], -2).reshape(*x.shape[:-1], -1)

    names = weights.keys() & {"k", "k_bias", "v", "v_bias"}
    return weights | {name: jax.tree.map(repeated, weights[name]) for name in sorted(names)}


def embed(weights: Weights, tokens: Array, positions: Array, setup: Setup) -> Array:
    table = setup.split(weights["embedding"].astype(setup.dtype), "columns", "width")
    if setup.config.one_hot:
        rows = jax.nn.one_hot(
            setup.split(tokens, "batch", "queries"), len(table), dtype=table.dtype
        )
        x = rows @ table
    else:
        # With positions split too, XLA would gather the rows that it finds.
        table = setup.split(table) if setup.parts("positions") > 1 else table
        x = table[setup.split(tokens, "batch", "positions")]
    x = setup.split(x, "batch", "positions")
    if setup.config.positions:  # A longer sequence takes them again from the start.
        x += weights["positions"].astype(x.dtype)[positions % setup.config.positions]
    return x


def logits(weights: Weights, x: Array, setup: Setup) -> Array:
    config = setup.config
    by_columns = config.vocabulary % setup.parts("columns") == 0
    split = ("queries", "columns") if by_columns else ("positions", None)
    x = setup.split(normalize(x, weights, "final_norm"), "batch", split[0])
    table = weights["embedding"].T if config.tied else weights["unembedding"]
    if not isinstance(table, _matmuls.Quantised):
        table = setup.split(table.astype(x.dtype), "width", "columns")
    wide = dataclasses.replace(setup, precision="bf16")
    found = setup.split(_matmuls.matmul(x, table, wide), "batch", *split)
    return config.logit_cap * jnp.tanh(found / config.logit_cap) if config.logit_cap else found


def normalize(x: Array, weights: Weights, name: str) -> Array:
    """RMSNorm, or LayerNorm if it has a bias."""
    return _with_bias(_normalize(x, weights[name], f"{name}_bias" in weights), weights, name)


def _scaled(x: Array, scale: Array, is_centred: bool) -> Array:
    x = x - x.mean(-1, keepdims=True) if is_centred else x
    size = lax.rsqrt((x.astype(jnp.float32) ** 2).mean(-1, keepdims=True) + 1e-6)
    return x * size.astype(x.dtype) * scale.astype(x.dtype)


# Its gradient starts from `x` again, which spares an array as large.
_normalize = jax.checkpoint(_scaled, static_argnums=2)


def _with_bias(x: Array, weights: Weights, name: str) -> Array:
    bias = weights.get(f"{name}_bias")
    return x if bias is None else x + bias.astype(x.dtype)
