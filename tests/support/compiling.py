"""Compiles in this process, from JAX or from text, so that a test of the compiler needs no pod."""

import dataclasses
import math
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from chip_worker.executor import Executable
from chip_worker.hardware import parse_slice
from chip_worker.ir import encoding, text
from chip_worker.ir.program import Block
from chip_worker.network.links import Router
from chip_worker.ops import inlining
from chip_worker.ops.collectives import Participant
from chip_worker.ops.control import Run
from chip_worker.scratchpad import Scratchpad
from pod_controller.compiler import pipeline, worker
from pod_controller.compiler.analysis import verifier
from pod_controller.compiler.cost.network import Network
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.small_values.values import Evaluator
from pod_proto import channels
from pod_proto.compiler_pb2 import Compiled
from pod_proto.security import Secrets
from podsim._jax.target import lowering_for
from podsim._sdk import estimates

MIB, GIB = 2**20, 2**30

# Without these flags, the core waits for a sum.
ASYNCHRONOUS_SUMS = {
    f"xla_tpu_enable_async_collective_fusion_fuse_{op}": True
    for op in ("all_reduce", "reduce_scatter")
}


def mesh_of(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def array(*shape, dtype=jnp.bfloat16, mesh=None, spec=()):
    sharding = mesh and jax.NamedSharding(mesh, jax.P(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def slice_with(name, **figures):
    slice_ = parse_slice(name)
    return dataclasses.replace(slice_, chip=dataclasses.replace(slice_.chip, **figures))


def target_of(name="v5e-1", **figures):
    slice_ = slice_with(name, **figures)
    return Target(Network(slice_, np.arange(slice_.devices)))


def after(rewrite, program, target=None):
    """The block that a pass makes of a program's text. Both must be well formed."""
    before = text.parse(program)
    verifier.verify(before)
    block = rewrite(before, target or target_of())
    verifier.verify(block)
    return block


def vector_loop(block, vmem_bytes):
    """What the compiler makes of a block of elementwise ops and sums, for a chip's `Kernel`."""
    target = target_of(kernel_vmem_mib=vmem_bytes / MIB)
    (loop,) = [op for op in pipeline.make_plan(block, target).walk() if op.name == "vector_loop"]
    return loop


def names(block):
    """Of its ops in order. A start goes by its transfer's name."""
    return [op.body.ops[0].name if op.name == "start" else op.name for op in block.ops]


@dataclasses.dataclass
class Plan:
    compiled: Compiled
    main: Block

    def total(self, field):
        return sum(part.assumed_count * getattr(part, field) for part in self.compiled.parts)

    @property
    def seconds(self):
        return self.total("seconds")

    @property
    def peak(self):
        return self.compiled.memory.peak_bytes

    @property
    def temporaries(self):
        memory = self.compiled.memory
        return self.peak - memory.argument_bytes - memory.output_bytes + memory.aliased_bytes

    @property
    def collectives(self):
        return [
            op for op in self.main.walk() if {"groups", "source_target_pairs"} & {*op.attributes}
        ]

    @property
    def traffic(self):
        return self.total("hbm_bytes")

    @property
    def copies(self):
        """What each change of layout moves, of those that are kernels of their own."""
        return [op["moves"] for op in self.main.ops if "moves" in op.attributes]

    def run(self, *arguments):
        """On one device of a chip in this process."""
        slice_ = parse_slice("v5e-1")
        router = Router(slice_, 0, Secrets("token"), channels.LOOPBACK)
        participant = Participant(slice_, np.arange(1), 0)
        executable = Executable(self.main, participant, router, Scratchpad(128 * MIB))
        leaves = jax.tree.leaves(arguments)
        assert len(leaves) == len(self.main.parameters), "jit has dropped an unused argument"
        return executable(Run(1, call_host=None), leaves)

    def evaluate(self, *shards):
        """Each result on the first device, from each argument's arrays on all of them."""
        main, evaluator = inlining.inline(self.main), Evaluator(len(shards[0]), 128 * MIB)
        evaluator.work_left = 2**40
        known = dict(zip(main.parameters, map(tuple, shards), strict=True))
        return [evaluator.value(main, known, value)[0] for value in main.results]

    def count(self, name):
        return sum(op.name == name for op in self.main.walk())


def request_of(function, *arguments, slice="v5e-1", flags=None, **figures):
    slice_ = slice_with(slice, **figures)
    variables = (
        {"LIBTPU_INIT_ARGS": " ".join(f"--{x}={y}" for x, y in flags.items())} if flags else {}
    )
    with lowering_for(slice_.chip), mock.patch.dict(os.environ, variables):
        module, mesh = estimates.lower(function, arguments)
    return estimates.request_for(module, slice_, range(math.prod(mesh.values())))


def plan(function, *arguments, **options):
    compiled = worker.compile_program(request_of(function, *arguments, **options))
    return Plan(compiled, encoding.decode(compiled.program))
