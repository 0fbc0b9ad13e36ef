"""Which of a loop's transfers can run during another iteration, as XLA's pipeliner finds them.

Those are the ones whose operands are known an iteration ahead, such as the next layer's weights,
and the ones whose results are only stacked up, such as the last layer's gradients.
"""

from chip_worker.ir.program import Op, Value
from chip_worker.ir.traits import Aliasing, Kind
from chip_worker.ops import is_offloaded, kind, traits
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.cost import transfers
from pod_controller.compiler.cost.target import Target


def movable_transfers(loop: Op, target: Target) -> list[Op]:
    if "shares" not in loop.attributes or loop["shares"][1] < 2:
        return []
    early, needed = known_ahead(loop), _needed_at_once(loop)
    return [
        op
        for op in filter(transfers.is_transfer, loop.body.ops)
        if (early.issuperset(op.results) or needed.isdisjoint(op.results))
        and op.name not in target.options.unpipelined
        and not is_offloaded(op)
        and not transfers.cost_of(op, target).holds_core
    ]


def known_ahead(loop: Op) -> set[Value]:
    early = {loop.body.parameters[at] for at in loop["predictable"]}
    for op in loop.body.ops:
        fetches = op.name == "all_gather" or kind(op) is Kind.COPY
        if kind(op) is Kind.BARRIER:
            early |= {y for x, y in zip(op.operands, op.results, strict=True) if x in early}
        elif (fetches or _is_light(op)) and early.issuperset(op.operands):
            early.update(op.results)
    return early


def _needed_at_once(loop: Op) -> set[Value]:
    needed = {x for at, x in enumerate(loop.body.results) if at not in loop["updated_in_place"]}
    for op in reversed(loop.body.ops):
        stacks = kind(op) is Kind.MOVE and traits(op).aliasing is Aliasing.UPDATES
        can_wait = stacks or _is_light(op) or transfers.is_transfer(op)
        if not can_wait or not needed.isdisjoint(op.results):
            needed.update(op.operands)
    return needed


def _is_light(op: Op) -> bool:
    """Whether it may move to another iteration along with a transfer."""
    if kind(op) is Kind.KERNEL:
        return not graph.matmul_of(op) and not is_offloaded(op)
    return kind(op) in (Kind.CONSTANT, Kind.VIEW)
