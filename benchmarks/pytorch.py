"""A torch_xla step beside the same step from JAX, on one pod: `python benchmarks/pytorch.py`.

Run it where torch_xla is installed. With a framework's name it is the script that trains.
"""

import argparse
import statistics
import subprocess
import sys
import time

import numpy as np


def inputs_and_weights(options):
    random, width = np.random.default_rng(0), options.width
    shapes = [(width, 4 * width), (4 * width, width)] * options.layers
    weights = [random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    return random.standard_normal((options.batch, width), np.float32), weights


def jax_step(options):
    """Data-parallel SGD on a stack of MLPs. The step returns its loss."""
    import jax

    mesh = jax.sharding.Mesh(jax.devices(), "data")
    inputs, weights = inputs_and_weights(options)
    inputs = jax.device_put(inputs, jax.NamedSharding(mesh, jax.P("data")))
    weights = jax.device_put(weights, jax.NamedSharding(mesh, jax.P()))

    def loss_of(weights, x):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = jax.nn.relu(x @ up) @ down
        return (x * x).mean()

    def update(weights, inputs):
        loss, gradients = jax.value_and_grad(loss_of)(weights, inputs)
        return [w - 0.01 * g for w, g in zip(weights, gradients, strict=True)], loss

    update = jax.jit(update, donate_argnums=0)

    def step():
        weights[:], loss = update(weights, inputs)
        return float(loss)

    return step


def torch_step(options):
    import torch
    import torch_xla
    import torch_xla.distributed.spmd as xs

    torch_xla.runtime.use_spmd()
    inputs, weights = inputs_and_weights(options)
    inputs = torch.from_numpy(inputs).to("xla")
    xs.mark_sharding(inputs, xs.get_1d_mesh("data"), ("data", None))
    weights = [torch.from_numpy(each).to("xla").requires_grad_() for each in weights]
    optimizer = torch.optim.SGD(weights, 0.01)

    def loss_of(x):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = torch.relu(x @ up) @ down
        return (x * x).mean()

    def step():
        loss = loss_of(inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        return loss.item()

    return step


def train(options):
    """Prints the last loss, and the median step's seconds."""
    step, seconds = {"jax": jax_step, "torch": torch_step}[options.framework](options), []
    for _ in range(options.steps):
        started = time.perf_counter()
        loss = step()
        seconds.append(time.perf_counter() - started)
    print(loss, statistics.median(seconds))


def compare():
    from targets import Targets

    import podsim

    targets, seconds = Targets(), {"torch": [], "jax": []}
    with podsim.launch("v5e-4") as pod:
        run = [sys.executable, "-m", "podsim", "run", "--address", pod.address, __file__]
        for framework in ("torch", "jax") * 3:
            result = subprocess.run([*run, framework], capture_output=True, text=True, check=True)
            seconds[framework].append(float(result.stdout.split()[-1]))
    ours, theirs = map(statistics.median, seconds.values())
    note = f"{ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms"
    targets.check("a step from torch_xla, against JAX", ours / theirs, 1.3, "x", note)
    sys.exit(targets.missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", nargs="?", choices=["jax", "torch"])
    for name, default in {"width": 256, "layers": 4, "batch": 512, "steps": 25}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    train(options) if options.framework else compare()
