"""The ops whose tables decide their work: Pallas kernels, ragged exchanges and embeddings.

Such an op has the tables that follow from constants as attributes. It may have others that are only
assumed, which hold until an estimate or a run knows better.
"""

from typing import Any

from chip_worker.errors import used_at
from chip_worker.ir.program import Op
from chip_worker.ir.traits import Kind
from chip_worker.mosaic.signature import describe
from chip_worker.ops import is_offloaded, kind
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.work import Work
from pod_controller.compiler.timing.embeddings import EmbeddingTimer
from pod_controller.compiler.timing.pallas import KernelTimer, Tables
from pod_controller.compiler.timing.ragged import ExchangeTimer

KNOWN, ASSUMED = "table_{}", "assumed_table_{}"  # With an operand's place, an attribute's name.


def timer_of(op: Op, target: Target) -> Any:
    if is_offloaded(op):
        return EmbeddingTimer(op, target)
    shapes = tuple((value.dtype, value.shape) for value in op.operands + op.results)
    is_kernel = kind(op) is Kind.PALLAS
    key = op.regions, op["semantics"] if is_kernel else op["groups"].tobytes(), shapes
    if key not in target.timers:
        target.timers[key] = (KernelTimer if is_kernel else ExchangeTimer)(op, target)
    return target.timers[key]


def tables_of(op: Op, form: str = KNOWN) -> Tables:
    return {at: op[form.format(at)] for at in op["deciding"] if form.format(at) in op.attributes}


def work_of(op: Op, target: Target, tables: Tables | None = None) -> Work:
    """Of one call, on the device that takes longest."""
    best = {**tables_of(op, ASSUMED), **tables_of(op), **(tables or {})}
    work: Work = timer_of(op, target).work(best)
    return work


def assumption(op: Op) -> str:
    is_kernel = kind(op) is Kind.PALLAS
    what = describe(op) if is_kernel else op.name + used_at(op.source)
    if is_offloaded(op):
        return (
            f"The {what} has unknown ids. They are assumed to be as distinct as its limits for a "
            "partition allow, and as many too, unless its row pointers are known."
        )
    if tables_of(op, ASSUMED):
        return (
            f"The {what} depends on counts of unknown choices, such as the tokens of each expert. "
            "They are assumed to be balanced: each choice is uniformly random."
        )
    if not is_kernel:
        return (
            f"The {what} has unknown sizes. They are assumed to be balanced: the shorter of its "
            "two arrays is full, and every device gets an equal share."
        )
    return (
        f"The {what} depends on unknown data. Its lengths and counts are assumed to be the largest "
        "that its arrays allow, its indices to spread evenly, and any other branch to take its "
        "more expensive side."
    )
