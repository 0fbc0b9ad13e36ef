"""Searching, marking and serializing a program while it is still an MLIR module."""

from collections.abc import Iterable
from typing import Any

from jax.extend.mlir import ir

# XLA keeps these on an op through the partitioner, and drops the attributes that it does not know.
_MARKS = "mhlo.frontend_attributes"


def serialized(module: Any) -> bytes:
    return bytes(module.operation.get_asm(binary=True, enable_debug_info=True))


def find_ops(operation: Any, names: Iterable[str]) -> list[Any]:
    found, wanted = [], set(names)

    def visit(op: Any) -> Any:
        if op.name in wanted:
            found.append(op)
        return ir.WalkResult.ADVANCE

    operation.walk(visit)
    return found


def set_mark(op: Any, key: str, text: str) -> None:
    """It replaces any others."""
    op.attributes[_MARKS] = ir.DictAttr.get({key: ir.StringAttr.get(text)})


def mark_of(op: Any, key: str) -> str:
    """It is empty if the op has none."""
    if _MARKS in op.attributes and key in op.attributes[_MARKS]:
        return str(op.attributes[_MARKS][key].value)
    return ""
