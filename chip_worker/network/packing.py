"""Types of under a byte cross links packed, as they lie in HBM. NumPy gives each a byte."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import BYTE, Array
from chip_worker.ir.program import Op, Value


def is_packed(op: Op) -> bool:
    return dtypes.bits(op.operands[0].dtype) < 8


def axes(op: Op) -> tuple[Sequence[int | None], Sequence[int | None]]:
    """Along which axis each operand, and each result, has a piece for every member of the group."""
    whole = [None] * len(op.operands)
    if "split_dimension" in op.attributes:
        return [op["split_dimension"]] * len(whole), [op["concat_dimension"]] * len(whole)
    if op.name == "all_gather":
        return whole, op["axes"]
    return op.get("axes", whole), whole


def on_the_links(op: Op) -> Op:
    """The same collective over bytes, with a row for each piece of an array."""
    if not is_packed(op):
        return op

    def as_rows(value: Value, axis: int | None) -> Value:
        count = 1 if axis is None else op["groups"].shape[1]
        return Value(BYTE, (count, Value(value.dtype, (value.size // count,)).packed_bytes))

    operand_axes, result_axes = axes(op)
    by_row = {"axes": (0,) * len(op.operands), "split_dimension": 0, "concat_dimension": 0}
    return dataclasses.replace(
        op,
        operands=tuple(map(as_rows, op.operands, operand_axes)),
        results=tuple(map(as_rows, op.results, result_axes)),
        attributes={name: by_row.get(name, value) for name, value in op.attributes.items()},
    ).with_attributes(packed_dtype=op.operands[0].dtype.name)


def pack(x: Array) -> Array:
    """Along the last axis, whose last byte is filled up with zeros."""
    width = dtypes.bits(x.dtype)
    bits = np.unpackbits(x.view(BYTE)[..., None], -1, width, "little")
    return np.packbits(bits.reshape(*x.shape[:-1], x.shape[-1] * width), -1, "little")


def unpack(data: Array, dtype: dtypes.DType) -> Array:
    bits, width = np.unpackbits(data, -1, bitorder="little"), dtypes.bits(dtype)
    elements = bits.reshape(*data.shape[:-1], bits.shape[-1] // width, width)
    return np.packbits(elements, -1, "little")[..., 0].view(dtype)
