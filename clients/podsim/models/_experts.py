"""A dropless mixture of experts: tokens are sorted by expert, and multiplied in groups."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from podsim.models import _matmuls
from podsim.models._config import Experts
from podsim.models._matmuls import Quantised
from podsim.models._setup import Setup
from podsim.models._weights import Weights

_SPLITS: dict[str, tuple[str | None, ...]] = {
    "router": (),
    "router_bias": (),
    "down": ("experts", "columns"),
    "down_bias": ("experts",),
    **dict.fromkeys(("gate", "up"), ("experts", None, "columns")),
    **dict.fromkeys(("gate_bias", "up_bias"), ("experts", "columns")),
}


def mixture(x: Array, weights: Weights, experts: Experts, setup: Setup) -> Array:
    """In training, tokens travel to their experts. A server's are on every device already."""
    travels, local = "expert" in setup.rules["batch"], experts.count // setup.parts("experts")

    def on_device(x: Array, weights: Weights) -> Array:
        tokens = x.reshape(-1, x.shape[-1])
        gates, chosen = _route(tokens, weights, experts)
        if not travels:  # The device's own experts come first.
            chosen = (chosen - local * lax.axis_index("expert")) % experts.count
        order = jnp.argsort(chosen.ravel())
        places, sizes = jnp.argsort(order), jnp.bincount(chosen.ravel(), length=experts.count)
        rows = _take(tokens, order // experts.chosen, places.reshape(chosen.shape))
        if travels and setup.parts("experts") > 1:
            rows = _at_their_experts(rows, sizes, weights, experts, setup)
        else:
            rows = _mlps(rows, sizes[:local], weights, setup)
        rows = _take(rows, places, order[:, None]).reshape(*chosen.shape, -1)
        partial = (rows * gates[..., None]).sum(1).reshape(x.shape)
        if travels:
            return jnp.asarray(lax.psum_scatter(partial, "tensor", scatter_dimension=1, tiled=True))
        return jnp.asarray(lax.psum(partial, ("expert", "tensor")))

    def spec(name: str) -> Any:
        names = _SPLITS[name]
        if isinstance(weights[name], Quantised):  # Its scales have a single row.
            return Quantised(setup.spec(*names), setup.spec(names[0], None, *names[2:]))
        return setup.spec(*names)

    cast = {
        name: y if isinstance(y, Quantised) else y.astype(x.dtype) for name, y in weights.items()
    }
    inputs = setup.spec("batch", "queries"), {name: spec(name) for name in weights}
    mapped = setup.on_each_device(on_device, inputs, setup.spec("batch", "positions"))
    return jnp.asarray(mapped(x, cast))


def _route(tokens: Array, weights: Weights, experts: Experts) -> tuple[Array, Array]:
    """The weight and the number of each token's experts."""
    logits = tokens @ weights["router"] + weights.get("router_bias", 0)
    shares = jax.nn.softmax(logits.astype(jnp.float32))
    scores = lax.stop_gradient(shares)
    if experts.chosen_groups < experts.groups:
        by_group = scores.reshape(len(tokens), experts.groups, -1)
        best = by_group.max(-1)
        is_open = best >= lax.top_k(best, experts.chosen_groups)[0][:, -1:]
        scores = jnp.where(is_open[..., None], by_group, -1).reshape(scores.shape)
    _, chosen = lax.top_k(scores, experts.chosen)
    gates = (jax.nn.one_hot(chosen, experts.count) * shares[:, None]).sum(-1)
    return gates.astype(tokens.dtype), chosen


@jax.custom_vjp
def _take(x: Array, indices: Array, copies: Array) -> Array:
    """`copies` says where each row goes. So the gradient is a gather too, and no slow scatter."""
    return x[indices]


_take.defvjp(
    lambda x, indices, copies: (x[indices], copies),
    lambda copies, d: (d[copies.ravel()].reshape(*copies.shape, -1).sum(1), None, None),
)


def _mlps(rows: Array, sizes: Array, weights: Weights, setup: Setup) -> Array:
    def linear(x: Array, name: str, copies: int = 1) -> Array:
        y = _matmuls.grouped(x, weights[name], sizes, setup)
        if f"{name}_bias" not in weights:
            return y
        y += _matmuls.by_row(weights[f"{name}_bias"] / copies, sizes, len(x))
        # What is undefined must not reach the bias's gradient.
        return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), y, 0)

    gate, up = (checkpoint_name(linear(rows, name), "mlp_in") for name in ("gate", "up"))
    return linear(jax.nn.silu(gate) * up, "down", setup.parts("columns"))


def _at_their_experts(
    rows: Array, sizes: Array, weights: Weights, experts: Experts, setup: Setup
) -> Array:
    """Sends rows to the devices of their experts, and the results back."""
    members, me = setup.parts("experts"), lax.axis_index("expert")
    local = experts.count // members
    sizes = lax.all_gather(sizes, "expert").reshape(members, members, local)  # From, to, expert.
    totals = sizes.sum(0)
    starts = (jnp.cumsum(sizes.reshape(members, -1), 1)).reshape(sizes.shape) - sizes
    places = jnp.cumsum(totals, 1) - totals + jnp.cumsum(sizes, 0) - sizes

    def exchange(x: Array, length: int, *tables: Array) -> Array:
        room, flat = jnp.zeros((length, x.shape[1]), x.dtype), (each.ravel() for each in tables)
        return jnp.asarray(lax.ragged_all_to_all(x, room, *flat, axis_name="expert"))

    most = members * len(rows) // experts.chosen * min(experts.chosen, local)  # None is dropped.
    arrived = exchange(rows, most, starts[me], sizes[me], places[me], sizes[:, me])
    results = _mlps(arrived, totals[me], weights, setup)
    return exchange(results, len(rows), places[:, me], sizes[:, me], starts[:, me], sizes[me])
