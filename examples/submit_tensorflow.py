"""Estimates a TensorFlow training step, and then runs it as a job on a pod of four chips.

It needs `pip install tensorflow-cpu`. Run it with plain `python`.
"""

import numpy as np
import tensorflow as tf

import podsim


@tf.function(jit_compile=True)
def train_step(weights, batch):
    with tf.GradientTape() as tape:
        tape.watch(weights)
        logits = tf.nn.relu(batch["inputs"] @ weights["hidden"]) @ weights["output"]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["labels"], logits)
        loss = tf.reduce_mean(losses)
    gradients = tape.gradient(loss, weights)
    return {name: weights[name] - 0.05 * gradients[name] for name in weights}, {"loss": loss}


def weights_and_data():
    random = np.random.default_rng(0)
    weights = {
        "hidden": tf.constant(random.normal(size=(128, 512)) / 12, tf.float32),
        "output": tf.constant(random.normal(size=(512, 8)) / 24, tf.float32),
    }
    inputs = random.normal(size=(1024, 128)).astype(np.float32)
    return weights, {"inputs": inputs, "labels": inputs[:, :8].argmax(-1)}


def main():
    weights, data = weights_and_data()
    print(podsim.estimate(train_step, weights, data, slice="v5e-1"))
    with podsim.launch("v5e-4") as pod:
        job = pod.submit(train_step, weights, data, steps=10, batch_size=256)
        for update in job.watch():
            print(f"step {update.step}: loss {update.metrics['loss']:.4f}")


if __name__ == "__main__":
    main()
