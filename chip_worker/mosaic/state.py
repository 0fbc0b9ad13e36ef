"""The ops on a core's other state: its place, its generator, and MXUs that are driven by hand."""

import collections
from collections.abc import Callable

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from chip_worker.mosaic import core as cores
from chip_worker.mosaic.core import Core
from chip_worker.mosaic.refs import KernelFault
from chip_worker.ops import arithmetic
from chip_worker.ops.elementwise import Function


def _assert(op: Op) -> Function:
    def check(core: Core, holds: Array) -> list[Array]:
        if not holds:
            raise KernelFault(f"fails its own check: {op['message']}")
        return []

    return check


def _seed(op: Op) -> Function:
    def seed(core: Core, *seeds: Array) -> list[Array]:
        core.random = cores.generator(list(map(int, seeds)))
        return []

    return seed


def _random_bits(op: Op) -> Function:
    shape, dtype = op.result.shape, op.result.dtype
    return lambda core: core.random.integers(2**32, size=shape, dtype=np.uint32).view(dtype)


def _mxu_operand(x: Array) -> Array:
    wide = dtypes.widen(x)
    return arithmetic.round_to_bfloat16(wide) if wide.dtype.kind == "f" else wide.astype(np.int32)


def _mxu_stage(op: Op) -> Function:
    def stage(core: Core, weights: Array) -> list[Array]:
        core.mxus["staged", op["mxu"], op["register"]] = _mxu_operand(weights)
        return []

    return stage


def _mxu_multiply(op: Op) -> Function:
    """Into an accumulator, or if that is -1 into the MXU's queue of results."""
    unit, accumulator = op["mxu"], op["accumulator"]

    def multiply(core: Core, x: Array) -> list[Array]:
        if op["register"] >= 0:
            core.mxus["loaded", unit, 0] = core.mxus.get(("staged", unit, op["register"]))
        if (weights := core.mxus.get(("loaded", unit, 0))) is None:
            raise KernelFault(f"multiplies on MXU {unit} before any weights are pushed and loaded.")
        results = core.mxus.setdefault(("results", unit, accumulator), collections.deque())
        product = _mxu_operand(x) @ weights
        if accumulator >= 0 and results:
            product += np.array([results.popleft() for _ in product])
        results.extend(product)
        return []

    return multiply


def _mxu_pop(op: Op) -> Function:
    rows, dtype = op.result.shape[0], op.result.dtype

    def pop(core: Core) -> Array:
        results = core.mxus.get(("results", op["mxu"], op["accumulator"]), ())
        if len(results) >= rows:
            return np.array([results.popleft() for _ in range(rows)], dtype)
        if op["accumulator"] < 0:
            raise KernelFault(f"pops {rows} rows from MXU {op['mxu']}, which has {len(results)}.")
        return np.zeros(op.result.shape, dtype)

    return pop


RULES: dict[str, Callable[[Op], Function]] = {
    "assert": _assert,
    "core_id": lambda op: lambda core: np.int32(core.number),
    "delay": lambda op: lambda core, nanoseconds: [],
    "device_id": lambda op: lambda core: np.int32(core.launch.device.participant.partition),
    "grid_side": lambda op: lambda core: np.int32(core.launch.grid[op["axis"]]),
    "mxu_multiply": _mxu_multiply,
    "mxu_pop": _mxu_pop,
    "mxu_stage": _mxu_stage,
    "random_bits": _random_bits,
    "seed": _seed,
}
