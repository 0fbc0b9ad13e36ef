"""Hands work to the SparseCores, which then run it beside the core."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind
from pod_controller.compiler import limits, rewriting
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.analysis.buffers import Buffers
from pod_controller.compiler.cost import vector
from pod_controller.compiler.cost.target import Target

_LEAST_INDICES = 1024  # Assumed. The core is done with fewer before a SparseCore has started.

_OFFLOADABLE = (Kind.ARRAY, Kind.ELEMENTWISE, Kind.MOVE, Kind.REDUCTION, Kind.VIEW)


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


def offload_marked_ops(block: Block, target: Target) -> Block:
    """Ops under `compute_on` become kernels, as few as the others between them allow.

    SparseCores have no MXU, so a matmul stays on the core, as does what is only a scalar.
    """
    if not (marked := [op for op in block.ops if "compute_on" in op.attributes]):
        return block
    limits.require_sparse_cores('compute_on("tpu_sparsecore")', marked[0].source, target.chip)
    producer, uses = graph.producers(block.ops), graph.use_counts(block)
    moved: set[Op] = set()
    for op in filter(_can_move, marked):
        if not _is_made_on_the_fly(op) or any(producer.get(x) in moved for x in op.operands):
            moved.add(op)
    height = graph.heights(block, lambda before, after: not {before, after} <= moved)
    groups = collections.defaultdict(list)
    for op in filter(moved.__contains__, block.ops):
        groups[height[op]].append(op)
    working = [ops for ops in groups.values() if any(kind(op) is not Kind.VIEW for op in ops)]
    merged = rewriting.merge(block, working, lambda ops: _kernel(ops, producer, uses))
    return rewriting.remove_dead_ops(merged)


def _can_move(op: Op) -> bool:
    has_arrays = any(value.size > 1 for value in op.operands + op.results)
    return kind(op) in _OFFLOADABLE and has_arrays


def _is_made_on_the_fly(op: Op) -> bool:
    return op.name == "iota" or graph.repeats(op)


def _kernel(ops: Sequence[Op], producer: Mapping[Value, Op], uses: Mapping[Value, int]) -> Op:
    """It has its own copy of each broadcast that it reads, which would otherwise be stored."""
    inner_uses = collections.Counter(value for op in ops for value in op.operands)
    needed = {value for op in ops for value in op.results if uses[value] > inner_uses[value]}
    makers = dict.fromkeys(producer[value] for value in inner_uses if value in producer)
    before = (op for op in makers if op not in ops)
    inputs, body, outputs = rewriting.enclose([*filter(_is_made_on_the_fly, before), *ops], needed)
    scattered = {op.operands[0] for op in body.ops if op.name == "scatter"}
    updates = tuple(at for at, value in enumerate(body.parameters) if value in scattered)
    kernel = Op("fusion", inputs, outputs, {"on_sparse_cores": 1, "updates": updates}, (body,))
    return dataclasses.replace(kernel, source=graph.main_op(kernel).source)


def copy_live_tables(block: Block, target: Target) -> Block:
    """SparseCores update a table in place, so one that is still needed is copied first."""
    if not any(op.get("updates") for op in block.ops):
        return block
    held, ops = Buffers(block), []
    for op in block.ops:
        operands = list(op.operands)
        for at in op.get("updates", ()):
            if not held.can_overwrite(op, operands[at]):
                ops.append(Op("copy", (operands[at],), (operands[at].like(),), source=op.source))
                operands[at] = ops[-1].result
        ops.append(dataclasses.replace(op, operands=tuple(operands)) if op.get("updates") else op)
    return block.with_ops(ops)
