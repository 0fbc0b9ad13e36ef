"""Merges of whole kernels that spare a pass over an array, as in XLA's multi-output fusion."""

import collections

from chip_worker.hardware import Chip, Gpu
from chip_worker.ir.program import Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind
from pod_controller.compiler.cost import mxu
from pod_controller.compiler.passes import tile
from pod_controller.compiler.passes.fuse.groups import Group, Groups, Reach, can_store


def merge_siblings(groups: Groups, value: Value) -> None:
    """Kernels that go through one array side by side can share their reading of it."""
    by_height = collections.defaultdict(list)
    for group, read in groups.readers([value]).items():
        if read.reach is Reach.ANY and not group.matmul and value.size > 1:
            by_height[group.height].append(group)
    for siblings in by_height.values():
        if len(siblings) > 1 and can_store(siblings):
            groups.merge_all(siblings)


def merge_sums(groups: Groups, chip: Chip) -> None:
    """A reduction that needs nothing else, such as a bias's gradient, joins its array's kernel."""
    maker = {value: group for group in groups for value in _outputs(group)}
    for group in groups:
        if not group.reduced or group.matmul:
            continue
        made = {value for op in group.ops for value in op.results}
        read = [x for op in group.ops for x in op.operands if x in maker and x not in made]
        makers = {maker[value].find() for value in read}
        largest = max(read, key=lambda value: value.size, default=None)
        if not largest or len(makers) > 1 or not (earlier := makers.pop()).is_kernel:
            continue
        if earlier.matmul and isinstance(chip, Gpu):
            continue
        only_reduces = all(value.size < largest.size for value in group.stored)
        if only_reduces and groups.readers(read)[group].reach is Reach.ANY:
            groups.merge(earlier, group)


def _outputs(group: Group) -> list[Value]:
    if group.is_kernel:
        return group.stored
    return [value for op in group.ops if kind(op) is not Kind.CONSTANT for value in op.results]


def merge_second_passes(groups: Groups, chip: Chip) -> None:
    """A matmul's kernel whose tiles span whole rows can go over them again after reducing them.

    That puts the softmax of attention into the kernel of its scores.
    """
    for group in groups:
        while later := _second_pass(groups, group, chip):
            groups.merge(group, later)
            group.height = later.height


def _second_pass(groups: Groups, group: Group, chip: Chip) -> Group | None:
    if not group.matmul or not group.reduced:
        return None
    product, size = mxu.product_of(group.matmul), group.matmul.result.size
    readers = [reader for reader in groups.readers(group.stored) if reader is not group]
    if not readers or not tile.spans_rows(product, chip):
        return None
    top = max(reader.height for reader in readers)
    later, *others = (reader for reader in readers if reader.height == top)
    if others or later.matmul:
        return None
    reductions = [op for op in group.ops + later.ops if kind(op) is Kind.REDUCTION]
    are_by_row = all(
        op.operands[0].size == size == op.results[0].size * product.columns for op in reductions
    )
    read = groups.readers(value for value in group.stored if value.size == size).get(later)
    return later if are_by_row and read and read.reach is Reach.ANY else None
