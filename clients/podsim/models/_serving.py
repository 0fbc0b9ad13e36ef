"""The reference transformer's prefill and decoding steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from podsim._errors import PodsimError
from podsim.models import _cache, _layers, _matmuls, _setup, _weights
from podsim.models._config import Config, Kind, require_known
from podsim.models._matmuls import NARROW, PRECISIONS, Quantised
from podsim.models._setup import Mesh, Setup
from podsim.models._weights import Weight, Weights

_ALWAYS_WIDE = ("embedding", "positions", "router")


class Server:
    """`logits, cache = server.prefill(weights, prompts, capacity)`, and then `server.decode`.

    Logits are those of each sequence's next token. The cache has room for `capacity` positions, and
    after those it forgets the oldest. Layers are unrolled, as in real servers, so that the compiler
    can fetch one's weights during another.

    Args:
        mesh: The sizes of any of the axes `dcn_data`, `data`, `fsdp`, `expert` and `tensor`.
        weights, kv_cache: "bf16", "int8" or "fp8". Weights may also be "int4".
        precision: With the type of the weights, the matmuls' other side is quantised too.
        dtype, abstract: As for `Trainer`.
    """

    __module__ = "podsim.models"

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        *,
        weights: str = "bf16",
        kv_cache: str = "bf16",
        precision: str = "bf16",
        dtype: Any = jnp.bfloat16,
        abstract: bool = False,
    ) -> None:
        require_types(weights, kv_cache, precision)
        devices, rules = _setup.make_mesh(mesh, abstract=abstract), _setup.FOR_SERVING
        _setup.require_division(config, mesh, rules)
        self._setup = Setup(config, devices, rules, dtype, precision)
        self._weights_type, self._cache_type = weights, kv_cache
        self._layout = _layout(
            dataclasses.replace(config, key_heads=_layers.key_heads(self._setup))
        )
        self.prefill = jax.jit(self.prefill_step, static_argnums=2)
        self.decode = jax.jit(self.decode_step, donate_argnums=1)

    def init(self, key: Array) -> Weights:
        def draw(key: Array) -> Any:
            drawn = _weights.draw(_layout(self._setup.config), key)
            if not self._setup.config.latent:
                drawn["layers"] = [_layers.with_key_heads(x, self._setup) for x in drawn["layers"]]
            return jax.tree.map_with_path(stored, self._layout, drawn)

        def stored(path: Any, weight: Weight, x: Array) -> Any:
            x = x.astype(self._setup.dtype)
            return (
                _matmuls.quantise(x, self._weights_type, -2) if self._is_narrow(path, weight) else x
            )

        shardings = jax.tree.map(lambda x: x.sharding, self.weight_shapes())
        weights: Weights = jax.jit(draw, out_shardings=shardings)(key)
        return weights

    def prefill_step(self, weights: Weights, tokens: Array, capacity: int) -> tuple[Array, Any]:
        """`tokens` is [batch, length]."""
        self._setup.require_shape(*tokens.shape)
        attend = functools.partial(_cache.prefill, capacity=capacity, type_name=self._cache_type)
        nothing = [None] * self._setup.config.layers
        positions = jnp.arange(tokens.shape[1])
        return self._forward(weights, tokens, positions, nothing, lambda x, h, _: attend(x, h))

    def decode_step(self, weights: Weights, cache: Any, tokens: Array) -> tuple[Array, Any]:
        """`tokens` has one for each sequence."""
        attend = functools.partial(_cache.decode, type_name=self._cache_type)
        return self._forward(
            weights, tokens[:, None], cache["length"][None], cache["layers"], attend
        )

    def weight_shapes(self) -> Any:
        def shaped(path: Any, weight: Weight) -> Any:
            name = self._weights_type if self._is_narrow(path, weight) else "bf16"
            return self._shaped(weight.shape, weight.names, name, -2)

        return jax.tree.map_with_path(shaped, self._layout)

    def cache_shapes(self, batch: int, capacity: int) -> Any:
        self._setup.require_shape(batch, capacity)
        layers = [
            [
                self._shaped(shape, ("batch", "columns"), self._cache_type, -1)
                for shape in _cache.shapes(kind, batch, capacity, self._setup)
            ]
            for kind in self._setup.config.kinds
        ]
        return {"length": self.token_shapes(), "layers": layers}

    def token_shapes(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "i4", sharding=self._setup.sharding(shape, "batch"))

    def _forward(
        self,
        weights: Weights,
        tokens: Array,
        positions: Array,
        caches: list[Any],
        attend: Callable[..., tuple[Array, Any]],
    ) -> tuple[Array, Any]:
        @functools.partial(jax.jit, static_argnums=0)  # So each kind of layer is traced once.
        def apply(kind: Kind, x: Array, positions: Array, weights: Weights, cache: Any) -> Any:
            layer, entries = _layers.Layer(weights, kind, positions, self._setup), []

            def attend_and_keep(h: Array) -> Array:
                result, kept = attend(layer, h, cache)
                entries.extend(kept)
                return result

            return layer(x, attend_and_keep), entries

        x, updated = _layers.embed(weights, tokens, positions, self._setup), []
        for kind, *own in zip(self._setup.config.kinds, weights["layers"], caches, strict=True):
            x, entries = apply(kind, x, positions, *own)
            updated.append(entries)
        logits = _layers.logits(weights, x[:, -1:], self._setup)[:, 0]
        return logits, {"length": positions[-1] + 1, "layers": updated}

    def _is_narrow(self, path: Any, weight: Weight) -> bool:
        name, published = path[-1].key, self._setup.config.storage
        if self._weights_type == "bf16" or weight.fill is not None or name in _ALWAYS_WIDE:
            return False
        is_expert = weight.names[0] == "experts"
        return is_expert or published.type != self._weights_type or name not in published.wide

    def _shaped(self, shape: tuple[int, ...], names: Any, type_name: str, axis: int) -> Any:
        def array(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self._setup.sharding(shape, *names))

        if type_name == "bf16":
            return array(shape, self._setup.dtype)
        scales = tuple(1 if at == len(shape) + axis else side for at, side in enumerate(shape))
        return Quantised(array(shape, NARROW[type_name]), array(scales, self._setup.dtype))


def _layout(config: Config) -> Weights:
    layers = [_weights.layer(config, kind) for kind in config.kinds]
    return _weights.outside_layers(config) | {"layers": layers}


def require_types(weights: str, kv_cache: str, precision: str) -> None:
    require_known("precision", [precision], PRECISIONS)
    require_known("type of weights", [weights], ["bf16", *NARROW])
    require_known("type of cache", [kv_cache], PRECISIONS)
    if precision not in ("bf16", weights):
        raise PodsimError(
            f"A server's precision is bf16, or fp8 or int8 with weights of that type. It is "
            f"{precision!r}, and the weights are {weights}."
        )
