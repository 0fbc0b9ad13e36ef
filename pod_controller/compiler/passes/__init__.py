"""What a TPU's compiler does after partitioning. Each pass is a function from block to block."""

import dataclasses
import functools
from collections.abc import Callable

from chip_worker.hardware import Chip
from chip_worker.program import Block
from pod_controller.compiler.passes import combine, fuse, graph, loops, order, reduce_scatter, tile


def lower(main: Block, chip: Chip, partitions: int) -> Block:
    passes: tuple[Callable[[Block], Block], ...] = (
        functools.partial(reduce_scatter.form_reduce_scatters, partitions=partitions),
        graph.remove_dead_ops,
        loops.count_trips,
        loops.update_in_place,
        combine.combine_gathers,
        combine.combine_reductions,
        fuse.fuse_kernels,
        order.order_for_memory,
        functools.partial(tile.tile_kernels, vmem_bytes=chip.vmem_bytes),
    )
    for rewrite in passes:
        main = _everywhere(rewrite, main)
    return main


def _everywhere(rewrite: Callable[[Block], Block], block: Block) -> Block:
    """Applies a pass to the bodies of loops and branches, and then to the block around them."""
    ops = tuple(
        dataclasses.replace(op, regions=tuple(_everywhere(rewrite, inner) for inner in op.regions))
        if op.name in ("case", "while")
        else op
        for op in block.ops
    )
    return rewrite(graph.with_ops(block, ops))
