"""Carries `compute_on("tpu_sparsecore")` through the partitioner.

That drops JAX's attribute from the ops that it remakes, but keeps their names. So the mark goes
into the name.
"""

from typing import Any

from jax.extend.mlir import ir

from pod_controller.compiler.frontend import modules

_KEY, _VALUE = "_xla_compute_type", "sparseoffload"
_MARK = "podsim_sparse_cores/"


def mark(module: Any, artifact: bytes) -> bytes:
    """`artifact`, which is `module` serialized, with those ops renamed. It changes `module`."""
    if _VALUE.encode() not in artifact:
        return artifact

    def visit(op: Any) -> Any:
        if modules.mark_of(op, _KEY) == _VALUE:
            place, name = op.location, ""
            if isinstance(place, ir.NameLoc):
                name, place = place.name_str, place.child_loc
            op.location = ir.Location.name(_MARK + name, place)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return modules.serialized(module)


def is_marked(op: Any) -> bool:
    return isinstance(op.location, ir.NameLoc) and _MARK in op.location.name_str
