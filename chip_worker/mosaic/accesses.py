"""The ops that make refs, and load and store through them."""

from collections.abc import Callable

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from chip_worker.mosaic.core import Core
from chip_worker.mosaic.refs import Ref
from chip_worker.ops.elementwise import Function


def _allocate(op: Op) -> Function:
    def allocate(core: Core) -> Ref:
        ref = core.roots[op.result]
        ref.fill_with_poison()
        return ref

    return allocate


def _ref_slice(op: Op) -> Function:
    rank = len(op.result.shape)

    def ref_slice(core: Core, ref: Ref, *numbers: Array) -> Ref:
        sizes = list(op.result.shape)
        for axis, size in zip(op["dynamic"], numbers[rank:], strict=True):
            sizes[axis] = int(size)
        return ref.slice(numbers[:rank], tuple(sizes))

    return ref_slice


def _load(op: Op) -> Function:
    shape = op.result.shape
    sizes = shape or (1,) * len(op.operands[0].shape)

    def load(core: Core, ref: Ref, *starts: Array) -> Array:
        window = ref.window(starts, sizes, op["strides"])
        core.note_read(window, op.source)
        return window.read().reshape(shape).copy()

    return load


def _store(op: Op) -> Function:
    """Its operands are the value, the ref, the starts and perhaps a mask."""
    rank = len(op.operands[1].shape)
    sizes = op.operands[0].shape or (1,) * rank

    def store(core: Core, x: Array, ref: Ref, *rest: Array) -> list[Array]:
        window = ref.window(rest[:rank], sizes, op["strides"])
        if ref.memory.filling or ref.memory.draining:
            window.check_filled()
            window.check_drained()
        for mask in rest[rank:]:
            x = np.where(mask, x, window.read())
        window.write(np.reshape(x, sizes))
        return []

    return store


RULES: dict[str, Callable[[Op], Function]] = {
    "allocate": _allocate,
    "load": _load,
    "ref_bitcast": lambda op: lambda core, ref: ref.bitcast(op.result.dtype),
    "ref_pad": lambda op: lambda core, x: Ref(x.memory, x.parts, x.dtype, op.result.shape),
    "ref_reshape": lambda op: lambda core, ref: ref.reshape(op.result.shape),
    "ref_select": lambda op: lambda core, chosen, first, second: first if chosen else second,
    "ref_slice": _ref_slice,
    "ref_squeeze": lambda op: lambda core, ref: ref.squeeze(op["axes"]),
    "store": _store,
}
