"""Strays: scalars that were read from outside their table, and slices outside their ref.

`jnp.where(i > 0, table[i - 1], 0)` reads before it chooses, and a pipeline's first steps may await
no bytes in slot -1. Neither does harm on a TPU. So each is a fault only once it is put to use.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from chip_worker.errors import PodError
from chip_worker.ir.program import Op, Space
from chip_worker.mosaic.dataflow import REF_VIEWS


class Stray:
    """An op that takes it for a number or a ref fails, so ops that never meet one need no check."""

    def __init__(self, error: PodError, *, is_empty: bool = False) -> None:
        self.error = error
        self.is_empty = is_empty  # Whether it is a slice with no elements.

    def _fail(self, *arguments: object, **options: object) -> NoReturn:
        raise self.error

    __array__ = __bool__ = __eq__ = __float__ = __index__ = __int__ = __ne__ = _fail


def can_make(op: Op) -> bool:
    return op.name in REF_VIEWS or (op.name == "load" and op.operands[0].space is Space.SMEM)


def made(op: Op, operands: Sequence[Any], error: PodError) -> Stray:
    sizes = operands[1 + len(op.operands[0].shape) :] if op.name == "ref_slice" else ()
    is_empty = any(not isinstance(size, Stray) and size == 0 for size in sizes)
    return Stray(error, is_empty=is_empty or _is_empty(operands[0]))


def moves_nothing(op: Op, operands: Sequence[Any]) -> bool:
    """The second operand is a start's target, and what a wait counts the bytes of."""
    return op.name in ("dma_start", "dma_wait") and _is_empty(operands[1])


def _is_empty(ref: Any) -> bool:
    return ref.is_empty if isinstance(ref, Stray) else not ref.bytes


def computed(op: Op, operands: Sequence[Any], stray: Stray) -> Any:
    """The result of an op on values: the stray among them, unless the others decide it."""
    known = [x for x in operands if not isinstance(x, Stray)]
    if op.name == "select" and not isinstance(chosen := operands[0], Stray):
        return operands[1] if np.all(chosen) else stray if np.any(chosen) else operands[2]
    is_logical = op.name in ("and", "or") and op.result.dtype == bool
    return known[0] if is_logical and known and np.all(known[0] == (op.name == "or")) else stray
