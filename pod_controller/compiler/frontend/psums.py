"""Tells the all-reduces that the program's author wrote from those that the partitioner adds.

The partitioner's are parts of one larger sum, whose order nothing fixes. The author's each have a
value of their own, which rearranging them in a narrow type would change.
"""

from typing import Any

from pod_controller.compiler.frontend import modules

_KEY = "podsim_explicit"


def mark_explicit(module: Any, artifact: bytes) -> bytes:
    """`artifact`, which is `module` serialized, with a mark on each. It changes `module`."""
    if b"all_reduce" not in artifact:
        return artifact
    for op in modules.find_ops(module.operation, ["stablehlo.all_reduce"]):
        modules.set_mark(op, _KEY, "true")
    return modules.serialized(module)


def is_explicit(op: Any) -> bool:
    return bool(modules.mark_of(op, _KEY))
