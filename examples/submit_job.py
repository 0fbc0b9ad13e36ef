"""Submits a single-device training step, and lets the pod's controller shard it.

python examples/submit_job.py [ADDRESS]

Without the address of a running pod, it starts one of its own.
"""

import itertools
import sys

import jax
import numpy as np
import optax

import podsim

WIDTHS = (16, 512, 512, 4)
optimizer = optax.adam(1e-3)


def make_data(count, seed):
    """Points, labelled by the signs of two products: no line separates those."""
    points = np.random.default_rng(seed).normal(size=(count, WIDTHS[0])).astype(np.float32)
    labels = 2 * (points[:, 0] * points[:, 1] > 0) + (points[:, 2] * points[:, 3] > 0)
    return {"points": points, "labels": labels}


def make_state():
    keys = jax.random.split(jax.random.key(0), len(WIDTHS) - 1)
    layers = [
        {"kernel": jax.random.normal(key, shape) / shape[0] ** 0.5, "bias": np.zeros(shape[1])}
        for key, shape in zip(keys, itertools.pairwise(WIDTHS), strict=True)
    ]
    return {"layers": layers, "optimizer": optimizer.init(layers)}


def predict(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ layers[-1]["kernel"] + layers[-1]["bias"]


def train_step(state, batch):
    def loss(layers):
        logits = predict(layers, batch["points"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    value, gradients = jax.value_and_grad(loss)(state["layers"])
    updates, moments = optimizer.update(gradients, state["optimizer"])
    layers = optax.apply_updates(state["layers"], updates)
    return {"layers": layers, "optimizer": moments}, {"loss": value}


def main():
    with podsim.connect(sys.argv[1]) if sys.argv[1:] else podsim.launch("v5e-4") as pod:
        job = pod.submit(train_step, make_state(), make_data(8192, 0), steps=150, batch_size=256)
        for update in job.watch():
            if update.step % 25 == 0:
                print(f"step {update.step:3}  loss {update.metrics['loss']:.3f}")
        print(job.report())
        layers = job.result()["layers"]
    test = make_data(1024, 1)
    accuracy = (predict(layers, test["points"]).argmax(1) == test["labels"]).mean()
    print(f"held-out accuracy: {accuracy:.0%}")


if __name__ == "__main__":
    main()
