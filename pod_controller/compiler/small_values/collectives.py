"""What a collective gives each partition, when all of their operands are at hand."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from chip_worker.ops import regions

# For each operand, the arrays of some partitions. It is empty if the operand is not known.
Operands = Sequence[Sequence[Array]]


def result(op: Op, at: int, operands: Operands, partitions: int) -> list[Array]:
    """One of the op's results, on each partition. An operand may have one array for them all."""
    value = op.results[at]
    found = [np.zeros(value.shape, value.dtype)] * partitions
    if op.name == "collective_permute":
        for source, target in op["source_target_pairs"].reshape(-1, 2).tolist():
            found[target] = operands[0][source % len(operands[0])]
        return found
    for group in op["groups"].tolist():
        members = [member for member in group if member >= 0]
        theirs = [[x[member % len(x)] for member in members] if x else [] for x in operands]
        for member, array in zip(members, _RULES[op.name](op, at, theirs), strict=True):
            found[member] = array
    return found


def _total(op: Op, arrays: Sequence[Array]) -> Array:
    combine = regions.combiner(op)
    total = functools.reduce(lambda x, y: combine(x, y)[0], map(dtypes.widen, arrays))
    return dtypes.narrow(total, arrays[0].dtype)


def _all_gather(op: Op, at: int, operands: Operands) -> list[Array]:
    return [np.concatenate(operands[at], op["axes"][at])] * len(operands[at])


def _all_reduce(op: Op, at: int, operands: Operands) -> list[Array]:
    return [_total(op, operands[at])] * len(operands[at])


def _reduce_scatter(op: Op, at: int, operands: Operands) -> list[Array]:
    return np.split(_total(op, operands[at]), len(operands[at]), op["axes"][at])


def _all_to_all(op: Op, at: int, operands: Operands) -> list[Array]:
    if "split_dimension" not in op.attributes:  # Then there is one operand for each member.
        return [arrays[at] for arrays in operands]
    sent = [np.split(x, len(operands[at]), op["split_dimension"]) for x in operands[at]]
    return [np.concatenate(pieces, op["concat_dimension"]) for pieces in zip(*sent, strict=True)]


_RULES: dict[str, Callable[[Op, int, Operands], list[Array]]] = {
    "all_gather": _all_gather,
    "all_reduce": _all_reduce,
    "all_to_all": _all_to_all,
    "reduce_scatter": _reduce_scatter,
}

# What any other collective gives is not known in an estimate.
KNOWN = (*_RULES, "collective_permute")
