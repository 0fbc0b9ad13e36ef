"""Small models as users write them. Each gives its initial state, its loss and a batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jax import lax

from helpers import normal

BATCH, LENGTH, WIDTH, VOCABULARY = 16, 8, 32, 48


@dataclasses.dataclass
class Model:
    parameters: Any
    loss: Callable  # (parameters, statistics, batch, key) -> (loss, statistics)
    batch: Any
    statistics: Any = None


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("f4"), labels).mean()


def tokens():
    return np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, LENGTH + 1), dtype=np.int32)


def weights(**shapes):
    return {
        name: normal(*shape, seed=seed) / np.float32(shape[-2] ** 0.5)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def nnx_mlp():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(WIDTH, 64, rngs=rngs), nnx.LayerNorm(64, rngs=rngs), nnx.gelu
    graph, state = nnx.split(nnx.Sequential(*layers, nnx.Linear(64, 8, rngs=rngs)))

    def loss(parameters, statistics, batch, key):
        return ((nnx.merge(graph, parameters)(batch[0]) - batch[1]) ** 2).mean(), None

    return Model(state, loss, (normal(BATCH, WIDTH), normal(BATCH, 8)))


class Cnn(linen.Module):
    @linen.compact
    def __call__(self, x):
        for stride in (1, 2):
            x = linen.Conv(8, (3, 3), stride, use_bias=False)(x)
            x = linen.relu(linen.BatchNorm(use_running_average=False)(x))
        x = linen.avg_pool(linen.max_pool(x, (2, 2), (2, 2)), (2, 2))
        return linen.Dense(8)(x.reshape(len(x), -1))


def linen_cnn():
    images = normal(BATCH, 12, 12, 3)
    variables = jax.jit(Cnn().init)(jax.random.key(0), images)

    def loss(parameters, statistics, batch, key):
        variables = {"params": parameters, "batch_stats": statistics}
        logits, changed = Cnn().apply(variables, batch[0], mutable="batch_stats")
        return cross_entropy(logits, batch[1]), changed["batch_stats"]

    return Model(variables["params"], loss, (images, tokens()[:, 0] % 8), variables["batch_stats"])


def transformer_weights():
    layers = weights(
        qkv=(2, WIDTH, 3 * WIDTH), out=(2, WIDTH, WIDTH), up=(2, WIDTH, 64), down=(2, 64, WIDTH)
    )
    return {"layers": layers, **weights(embedding=(VOCABULARY, WIDTH))}


def split_heads(layer, x):
    qkv = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], 8, 3, -1)
    return qkv[..., 0, :], qkv[..., 1, :], qkv[..., 2, :]


def finish_layer(layer, x, attended):
    x += attended.reshape(x.shape) @ layer["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]


def transformer(dtype=jnp.float32):
    @jax.checkpoint
    def block(x, layer_and_key):
        layer, key = layer_and_key
        attended = jax.nn.dot_product_attention(*split_heads(layer, x), is_causal=True)
        attended = jnp.where(jax.random.bernoulli(key, 0.9, attended.shape), attended / 0.9, 0)
        return finish_layer(layer, x, attended), None

    def loss(parameters, statistics, batch, key):
        parameters = jax.tree.map(lambda x: x.astype(dtype), parameters)
        x = parameters["embedding"][batch[:, :-1]]
        x, _ = lax.scan(block, x, (parameters["layers"], jax.random.split(key)))
        return cross_entropy(x @ parameters["embedding"].T, batch[:, 1:]), None

    return Model(transformer_weights(), loss, tokens())


def decode(parameters, first_tokens):
    """Greedy decoding with a cache of keys and values, until every row has said token 0."""

    def extend(state):
        at, said, cache = state

        def block(x, layer_and_cache):
            layer, cache = layer_and_cache
            query, *new = split_heads(layer, x)
            cache = lax.dynamic_update_slice_in_dim(cache, jnp.stack(new), at, 2)
            mask = (jnp.arange(LENGTH) <= at)[None]
            attended = jax.nn.dot_product_attention(query, *cache, mask=mask)
            return finish_layer(layer, x, attended), cache

        x = parameters["embedding"][said[:, at, None]]
        x, cache = lax.scan(block, x, (parameters["layers"], cache))
        return (
            at + 1,
            said.at[:, at + 1].set((x[:, 0] @ parameters["embedding"].T).argmax(1)),
            cache,
        )

    def continues(state):
        return (state[0] < LENGTH - 1) & ~(state[1] == 0).any(1).all()

    said = jnp.full((BATCH, LENGTH), -1).at[:, 0].set(first_tokens)
    return lax.while_loop(continues, extend, (0, said, jnp.zeros((2, 2, BATCH, LENGTH, 8, 4))))


def state_space():
    def loss(parameters, statistics, batch, key):
        x = parameters["embedding"][batch[:, :-1]]
        decay = jnp.exp(-jax.nn.softplus(x @ parameters["gate"]))
        _, state = lax.associative_scan(
            lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, x @ parameters["into"]), axis=1
        )
        return cross_entropy(jax.nn.silu(state) @ parameters["out"], batch[:, 1:]), None

    shapes = {"embedding": (VOCABULARY, WIDTH), "gate": (WIDTH, 64), "into": (WIDTH, 64)}
    return Model(weights(**shapes, out=(64, VOCABULARY)), loss, tokens())


def mixture_of_experts():
    """Eight experts, a device each, with tokens sent to their best two by all-to-all."""
    rows = jax.P(("data", "model"))

    def route(router, expert, x):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
        share = (jax.nn.one_hot(chosen, 8) * gates[..., None]).sum(1).T[..., None]
        swap = functools.partial(lax.all_to_all, axis_name=rows[0], split_axis=0, concat_axis=0)
        return (swap(jnp.tanh(swap((share > 0) * x) @ expert[0])) * share).sum(0)

    def loss(parameters, statistics, batch, key):
        routed = jax.shard_map(route, in_specs=(jax.P(), rows, rows), out_specs=rows)
        mixed = routed(parameters["router"], parameters["experts"], batch[0])
        return ((mixed - batch[1]) ** 2).mean(), None

    parameters = weights(router=(WIDTH, 8), experts=(8, WIDTH, WIDTH))
    return Model(parameters, loss, (normal(64, WIDTH), normal(64, WIDTH, seed=1)))
