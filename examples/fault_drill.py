"""Trains the same job twice, the second time on a pod that breaks, and compares the results.

python examples/fault_drill.py [ADDRESS]

Without the address of a running pod, it starts one of its own.
"""

import sys

import jax
import numpy as np
from submit_job import make_data, make_state, train_step

import podsim


def train(pod, name):
    data = make_data(2048, 0)
    options = {"steps": 40, "batch_size": 256, "strategy": "fsdp", "checkpoint_every": 10}
    job = pod.submit(train_step, make_state(), data, name=name, **options)
    for update in job.watch():
        if update.step % 10 == 0:
            print(
                f"{name}: step {update.step}  loss {update.metrics['loss']:.4f}  "
                f"{update.seconds * 1e6:.0f} us modelled  {job.status().restarts} restart(s)"
            )
    for note in job.status().notes:
        print(f"{name}: {note}")
    return job.result()


with podsim.connect(sys.argv[1]) if sys.argv[1:] else podsim.launch("v5e-4") as pod:
    calm = train(pod, "calm")
    pod.faults.kill_chip(3, at_step=15)
    pod.faults.cut_link(0, 1, at_step=25)
    pod.faults.freeze_chip(0, at_step=35)
    shaken = train(pod, "drill")
    pod.faults.repair()
print("same bits as the calm run:", jax.tree.all(jax.tree.map(np.array_equal, calm, shaken)))
