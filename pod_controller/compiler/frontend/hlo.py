"""Turns the HLO that torch_xla sends into StableHLO."""

from typing import Any

from jax.extend import mlir

from pod_proto import compiler_pb2, xla_pb2

# With how many operands come before the starts.
_SLICES = {"dynamic-slice": 1, "dynamic-update-slice": 2}


def to_stablehlo(hlo: bytes) -> bytes:
    module = xla_pb2.Module.FromString(hlo)  # It keeps the fields that it does not know.
    last = max(op.id for each in module.computations for op in each.instructions)
    for computation in module.computations:
        last = _make_starts_scalars(computation, last)
    return bytes(mlir.hlo_to_stablehlo(module.SerializeToString()))


def _make_starts_scalars(computation: Any, last: int) -> int:
    """HLO also takes a vector's start as an array of one element. Returns the last id in use."""
    ops = {op.id: op for op in computation.instructions}
    reshapes = {}
    for op in ops.values():
        if op.opcode in _SLICES and len(op.operands) == _SLICES[op.opcode] + 1:
            start = ops[op.operands[-1]]
            if list(start.shape.dimensions) == [1]:
                last += 1
                scalar = xla_pb2.Shape(
                    element_type=start.shape.element_type, layout=compiler_pb2.TiledLayout()
                )
                reshapes[op.id] = xla_pb2.Module.Instruction(
                    name=f"start.{last}",
                    opcode="reshape",
                    shape=scalar,
                    id=last,
                    operands=[start.id],
                )
                op.operands[-1] = last
    if reshapes:
        ordered = [each for op in ops.values() for each in (reshapes.get(op.id), op) if each]
        del computation.instructions[:]
        computation.instructions.extend(ordered)
    return last
