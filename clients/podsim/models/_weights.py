"""A model's weights: their shapes, and the kinds of their dimensions."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from podsim.models._config import Config, Experts, Kind

Weights = dict[str, Any]

_LONGEST_PATTERN = 8


@dataclasses.dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    names: tuple[str | None, ...] = ()  # Of its dimensions, for `Setup.rules`.
    fill: float | None = None  # A matrix has none, and starts random.

    def draw(self, key: Array) -> Array:
        if self.fill is None:
            return 0.02 * jax.random.normal(key, self.shape)
        return jnp.full(self.shape, self.fill, jnp.float32)

    def stacked(self, count: int) -> "Weight":
        return Weight((count, *self.shape), (None, *self.names), self.fill)


def draw(layout: Any, key: Array) -> Any:
    leaves, structure = jax.tree.flatten(layout)
    keys = jax.random.split(key, len(leaves))
    return jax.tree.unflatten(structure, map(Weight.draw, leaves, keys))


def count(layout: Any) -> int:
    return sum(math.prod(each.shape) for each in jax.tree.leaves(layout))


def stages(config: Config) -> list[tuple[list[Kind], int]]:
    """The layers as patterns, each with how often it repeats. A pattern is the body of a scan."""
    rest, found = config.kinds, []
    while rest:
        period = max(range(1, _LONGEST_PATTERN + 1), key=lambda x: x * (_repeats(rest, x) - 1))
        found.append((rest[:period], _repeats(rest, period)))
        rest = rest[period * found[-1][1] :]
    return found


def _repeats(kinds: list[Kind], period: int) -> int:
    alike = next((at for at, kind in enumerate(kinds) if kind != kinds[at % period]), len(kinds))
    return alike // period


def outside_layers(config: Config) -> Weights:
    width, vocabulary = config.width, config.vocabulary
    found = {"embedding": Weight((vocabulary, width), ("columns", "width"))}
    if config.positions:
        found["positions"] = Weight((config.positions, width), (None, "width"))
    if not config.tied:
        found["unembedding"] = Weight((width, vocabulary), ("width", "columns"))
    return found | _norm(config, "final_norm", width)


def layer(config: Config, kind: Kind) -> Weights:
    norms = ["attention_norm"] if config.shared_norm else ["attention_norm", "mlp_norm"]
    norms += ["attention_post_norm", "mlp_post_norm"] if config.post_norms else []
    found = _attention(config)
    for name in norms:
        found |= _norm(config, name, config.width)
    if not (kind.has_experts and config.experts):
        return found | _mlp(config, config.mlp_width)
    shared = config.experts.shared_width
    found |= _mlp(config, shared) if shared else {}
    return found | {"experts": _experts(config, config.experts)}


def _norm(config: Config, name: str, width: int) -> Weights:
    bias = {f"{name}_bias": Weight((width,), fill=0)} if "norms" in config.biased else {}
    return {name: Weight((width,), fill=1)} | bias


def _linear(name: str, shape: tuple[int, ...], names: Any, has_bias: bool = False) -> Weights:
    bias = Weight((*shape[:-2], shape[-1]), names[:-2], fill=0)
    return {name: Weight(shape, names)} | ({f"{name}_bias": bias} if has_bias else {})


def _attention(config: Config) -> Weights:
    width, latent, has_bias = config.width, config.latent, "qkv" in config.biased
    queries, keys = (heads * config.head_width for heads in (config.heads, config.key_heads))
    column, values = ("width", "columns"), config.heads * config.value_width
    found = _linear("out", (values, width), column[::-1], "out" in config.biased)
    if config.sinks:
        found["sinks"] = Weight((config.heads,), fill=0)
    if config.head_norms:
        found |= dict.fromkeys(("q_norm", "k_norm"), Weight((config.head_width,), fill=1))
    if not latent:
        for name, columns in (("q", queries), ("k", keys), ("v", keys)):
            found |= _linear(name, (width, columns), column, has_bias)
        return found
    if latent.query_rank:
        found |= _linear("q_down", (width, latent.query_rank), ("width", None), has_bias)
        found |= _norm(config, "q_down_norm", latent.query_rank)
    found |= _linear("q", (latent.query_rank or width, queries), column)
    found |= _linear(
        "kv_down", (width, latent.rank + latent.rotary_width), ("width", None), has_bias
    )
    found |= _norm(config, "kv_down_norm", latent.rank)
    found |= _linear("k", (latent.rank, keys - config.heads * latent.rotary_width), column)
    return found | _linear("v", (latent.rank, values), column)


def _mlp(config: Config, hidden: int) -> Weights:
    has_bias = "mlp" in config.biased
    found = _linear("down", (hidden, config.width), ("columns", "width"), has_bias)
    for name in ("up", "gate") if config.gated else ("up",):
        found |= _linear(name, (config.width, hidden), ("width", "columns"), has_bias)
    return found


def _experts(config: Config, experts: Experts) -> Weights:
    has_bias, number = "experts" in config.biased, experts.count
    inward, outward = (number, config.width, experts.width), (number, experts.width, config.width)
    found = _linear("router", (config.width, number), ("width", None), has_bias)
    for name in ("up", "gate"):
        found |= _linear(name, inward, ("experts", "expert_width", "columns"), has_bias)
    return found | _linear("down", outward, ("experts", "columns", "expert_width"), has_bias)
