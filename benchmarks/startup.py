"""What a pod costs to start and to use, against its targets: `python benchmarks/startup.py`.

Run it on an otherwise idle machine. The targets are for two cores, and all times are wall-clock.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from targets import Targets

import podsim

MIB = 2**20


def pod_memory():
    """The proportional set size of the pod's processes, which counts a shared page once."""
    processes = psutil.Process().children(recursive=True)
    usages = (process.memory_full_info() for process in processes)
    return sum(getattr(usage, "pss", usage.uss) for usage in usages) / MIB


def median_milliseconds(calls):
    times = []
    for call in calls:
        started = time.perf_counter()
        call().block_until_ready()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def eager_ops(device):
    """Milliseconds for an op on a shape that is new, and for one that has been seen."""
    arrays = jax.block_until_ready([jax.device_put(np.ones(n, "f4"), device) for n in range(2, 42)])
    new = median_milliseconds(lambda x=x: jnp.tanh(x) for x in arrays)
    return new, median_milliseconds([lambda: jnp.tanh(arrays[0])] * 1000)


def memory_while_training(steps):
    """The memory of the pod and the client, after 200 steps and after `steps` more."""
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    rows, random = jax.NamedSharding(mesh, jax.P("data")), np.random.default_rng(0)

    def train(weights, batch):
        loss, gradient = jax.value_and_grad(lambda w: (jnp.tanh(batch @ w) ** 2).mean())(weights)
        return weights - 0.1 * gradient, loss

    train = jax.jit(train, out_shardings=(rows, None), donate_argnums=0)
    weights = jax.device_put(random.normal(size=(128, 128)).astype("f4"), rows)
    for count in (200, steps):
        for _ in range(count):
            batch = jax.device_put(random.normal(size=(256, 128)).astype("f4"), rows)
            weights, loss = train(weights, batch)
            float(loss)
        yield pod_memory() + psutil.Process().memory_info().rss / MIB


def demo_seconds():
    script = Path(__file__).parents[1] / "examples/train_gpt.py"
    command = [sys.executable, "-m", "podsim", "run", "--slice", "v5e-8+wrap", script]
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    targets = Targets()
    peers = eager_ops(jax.devices("cpu")[0])
    started = time.perf_counter()
    with podsim.launch("v5e-8") as pod:
        targets.check("8 chips ready", time.perf_counter() - started, 12, "s")
        targets.check("their memory", pod_memory(), 1536, "MiB")
        pod.attach()
        figures = eager_ops(jax.devices()[0])
        for name, ours, peer, target in zip(
            ("new", "repeated"), figures, peers, (50, 3), strict=True
        ):
            note = f"({ours / peer:.1f} times JAX's CPU backend)"
            targets.check(f"a {name} eager op", ours, target, "ms", note)
        before, after = memory_while_training(2000)
        targets.check(
            "memory growth over 2,000 steps",
            100 * (after / before - 1),
            1,
            "%",
            f"({after - before:+.1f} MiB)",
        )
    targets.check("the demo", demo_seconds(), 90, "s")
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
