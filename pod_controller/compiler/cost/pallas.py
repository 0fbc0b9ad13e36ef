"""What a stretch of a Pallas kernel asks of one core: ops with no branch or wait between them.

The TPU's compiler packs such ops into wide instructions, so the core's units work side by side.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np

from chip_worker.hardware import Chip, Gpu
from chip_worker.ir import layouts
from chip_worker.ir.program import Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import OPS
from pod_controller.compiler.cost import instructions, mxu
from pod_controller.compiler.cost.instructions import Count
from pod_controller.compiler.cost.vector import CROSS_LANE_UNITS, REGISTER_BYTES, transposing_cycles
from pod_controller.compiler.cost.work import Work

# Assumed. A core issues two scalar ops in a cycle, and one store of a register.
_SCALAR_SLOTS = 2

# Instructions for each register of the result, of the ops that only kernels have.
COUNTS = {
    "iota": Count(0),
    "multiply_high": Count(4),
    "pack": Count(1),
    "random_bits": Count(1),
    "stochastic_round": Count(1),
    "unpack": Count(1),
}


@dataclasses.dataclass
class _Demand:
    """In cycles, but for the instructions."""

    flops: int = 0
    at_peak: float = 0
    mxu: float = 0
    instructions: list[Count] = dataclasses.field(default_factory=list)
    cross_lane: float = 0
    stores: float = 0
    scalar: float = 0


def registers(value: Value) -> float:
    """Arithmetic is on 32 bits, whatever the type."""
    layout = layouts.row_major(len(value.shape))
    return max(layouts.padded_bytes(np.dtype(np.float32), value.shape, layout) / REGISTER_BYTES, 1)


def transposed_by_mxu(ops: Sequence[Op]) -> set[Value]:
    """The values that only become an MXU's weights, which it can load either way round."""
    readers = collections.defaultdict(list)
    for op in ops:
        for at, value in enumerate(op.operands):
            readers[value].append((op.name, at))
    loads = {("dot_general", 1), ("mxu_stage", 0)}
    return {value for value, found in readers.items() if loads.issuperset(found)}


def stretch_work(ops: Sequence[Op], weights: Collection[Value], chip: Chip) -> Work:
    """`weights` is the kernel's `transposed_by_mxu`."""
    demand = _Demand()
    for op in ops:
        if not (op.name == "transpose" and op.result in weights):
            _add(demand, op, chip)
    on_mxu = demand.mxu / chip.mxu_share
    on_alus = instructions.slots(demand.instructions, chip) / chip.vector_alus
    if isinstance(chip, Gpu):
        # It stands for the GPU's own kernel. Some warps use the tensor cores while others do not.
        cycles, unit = max((on_alus, "vector"), (on_mxu, "mxu"))
    else:
        on_vector = max(on_alus, demand.cross_lane, demand.stores)
        cycles, unit = max((demand.scalar, "scalar"), (on_vector, "vector"), (on_mxu, "mxu"))
        cycles += mxu.ramp_cycles(chip) if on_mxu else 0
    second = chip.clock_ghz * 1e9
    return Work(
        cycles / second,
        demand.flops,
        mxu_seconds=demand.at_peak,
        vector_seconds=on_alus / second / chip.cores_per_device,
        unit=unit,
    )


def _add(demand: _Demand, op: Op, chip: Chip) -> None:
    if op.name in ("convolution", "dot_general", "mxu_multiply"):
        _add_product(demand, op, chip)
    elif op.name in ("arg_reduce", "reduce"):
        _add_reduction(demand, op)
    elif op.name == "store" and op.operands[0].shape:
        demand.stores += max(op.operands[0].padded_bytes / REGISTER_BYTES, 1)
    elif op.name == "dma_start":
        demand.scalar += chip.index_nanoseconds * chip.clock_ghz
    elif op.name.startswith("ref_") or not any(value.shape for value in op.results):
        demand.scalar += (op.name != "constant") / _SCALAR_SLOTS
    elif op.name in COUNTS or (op.name in OPS and OPS[op.name].kind is Kind.ELEMENTWISE):
        each = COUNTS[op.name] if op.name in COUNTS else instructions.count(op)
        demand.instructions.append(Count(*(registers(op.result) * count for count in each)))
    else:
        _add_movement(demand, op, chip)


def _add_product(demand: _Demand, op: Op, chip: Chip) -> None:
    if op.name == "mxu_multiply":
        product = mxu.Product(1, op.operands[0].shape[0], chip.mxu_side, chip.mxu_side)
    else:
        product = mxu.product_of(op)
    speed = mxu.speed(op, chip)
    demand.flops += product.flops
    demand.at_peak += product.flops / (mxu.peak_flops(chip) * speed)
    demand.mxu += mxu.steady_cycles(product, speed, chip)


def _add_reduction(demand: _Demand, op: Op) -> None:
    (x,) = op.operands
    steps = 3 if op.name == "arg_reduce" else 1  # A comparison, and a selection of two things.
    demand.instructions.append(Count(steps * registers(x)))
    if len(x.shape) - 1 in op.get("dimensions", (op.get("axis"),)):
        demand.cross_lane += max(op.result.size / layouts.SUBLANES, 1) / CROSS_LANE_UNITS


def _add_movement(demand: _Demand, op: Op, chip: Chip) -> None:
    """What keeps whole registers as they are is free, and so are loads, which have three slots."""
    count, last = registers(op.result), len(op.result.shape) - 1
    sides = {value.shape[-1] for value in op.operands + op.results if value.size > 1}
    is_aligned = len(sides) <= 1 or all(side % layouts.LANES == 0 for side in sides)
    if op.name == "transpose" and op["permutation"][last] != last:
        demand.cross_lane += transposing_cycles(op.result)
    elif op.name in ("rotate", "take_along"):
        demand.cross_lane += count / CROSS_LANE_UNITS
    elif op.name == "broadcast_in_dim" and op.operands[0].shape[-1:] == (1,):
        demand.cross_lane += math.ceil(op.operands[0].size / layouts.SUBLANES) / CROSS_LANE_UNITS
    elif op.name == "reshape" and not is_aligned and 1 not in sides:
        demand.cross_lane += op.result.size * 4 / REGISTER_BYTES * chip.relayout_cycles
    elif op.name in ("concatenate", "slice") and not is_aligned:
        demand.cross_lane += count / CROSS_LANE_UNITS
