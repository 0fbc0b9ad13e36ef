"""Records a pod's metrics through a drill, for draw.py: `python record.py SLICE FOLDER`."""

import json
import sys
import time
import urllib.parse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import prometheus_server

import podsim

WIDTH = 256
STAGE_SECONDS = 20  # The window of the dashboards' rates.


def train_step(weights, batch):
    def loss(weights):
        return ((jnp.tanh(batch @ weights[0]) @ weights[1] - batch) ** 2).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    return [x - 0.5 * dx for x, dx in zip(weights, gradients, strict=True)], {"loss": value}


def train(pod, name):
    """Returns the job once it has run for a stage."""
    random = np.random.default_rng(0)
    weights = list(random.normal(0, 0.05, (2, WIDTH, WIDTH)).astype(np.float32))
    data = random.normal(size=(4096, WIDTH)).astype(np.float32)
    options = {"steps": 2000, "batch_size": 512, "strategy": "fsdp", "checkpoint_every": 20}
    job = pod.submit(train_step, weights, data, name=name, **options)
    next(job.watch())
    time.sleep(STAGE_SECONDS)
    return job


def drill(pod):
    """Returns the time of each moment that is worth a picture."""
    train(pod, "first").cancel()
    train(pod, "second")
    moments = {"healthy": time.time()}
    pod.faults.cut_link(2, 3)
    pod.faults.slow_link(0, 1, 4)
    time.sleep(STAGE_SECONDS)
    moments["faults"] = time.time()
    pod.faults.kill_chip(1)
    time.sleep(STAGE_SECONDS)
    return moments | {"recovered": time.time()}


def main(slice_name, folder):
    folder.mkdir(parents=True)
    with podsim.launch(slice_name) as pod:
        instance, start = urllib.parse.urlsplit(pod.metrics_url).netloc, time.time()
        with prometheus_server.running(folder, instance):
            moments = drill(pod)
            pod.close()
            time.sleep(5)
            moments["ended"] = time.time()
    facts = {"instance": instance, "start": start, "moments": moments}
    (folder / "recording.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
