"""The RAM that a chip's process takes to emulate a program, beyond the program's arguments."""

from chip_worker.ir.program import Block, Op
from chip_worker.ir.traits import Kind
from chip_worker.ops import inlining, is_control_flow, kind
from pod_controller.compiler.analysis.buffers import Buffers

# For copies widened to f32, and for a scatter's positions.
_SCRATCH_BYTES_PER_ELEMENT = 6


def ram_bytes(main: Block) -> int:
    return _growth(inlining.inline(main), owns_parameters=False)


def _growth(block: Block, *, owns_parameters: bool) -> int:
    held = Buffers(block, () if owns_parameters else block.parameters)
    dying = held.dying()
    live = most = 0
    for at, op in enumerate(block.ops):
        created = sum(value.numpy_bytes for value in held.created_by(op))
        live += created
        reused = created if "in_place" in op.attributes else 0
        most = max(most, live - reused + _scratch(op))
        live -= sum(value.numpy_bytes for value in dying[at])
    return most


def _scratch(op: Op) -> int:
    """What an op takes in passing."""
    results = sum(value.numpy_bytes for value in op.results)
    if kind(op) is Kind.LOOP:
        condition = _growth(op.condition, owns_parameters=False)
        return max(condition, _growth(op.body, owns_parameters=True))
    if is_control_flow(op):
        return max(0, *(_growth(x, owns_parameters=False) - results for x in op.regions))
    if kind(op) is Kind.PALLAS:  # Its buffers, and about as much again for widened values.
        return 2 * int(op["vmem_bytes"])
    if kind(op) is Kind.COLLECTIVE:
        return results
    if kind(op) in (Kind.ARRAY, Kind.MATMUL, Kind.REDUCTION) and op.name != "gather":
        return _SCRATCH_BYTES_PER_ELEMENT * sum(value.size for value in op.operands)
    return 0
