"""Every op: what it computes, and its traits. Each module here has the rows of its own ops.

A rule takes an op and returns the function that performs it. That takes arrays in their stored
types, and returns one or a list of several. There are three exceptions:

- elementwise ops run inside kernels and regions, on widened arrays;
- a collective's rule also takes its `Participant`, and its function an `Exchange`;
- a rule that `needs_device` also takes a `control.Device`.
"""

from chip_worker.ir.program import Op
from chip_worker.ir.traits import Effects, Kind, Traits, Unit
from chip_worker.ops import (
    collectives,
    control,
    elementwise,
    embeddings,
    indexing,
    movement,
    mxu,
    numerical,
    ragged,
    reductions,
    sorting,
)

OPS: dict[str, Traits] = {
    **collectives.OPS,
    **control.OPS,
    **elementwise.OPS,
    **embeddings.OPS,
    **indexing.OPS,
    **movement.OPS,
    **mxu.OPS,
    **numerical.OPS,
    **ragged.OPS,
    **reductions.OPS,
    **sorting.OPS,
}

_CONTROL_FLOW = {name for name, row in OPS.items() if row.kind in (Kind.LOOP, Kind.BRANCH)}


def traits(op: Op) -> Traits:
    return OPS[op.name]


def kind(op: Op) -> Kind:
    return OPS[op.name].kind


def is_control_flow(op: Op) -> bool:
    return op.name in _CONTROL_FLOW


def is_steered(op: Op) -> bool:
    """Whether the values of some small operands, its tables, decide how much work it is."""
    return kind(op) in (Kind.EXCHANGE, Kind.PALLAS)


def is_offloaded(op: Op) -> bool:
    """Whether the SparseCores run it beside the core."""
    return traits(op).unit is Unit.SPARSE_CORES or "on_sparse_cores" in op.attributes


def is_pure(op: Op) -> bool:
    """Whether it only computes its results, so that it may run any number of times."""
    return all(traits(each).effects is Effects.NONE for each in op.walk())


def has_side_effect(op: Op) -> bool:
    """Whether it must run even if nothing reads its results."""
    return any(each.get("has_side_effect") for each in op.walk())


def prepare(op: Op, *context: object) -> elementwise.Function:
    rule = traits(op).rule
    if rule is None:
        raise ValueError(f"`{op.name}` has no value, and only an estimate can take it")
    function: elementwise.Function = rule(op, *context)
    return function
