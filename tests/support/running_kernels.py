"""Compiles and runs programs with Pallas kernels on chips within this process."""

import contextlib
import dataclasses
import inspect
import re

import jax
import numpy as np
from jax.experimental import pallas as pl

import compiling
from chip_worker.errors import PodError
from chip_worker.executor import Executable
from chip_worker.hardware import parse_slice
from chip_worker.ops import arithmetic
from chip_worker.ops.collectives import Participant
from chip_worker.ops.control import Run
from chip_worker.scratchpad import Scratchpad
from pod_controller.runtime.kernels import Kernels
from pod_proto.chip_pb2 import KernelCall
from podsim._jax.target import lowering_for
from routers import Routers


@dataclasses.dataclass
class Outcome:
    results: object
    plan: compiling.Plan
    parts: list  # Each with how often it ran.
    link_bytes: dict

    def total(self, field):
        return sum(count * getattr(part, field) for part, count in self.parts)


def execute(function, *arguments, slice="v5e-1", devices=1):
    """With several devices, each has its own rows of every argument and result."""
    slice_, given = parse_slice(slice), jax.tree.leaves(arguments)
    mesh = compiling.mesh_of(x=devices) if devices > 1 else None
    if mesh:
        rows = jax.P("x")
        function = jax.shard_map(
            function, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
        )
    types = jax.tree.map(
        lambda x: compiling.array(*x.shape, dtype=x.dtype, mesh=mesh, spec=["x"]), arguments
    )
    jitted = jax.jit(function, keep_unused=True)
    plan = compiling.plan(jitted, *types, slice=slice)
    if plan.compiled.HasField("cannot_run"):
        raise PodError.from_proto(plan.compiled.cannot_run)

    def work(router, device, number):
        participant = Participant(slice_, np.arange(devices), device)
        executable = Executable(plan.main, participant, router, Scratchpad(slice_.chip.vmem_bytes))
        shards = [np.split(x, devices)[device] if mesh else np.asarray(x) for x in given]
        run = Run(number, call_host=None)
        with arithmetic.computing(is_ieee=False):
            return executable(run, shards), run

    with contextlib.closing(Routers(slice_)) as routers:
        shards, runs = zip(*routers.on_devices(work, devices), strict=True)
        sent = +routers.link_bytes()
    leaves = [np.concatenate(each) if mesh else each[0] for each in zip(*shards, strict=True)]
    with lowering_for(slice_.chip):
        structure = jax.tree.structure(jitted.eval_shape(*types))
    calls = [[_call(*each) for each in run.kernel_calls.items()] for run in runs]
    parts = dict(enumerate(plan.compiled.parts)) | Kernels(plan.compiled, slice_).of_run(calls)
    ran = [(parts[at], count) for at, count in {0: 1, **runs[0].parts}.items()]
    return Outcome(jax.tree.unflatten(structure, leaves), plan, ran, sent)


def _call(data, count):
    call = KernelCall.FromString(data)
    call.count = count
    return call


def run(function, *arguments, **options):
    return execute(function, *arguments, **options).results


def call(kernel, like, **options):
    """A `pallas_call` with one result."""
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(like.shape, like.dtype), **options)


def line_of(function, mark):
    """A pattern for the `file.py:line` in a function that ends with the comment `mark`."""
    lines, first = inspect.getsourcelines(function)
    (at,) = [at for at, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}")]
    return rf"{re.escape(inspect.getsourcefile(function))}:{first + at}\b"
