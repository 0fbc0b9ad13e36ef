"""Runs MaxText's trainer on a pod that only estimates, and saves the step that it would compile.

It reads a JSON list of runs from stdin. Importing MaxText takes longer than most of them, so each
is a fork of this process. It is in a folder of its own, or `benchmarks/maxtext.py` would hide
MaxText.
"""

import functools
import json
import multiprocessing
import os
import sys
from pathlib import Path

import jax
from absl import app
from maxtext.trainers.pre_train import train

from chip_worker.hardware import parse_slice
from pod_proto.compiler_pb2 import CompileRequest
from pod_proto.settings import Settings
from podsim import _environment
from podsim._connection.client import Client
from podsim._connection.controller import Controller
from podsim._jax import attachment
from podsim._sdk import estimates

COMPILE = jax.stages.Lowered.compile


def save_step(lowered, destination, compiler_options=None):
    module = lowered.compiler_ir()
    if module.operation.attributes["sym_name"].value != "jit_train_step":
        return COMPILE(lowered, compiler_options)
    request = CompileRequest(
        module=estimates.serialize(module, (compiler_options or {}).items()),
        devices=jax.sharding.get_mesh().device_ids.flat,
    )
    unfinished = destination.with_suffix(".part")
    unfinished.write_bytes(request.SerializeToString())
    unfinished.rename(destination)
    os._exit(0)  # The controller ends with its owner.


def capture(destination, slice_name, num_slices, flags, arguments):
    with Path(destination).with_suffix(".log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ |= {"LIBTPU_INIT_ARGS": flags, _environment.ESTIMATING_VARIABLE: "1"}
    pod = Controller(Settings(parse_slice(slice_name, num_slices).to_json(), estimating=True))
    attachment.attach(Client(pod.address, pod.token))
    jax.stages.Lowered.compile = functools.partialmethod(save_step, Path(destination))
    app.run(train.main, ["train", *arguments])


for run in json.load(sys.stdin):
    process = multiprocessing.get_context("fork").Process(target=capture, kwargs=run)
    process.start()
    process.join()
    print(f"Traced {Path(run['destination']).stem}", file=sys.stderr, flush=True)
