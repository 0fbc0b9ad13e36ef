"""The fuser.

A kernel is a `fusion` op. It holds at most one matmul, with elementwise ops, views and reductions
around it, and what passes between those never goes to memory. A value that several kernels read is
either computed again in each, or stored by the first to need it, whichever is quicker.
"""

from chip_worker.ir.program import Block
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.passes.fuse import growth, merges


def fuse(block: Block, target: Target) -> Block:
    groups = growth.grow(block, target.chip)
    merges.merge_second_passes(groups, target.chip)
    merges.merge_sums(groups, target.chip)
    return groups.to_block()
