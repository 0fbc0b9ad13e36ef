"""Carries host offload through the partitioner, which would drop it silently.

JAX marks a move with a custom call. A barrier with an attribute of our own survives in its place.
"""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from chip_worker.ir.program import Space
from pod_controller.compiler.frontend import custom_calls, modules

_CALL = "annotate_device_placement"
_KEY = "podsim_transfer"


def protect_transfers(module: Any, artifact: bytes) -> bytes:
    """`artifact`, which is `module` serialized, with its moves replaced. It changes `module`."""
    if _CALL.encode() not in artifact:
        return artifact
    for call in custom_calls.calls_of(module, _CALL):
        space = space_of(modules.mark_of(call, "_xla_buffer_placement"))
        with ir.InsertionPoint(call), call.location:
            barrier: Any = stablehlo.OptimizationBarrierOp(list(call.operands))
        modules.set_mark(barrier, _KEY, space.value)
        if "sdy.sharding" in call.attributes:
            barrier.attributes["sdy.sharding"] = call.attributes["sdy.sharding"]
        call.results[0].replace_all_uses_with(barrier.results[0])
        call.erase()
    return modules.serialized(module)


def space_of(memory_kind: str) -> Space:
    return Space.HBM if memory_kind == "device" else Space.HOST


def destination(barrier: Any) -> Space | None:
    """Where a barrier that stands for a move puts its operand."""
    mark = modules.mark_of(barrier, _KEY)
    return Space(mark) if mark else None
