"""A fully sharded stack of MLPs of any size, for the tutorial. It is ordinary JAX and Optax."""

import argparse
import functools

import jax
import jax.numpy as jnp
import optax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--batch", type=int, default=256)
parser.add_argument("--remat", action="store_true", help="recompute each layer for its gradient")
options = parser.parse_args()

mesh = jax.make_mesh((jax.device_count(),), ("fsdp",), (jax.sharding.AxisType.Auto,))
optimizer = optax.adam(1e-3)


def sharded(x, *spec):
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))


def spread(state):
    return jax.tree.map(lambda x: sharded(x, None, "fsdp") if x.ndim else x, state)


@jax.jit
def initial_state(key):
    shape = 2, options.layers, options.width, 4 * options.width
    weights = tuple(jax.random.normal(key, shape) * (4 * options.width) ** -0.5)
    return spread((weights, optimizer.init(weights)))


def layer(x, weights):
    up, down = (sharded(weight.astype(x.dtype)) for weight in weights)
    return sharded(x + jax.nn.gelu(x @ up) @ down.T, "fsdp"), None


def loss(weights, x):
    y, _ = jax.lax.scan(jax.checkpoint(layer) if options.remat else layer, x, weights)
    return jnp.mean((y - jnp.sin(x)).astype(jnp.float32) ** 2)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, key):
    weights, moments = state
    x = sharded(jax.random.normal(key, (options.batch, options.width), jnp.bfloat16), "fsdp")
    value, gradients = jax.value_and_grad(loss)(weights, x)
    updates, moments = optimizer.update(spread(gradients), moments)
    return spread((optax.apply_updates(weights, updates), moments)), value


state = initial_state(jax.random.key(0))
for step in range(1, 21):
    state, value = train_step(state, jax.random.key(step))
    if step % 10 == 0:
        print(f"step {step}  loss {float(value):.3f}")
