"""How fast kernels run and are costed, against their targets: `python benchmarks/pallas.py`."""

import functools
import sys

import jax
import jax.numpy as jnp
import kernels
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from speed import compare
from steps import timed
from targets import Targets

import podsim

HEADS, LENGTH, WIDTH = 4, 1024, 128


def attention_gradients(platform, interpret):
    """A function that computes them, and returns its seconds."""
    mask = splash.MultiHeadMask([splash.CausalMask((LENGTH, LENGTH))] * HEADS)

    def loss(*arrays):
        attend = splash.make_splash_mha_single_device(mask, interpret=interpret)
        return attend(*arrays).astype(jnp.float32).sum()

    noise = np.random.default_rng(0).normal(size=(3, HEADS, LENGTH, WIDTH)) / 4
    arrays = jax.device_put(list(noise.astype(jnp.bfloat16)), jax.devices(platform)[0])
    gradients = jax.jit(jax.grad(loss, (0, 1, 2)))
    return functools.partial(timed, lambda: jax.block_until_ready(gradients(*arrays)))


def costing_seconds(side):
    multiply, arguments = kernels.matmul(dict.fromkeys("mkn", side), dict.fromkeys("mkn", 128))
    return timed(lambda: podsim.estimate(multiply, *arguments, slice="v5p-8"))


def main():
    targets = Targets()
    costing_seconds(256)  # It starts the controller.
    targets.check("costing a million grid steps", costing_seconds(100 * 128), 2, "s")
    with podsim.launch("v5e-1") as pod:
        pod.attach()
        ours = attention_gradients("tpu", interpret=False)
        theirs = attention_gradients("cpu", interpret=pltpu.InterpretParams())
        compare(targets, "splash attention with gradients", 0.5, ours, theirs)
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
