"""Tells the all-reduces that the program's author wrote from those that the partitioner adds.

The partitioner's are parts of one larger sum, whose order nothing fixes. The author's each have a
value of their own, which rearranging them in a narrow type would change.
"""

from typing import Any

from jax.extend.mlir import ir

from pod_controller.compiler.frontend import splits

_ATTRIBUTES = "mhlo.frontend_attributes"
_KEY = "podsim_explicit"


def mark_explicit(module: Any, artifact: bytes) -> bytes:
    """`artifact`, which is `module` serialized, with a mark on each. It changes `module`."""
    if b"all_reduce" not in artifact:
        return artifact
    for op in splits.find_ops(module.operation, ["stablehlo.all_reduce"]):
        op.attributes[_ATTRIBUTES] = ir.DictAttr.get({_KEY: ir.StringAttr.get("true")})
    return bytes(module.operation.get_asm(binary=True, enable_debug_info=True))


def is_explicit(op: Any) -> bool:
    return _ATTRIBUTES in op.attributes and _KEY in op.attributes[_ATTRIBUTES]
