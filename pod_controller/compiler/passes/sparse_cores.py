"""Hands gathers to the SparseCores, which then run them beside the core."""

from chip_worker.ir.program import Block, Op
from pod_controller.compiler.cost import vector
from pod_controller.compiler.cost.target import Target

_LEAST_INDICES = 1024  # Assumed. The core is done with fewer before a SparseCore has started.


def offload_gathers(block: Block, target: Target) -> Block:
    """Of tables that are too large for VMEM. A published gather from a small one stayed."""
    if "gather" not in target.options.on_sparse_cores:
        return block

    def is_offloaded(op: Op) -> bool:
        is_large = op.name == "gather" and op.operands[0].padded_bytes > target.chip.vmem_bytes
        return is_large and vector.serial_indices(op) >= _LEAST_INDICES

    return block.with_ops(
        op.with_attributes(on_sparse_cores=1) if is_offloaded(op) else op for op in block.ops
    )
