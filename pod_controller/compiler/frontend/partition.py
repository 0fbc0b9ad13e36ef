"""XLA's SPMD partitioner, run on its own. All of the compiler's private JAX APIs are here.

The module is compiled for the CPU with only the partitioning passes enabled, and with every
partition on the one CPU device. A hook takes the result and stops the compilation, so XLA generates
no code and computes nothing.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.extend import backend, mlir, xla
from jaxlib import xla_client
from jaxlib._hlo import HloModule

from chip_worker.errors import Code, PodError
from pod_controller.compiler.frontend import modules
from pod_controller.compiler.process import MOST_PROGRAMS
from pod_proto import compiler_pb2

_PASSES = (
    "pre-spmd-partitioner",
    "spmd-partitioner",
    "sharding-removal",
    "call-inliner",
    "tuple-simplifier",
    "cse",
    "dce",
    # A TPU has no instructions for these either: its compiler spells them out in plain ops.
    "cholesky_expander",
    "eigh_expander",
    "qr_expander",
    "rng-bit-generator-expander",
    "triangular_solve_expander",
)

# Newer JAX numbers the hook's pass, counting up over the life of the process.
_HOOK_PASSES = (
    "apply-xla-transforms",
    *(f"apply-xla-transforms-{n}" for n in range(2 * MOST_PROGRAMS)),  # One may take two runs.
)
_HOOK = "podsim"

_BATCH_NORMS = [f"stablehlo.batch_norm_{x}" for x in ("grad", "inference", "training")]


@dataclasses.dataclass(frozen=True)
class Partitioned:
    module: bytes  # StableHLO for one device.
    parameter_shardings: list[bytes]  # Each an OpSharding. Empty on a single device.
    result_shardings: list[bytes]


def partition(whole: bytes, count: int, request: compiler_pb2.CompileRequest) -> Partitioned:
    """`count` is of partitions. A replicated program has one, and passes through whole."""
    hlo = _run_passes(whole, _PASSES, count, request)
    module = HloModule.from_serialized_hlo_module_proto(hlo)
    parameters: list[Any] = []
    results: list[Any] = []
    if count > 1:
        parameters = module.spmd_parameters_shardings or []
        if output := module.spmd_output_sharding:
            results = output.tuple_shardings or [output]
    return Partitioned(
        mlir.hlo_to_stablehlo(hlo),
        list(map(_serialize, parameters)),
        list(map(_serialize, results)),
    )


def expand_batch_norms(module: Any, whole: bytes, request: compiler_pb2.CompileRequest) -> bytes:
    """The partitioner cannot split them, and a CPU's compiler expands them only after it.

    `whole` is `module` serialized, and far quicker to search.
    """
    if b"batch_norm" not in whole or not modules.find_ops(module.operation, _BATCH_NORMS):
        return whole
    return bytes(mlir.hlo_to_stablehlo(_run_passes(whole, ("batchnorm_expander",), 1, request)))


def _run_passes(
    whole: bytes, passes: tuple[str, ...], count: int, request: compiler_pb2.CompileRequest
) -> bytes:
    flags: dict[str, Any] = {
        "xla_enable_hlo_passes_only": ",".join(passes + _HOOK_PASSES),
        "xla_enable_rgv3_materialization": False,  # Most replica groups then come as plain tables.
    }
    replicas = len(request.devices) if request.is_replicated else 1
    options = backend.get_compile_options(
        num_replicas=replicas,
        num_partitions=count,
        device_assignment=np.zeros((replicas, count), int),
        env_options_overrides=flags,
    )
    build = options.executable_build_options
    build.use_shardy_partitioner = request.use_shardy
    build.allow_spmd_sharding_propagation_to_parameters = list(request.propagate_to_parameters)
    build.allow_spmd_sharding_propagation_to_output = list(request.propagate_to_results)

    taken: list[bytes] = []

    def take(hlo: bytes) -> bytes:
        taken.append(hlo)
        raise RuntimeError("podsim has what it needs")

    cpu = backend.get_backend("cpu")
    xla.register_hlo_module_transformation(take, name=_HOOK, platforms="cpu")
    try:
        cpu.compile_and_load(whole, cpu.devices()[:1] * (replicas * count), options)
    except jax.errors.JaxRuntimeError as error:
        if not taken:
            message = f"XLA could not partition the program: {error}"
            raise PodError(Code.INVALID_ARGUMENT, message) from None
    finally:
        xla.clear_hlo_module_transformation(_HOOK, platforms="cpu")
    if not taken:
        raise PodError(
            Code.INTERNAL,
            f"XLA in JAX {jax.__version__} never ran podsim's hook, so its passes have been "
            "renamed. Install a JAX version that podsim's constraints.txt names.",
        )
    return taken[0]


def _serialize(op_sharding: Any) -> bytes:
    # Newer XLA describes shardings by mesh axes, a form that its own proxy client rejects.
    sharding = xla_client.HloSharding.from_proto(op_sharding)
    return bytes(xla_client.HloSharding.v3_to_v2_sharding(sharding).to_proto().SerializeToString())
