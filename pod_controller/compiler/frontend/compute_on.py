"""Carries `compute_on("tpu_sparsecore")` through the partitioner.

That drops JAX's attribute from the ops that it remakes, but keeps their names. So the mark goes
into the name.
"""

from typing import Any

from jax.extend.mlir import ir

_ATTRIBUTES = "mhlo.frontend_attributes"
_KEY, _VALUE = "_xla_compute_type", "sparseoffload"
_MARK = "podsim_sparse_cores/"


def mark(module: Any, artifact: bytes) -> bytes:
    """`artifact`, which is `module` serialized, with those ops renamed. It changes `module`."""
    if _VALUE.encode() not in artifact:
        return artifact

    def visit(op: Any) -> Any:
        attributes = op.attributes.get(_ATTRIBUTES) or {}
        if _KEY in attributes and attributes[_KEY].value == _VALUE:
            place, name = op.location, ""
            if isinstance(place, ir.NameLoc):
                name, place = place.name_str, place.child_loc
            op.location = ir.Location.name(_MARK + name, place)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return bytes(module.operation.get_asm(binary=True, enable_debug_info=True))


def is_marked(op: Any) -> bool:
    return isinstance(op.location, ir.NameLoc) and _MARK in op.location.name_str
