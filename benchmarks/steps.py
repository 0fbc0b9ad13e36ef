"""The work that `speed.py` times. Each gives a function that does it once, and times it."""

import functools
import runpy
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 4, 256, 4, 256, 32, 128


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def stepping(advance, state):
    def step():
        nonlocal state
        state = jax.block_until_ready(advance(state))

    return functools.partial(timed, step)


def normal(random, *shape):
    return random.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)


def put(arrays, mesh, *spec):
    return jax.device_put(arrays, NamedSharding(mesh, P(*spec)))


def mesh_of(platform):
    return Mesh(np.array(jax.devices(platform)), ("all",), axis_types=(AxisType.Auto,))


def loss(mesh, dtype, weights, batch):
    def gathered(weight):
        return jax.lax.with_sharding_constraint(weight.astype(dtype), NamedSharding(mesh, P()))

    def normalize(x):
        return jax.nn.standardize(x.astype(np.float32)).astype(dtype)

    weights = jax.tree.map(gathered, weights)
    x = weights["tokens"][batch[:, :-1]] + weights["positions"][: batch.shape[1] - 1]
    for layer in weights["layers"]:
        qkv = (normalize(x) @ layer["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        scores = jnp.einsum("bqhf,bkhf->bhqk", q, k).astype(np.float32) * q.shape[-1] ** -0.5
        attention = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9))
        attended = jnp.einsum("bhqk,bkhf->bqhf", attention.astype(dtype), v)
        x += attended.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(normalize(x) @ layer["up"]) @ layer["down"]
    logits = (normalize(x) @ weights["head"]).astype(np.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def trainer(platform, dtype, sequences=BATCH):
    """A fully sharded transformer with Adam. Its batch always has as many tokens."""
    mesh, optimizer, random = mesh_of(platform), optax.adam(1e-3), np.random.default_rng(0)

    matrix = functools.partial(normal, random)
    sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    weights = {
        "tokens": matrix(VOCABULARY, WIDTH),
        "positions": matrix(LENGTH, WIDTH),
        "layers": [
            {name: matrix(a * WIDTH, b * WIDTH) for name, (a, b) in sides.items()}
            for _ in range(LAYERS)
        ],
        "head": matrix(WIDTH, VOCABULARY),
    }
    batch = random.integers(
        VOCABULARY, size=(sequences, BATCH * LENGTH // sequences + 1), dtype=np.int32
    )
    empty = jax.eval_shape(optimizer.init, weights)
    arrays = (weights, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), empty)), batch
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, P(*["all"][: x.ndim])), arrays)
    state, batch = jax.device_put(arrays, shardings)

    @functools.partial(jax.jit, out_shardings=(shardings[0], None), donate_argnums=0)
    def train_step(state, batch):
        weights, moments = state
        value, gradients = jax.value_and_grad(functools.partial(loss, mesh, dtype))(weights, batch)
        gradients = jax.lax.with_sharding_constraint(gradients, shardings[0][0])
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), value

    return stepping(lambda state: train_step(state, batch)[0], state)


def cnn(platform):
    """Data-parallel SGD on 128 images of 32 x 32, through three convolutions with pooling."""
    mesh, random = mesh_of(platform), np.random.default_rng(0)
    kernels = [normal(random, 3, 3, *sides) for sides in ((3, 32), (32, 64), (64, 128))]
    weights = put((kernels, normal(random, 4 * 4 * 128, 10)), mesh)
    images = random.normal(size=(128, 32, 32, 3)).astype(np.float32)
    batch = put((images, random.integers(10, size=128, dtype=np.int32)), mesh, "all")

    def cross_entropy(weights, x, labels):
        for kernel in weights[0]:
            axes = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=axes)
            x, window = jax.nn.relu(x), (1, 2, 2, 1)
            x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")
        logits = x.reshape(len(x), -1) @ weights[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @functools.partial(jax.jit, out_shardings=NamedSharding(mesh, P()), donate_argnums=0)
    def train_step(weights, batch):
        gradients = jax.grad(cross_entropy)(weights, *batch)
        return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)

    return stepping(lambda weights: train_step(weights, batch), weights)


def decoder(platform):
    """A Python loop over 16 tokens of 8 sequences, tensor parallel and with a KV cache."""
    mesh, random = mesh_of(platform), np.random.default_rng(0)
    width, heads, sequences = 512, 8, 8
    table = put(normal(random, VOCABULARY, width), mesh)
    layers = [
        (
            put(normal(random, width, 3 * width), mesh, None, "all"),
            put(normal(random, width, width), mesh, "all"),
            put(normal(random, width, 4 * width), mesh, None, "all"),
            put(normal(random, 4 * width, width), mesh, "all"),
        )
        for _ in range(LAYERS)
    ]
    empty = np.zeros((sequences, heads, LENGTH, width // heads), np.float32)
    cache = put([(empty, empty)] * LAYERS, mesh, None, "all")
    shardings = NamedSharding(mesh, P()), NamedSharding(mesh, P(None, "all"))

    @functools.partial(jax.jit, out_shardings=shardings, donate_argnums=3)
    def decode(table, layers, tokens, cache, at):
        x, updated = table[tokens], []
        for (qkv, out, up, down), (keys, values) in zip(layers, cache, strict=True):
            projected = (jax.nn.standardize(x) @ qkv).reshape(sequences, heads, 3, -1)
            q, k, v = jnp.unstack(projected, axis=2)
            keys, values = keys.at[:, :, at].set(k), values.at[:, :, at].set(v)
            scores = jnp.einsum("bhf,bhkf->bhk", q, keys) * q.shape[-1] ** -0.5
            attention = jax.nn.softmax(jnp.where(jnp.arange(LENGTH) <= at, scores, -1e9))
            x += jnp.einsum("bhk,bhkf->bhf", attention, values).reshape(x.shape) @ out
            x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
            updated.append((keys, values))
        return (x @ table.T).argmax(-1), updated

    def generate(state):
        for at in range(16):
            state = decode(table, layers, *state, at)
        return state

    return stepping(generate, (put(np.arange(sequences, dtype=np.int32), mesh), cache))


def demo(platform):
    """Five of the steps of `make demo`."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/train_gpt.py"))
    devices = np.array(jax.devices(platform)).reshape(-1, 2)
    mesh = Mesh(devices, ("fsdp", "tensor"), axis_types=(AxisType.Auto,) * 2)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), example["SPECS"])
    weights = jax.device_put(example["initial_weights"](96), shardings)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    state = jax.tree.map(lambda x: x if x.ndim else put(x, mesh), optimizer.init(weights))
    same = jax.tree.map(lambda x: x.sharding, (weights, state))
    step = example["make_train_step"](optimizer, mesh)
    step = jax.jit(step, out_shardings=(*same, None), donate_argnums=(0, 1))
    batch = np.random.default_rng(0).integers(96, size=(32, 33), dtype=np.int32)

    def train(state):
        for _ in range(5):
            state = jax.block_until_ready(step(*state, put(batch, mesh, "fsdp"))[:2])
        return state

    return stepping(train, (weights, state))
