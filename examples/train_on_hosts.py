"""Trains a small model with one process on each host, and saves and restores it with Orbax.

This is ordinary JAX, for any number of hosts. It also needs `pip install orbax-checkpoint`.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

WIDTH, BATCH = 128, 64


def local_batch(step):
    """This host's rows, as its own data loader would read them."""
    inputs = np.random.default_rng(step).normal(size=(BATCH, WIDTH)).astype(np.float32)
    return np.split(inputs, jax.process_count())[jax.process_index()]


def initial_weights():
    keys = jax.random.split(jax.random.key(0))
    return [jax.random.normal(key, (WIDTH, WIDTH)) / WIDTH**0.5 for key in keys]


def loss_of(weights, inputs):
    return jnp.mean((jnp.tanh(inputs @ weights[0]) @ weights[1] - jnp.sin(inputs)) ** 2)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(weights, inputs):
    loss, gradients = jax.value_and_grad(loss_of)(weights, inputs)
    return jax.tree.map(lambda weight, gradient: weight - 4 * gradient, weights, gradients), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder to make, that every host can see")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    if options.checkpoint.exists():
        parser.error(f"{options.checkpoint} exists: delete it, or name a new folder")

    jax.distributed.initialize()
    print(f"process {jax.process_index()} has devices {[x.id for x in jax.local_devices()]}")
    mesh = jax.sharding.Mesh(jax.devices(), "fsdp", axis_types=(AxisType.Auto,))
    rows = NamedSharding(mesh, P("fsdp"))
    weights = jax.jit(initial_weights, out_shardings=rows)()
    for step in range(1, options.steps + 1):
        inputs = jax.make_array_from_process_local_data(rows, local_batch(step))
        weights, loss = train_step(weights, inputs)
        # Every host launches every program. Only what is done with a result may differ.
        if jax.process_index() == 0:
            print(f"step {step}: loss {float(loss):.6f}")
        if step == options.steps // 2:
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(options.checkpoint.absolute(), weights)
                checkpointer.wait_until_finished()
                blank = jax.tree.map(jnp.zeros_like, weights)
                weights = checkpointer.restore(options.checkpoint.absolute(), blank)


if __name__ == "__main__":
    main()
