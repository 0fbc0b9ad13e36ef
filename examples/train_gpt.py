"""Trains a small character-level transformer, fully sharded and tensor parallel.

This is ordinary JAX and Optax: it runs on a TPU slice, on an emulated one, or on a CPU.
"""

import argparse
import functools
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS, WIDTH, HEADS, CONTEXT = 2, 96, 4, 32

# Every matrix is split over both axes. A layer's first matmul splits its columns over `tensor` and
# the second its rows, so the pair needs one all-reduce (Shoeybi et al. 2019, arXiv 1909.08053).
COLUMNS, ROWS = P("fsdp", "tensor"), P("tensor", "fsdp")
LAYER_SPECS = {"qkv": COLUMNS, "out": ROWS, "up": COLUMNS, "down": ROWS}
SPECS = {
    "tokens": P(None, "fsdp"),
    "positions": P(None, "fsdp"),
    "layers": [LAYER_SPECS] * LAYERS,
    "head": P("fsdp", None),
}


def initial_weights(vocabulary, seed=0):
    random = np.random.default_rng(seed)

    def matrix(rows, columns, scale=None):
        return random.normal(0, scale or rows**-0.5, (rows, columns)).astype(np.float32)

    def layer():
        return {
            "qkv": matrix(WIDTH, 3 * WIDTH),
            "out": matrix(WIDTH, WIDTH, 0.02),
            "up": matrix(WIDTH, 4 * WIDTH),
            "down": matrix(4 * WIDTH, WIDTH, 0.02),
        }

    return {
        "tokens": matrix(vocabulary, WIDTH, 0.5),
        "positions": matrix(CONTEXT, WIDTH, 0.5),
        "layers": [layer() for _ in range(LAYERS)],
        "head": matrix(WIDTH, vocabulary, 0.02),
    }


def normalize(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def attend(layer, x):
    batch, length, _ = x.shape
    qkv = (x @ layer["qkv"]).reshape(batch, length, HEADS, 3, WIDTH // HEADS)
    q, k, v = (qkv[..., part, :] for part in range(3))  # [batch, length, head, feature]
    scores = jnp.einsum("bqhf,bkhf->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
    return jnp.einsum("bhqk,bkhf->bqhf", weights, v).reshape(x.shape) @ layer["out"]


def predict(weights, tokens):
    x = weights["tokens"][tokens] + weights["positions"]  # [batch, length, width]
    for layer in weights["layers"]:
        x += attend(layer, normalize(x))
        x += jax.nn.relu(normalize(x) @ layer["up"]) @ layer["down"]
    return normalize(x) @ weights["head"]  # [batch, length, vocabulary]


def make_train_step(optimizer, mesh):
    def gathered(weight, spec):
        """A weight is gathered over `fsdp` for use, and stays split over `tensor`."""
        kept = P(*(None if axis == "fsdp" else axis for axis in spec))
        return jax.lax.with_sharding_constraint(weight, NamedSharding(mesh, kept))

    def loss(weights, batch):
        logits = predict(jax.tree.map(gathered, weights, SPECS), batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def train_step(weights, state, batch):
        value, gradients = jax.value_and_grad(loss)(weights, batch)
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), SPECS)
        gradients = jax.lax.with_sharding_constraint(gradients, shardings)  # A reduce-scatter.
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    return train_step


@functools.partial(jax.jit, static_argnames="length")
def sample(weights, prompt, key, length):
    def extend(window, key):
        token = jax.random.categorical(key, predict(weights, window[None])[0, -1] / 0.6)
        return jnp.append(window[1:], token), token

    return jax.lax.scan(extend, prompt, jax.random.split(key, length))[1]


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a text file (default: Python's own manual)")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--batch", type=int, default=32, help="sequences in each step")
    arguments = parser.parse_args()
    try:
        text = arguments.data.read_text("utf-8-sig", "replace") if arguments.data else None
    except OSError as error:
        parser.error(f"cannot read {arguments.data}: {error.strerror}")
    arguments.text = " ".join(" ".join(topics.values()).split()) if text is None else text
    if len(arguments.text) <= CONTEXT + 1:
        parser.error(f"the text has {len(arguments.text)} characters, and needs over {CONTEXT + 1}")
    if arguments.steps < 1 or arguments.batch < 1:
        parser.error("--steps and --batch must be positive")
    return parser, arguments


def main():
    parser, arguments = read_arguments()
    alphabet, text = np.unique(np.array(list(arguments.text)), return_inverse=True)
    text = text.astype(np.int32)

    tensor = 2 if jax.device_count() % 2 == 0 else 1
    fsdp = jax.device_count() // tensor
    if WIDTH % fsdp or arguments.batch % fsdp:
        parser.error(f"{fsdp} shards must divide the width, {WIDTH}, and --batch {arguments.batch}")
    # Device ids run along x first, so each `tensor` pair is next to each other.
    devices = np.array(jax.devices()).reshape(fsdp, tensor)
    mesh = jax.sharding.Mesh(devices, ("fsdp", "tensor"), axis_types=(AxisType.Auto,) * 2)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), SPECS)
    replicated = NamedSharding(mesh, P())

    weights = jax.device_put(initial_weights(len(alphabet)), shardings)
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-2, 10, arguments.steps + 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    state_shardings = optax.tree_utils.tree_map_params(
        optimizer,
        lambda _, sharding: sharding,
        jax.eval_shape(optimizer.init, weights),
        shardings,
        transform_non_params=lambda _: replicated,
    )
    state = jax.jit(optimizer.init, out_shardings=state_shardings)(weights)
    train_step = jax.jit(
        make_train_step(optimizer, mesh),
        out_shardings=(shardings, state_shardings, replicated),
        donate_argnums=(0, 1),
    )

    size = sum(weight.size for weight in jax.tree.leaves(weights))
    print(f"{size:,} weights, {len(text):,} characters of text")
    print(f"{mesh.size} x {jax.devices()[0].device_kind}, as fsdp={fsdp} by tensor={tensor}")
    random, started = np.random.default_rng(0), time.monotonic()
    for step in range(1, arguments.steps + 1):
        starts = random.integers(len(text) - CONTEXT, size=(arguments.batch, 1))
        batch = jax.device_put(
            text[starts + np.arange(CONTEXT + 1)], NamedSharding(mesh, P("fsdp"))
        )
        weights, state, loss = train_step(weights, state, batch)
        if step % 10 == 0 or step in (1, arguments.steps):
            progress = f"step {step:3}/{arguments.steps}  loss {float(loss):.3f}"
            print(f"{progress}  {time.monotonic() - started:3.0f} s wall-clock", flush=True)

    weights = jax.device_put(weights, jax.devices()[0])  # One sequence needs only one device.
    tokens = sample(weights, text[:CONTEXT], jax.random.key(0), 200)
    print(f"sample: {''.join(alphabet[np.asarray(tokens)])}")


if __name__ == "__main__":
    main()
