"""What each op that runs on a core costs: its compute, its HBM traffic, and so its time."""

import dataclasses
import itertools
from collections.abc import Iterator

from chip_worker.hardware import Chip, Gpu
from chip_worker.ir import layouts
from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.ir.traits import Kind, Unit
from chip_worker.ops import is_steered, kind, traits
from pod_controller.compiler.analysis import buffers, graph
from pod_controller.compiler.cost import mxu, transfers, vector
from pod_controller.compiler.cost.traffic import Traffic
from pod_controller.compiler.cost.work import Work, hbm_seconds, moving, pcie_seconds


def kernel_costs(block: Block, chip: Chip) -> dict[Op, Work]:
    """What the core does for each op but transfers. For a loop, that is to set it up.

    For a steered op it is only to copy the arrays that it overwrites, if they are still needed.
    """
    traffic = Traffic(block)
    return {op: _cost(op, traffic, chip) for op in block.ops if not transfers.is_transfer(op)}


def mxu_seconds(matmul: Op, chip: Chip) -> float:
    if not mxu.uses_mxu(matmul):
        return 0
    cycles = mxu.cycles(mxu.product_of(matmul), mxu.speed(matmul, chip), chip)
    return cycles / (chip.mxu_share * chip.clock_ghz * 1e9)


def _cost(op: Op, traffic: Traffic, chip: Chip) -> Work:
    if kind(op) is Kind.OPAQUE:
        return OPAQUE_RULES[op.name](op, chip)
    if is_steered(op):
        aliased = buffers.updated(op)
        size = sum(x.padded_bytes for x in aliased if not traffic.buffers.can_overwrite(op, x))
        return moving(size, size, chip)
    if kind(op) is not Kind.LOOP and _is_free(op, traffic.buffers.of):
        return Work()
    moved = traffic.of(op)
    if not moved:
        return Work()
    return _loop(op, *moved, chip) if kind(op) is Kind.LOOP else _kernel(op, *moved, chip)


def _loop(op: Op, read: int, written: int, chip: Chip) -> Work:
    """Filling its state, and the scalar unit's time to count, compare and branch."""
    iterations = op["shares"][1] if "shares" in op.attributes else 1
    filling, counting = moving(read, written, chip), 3 * iterations / (chip.clock_ghz * 1e9)
    unit = "hbm" if filling.seconds > counting else "scalar"
    return dataclasses.replace(filling, seconds=filling.seconds + counting, unit=unit)


def _is_free(op: Op, buffer_of: dict[Value, Value | None]) -> bool:
    if traits(op).unit in (Unit.NONE, Unit.DMA) or all(x.space is Space.HOST for x in op.results):
        return True
    if all(buffer_of[value] is not value for value in op.results):
        return True
    # Counters and indices are the scalar unit's, which runs ahead of the rest.
    return all(x.size == 1 and x.dtype.kind in "biu" for x in op.operands + op.results)


def _limit(on_mxu: float, on_vector: float, on_hbm: float) -> str:
    return max((on_hbm, "hbm"), (on_mxu, "mxu"), (on_vector, "vector"))[1]


def _callback(op: Op, chip: Chip) -> Work:
    """The core waits while the arrays cross PCIe. The Python function's own time is left out."""
    size = sum(value.padded_bytes for value in op.operands + op.results)
    return Work(pcie_seconds(size, chip), hbm_bytes=size, unit="host")


def _rng(op: Op, chip: Chip) -> Work:
    """A core's own generator keeps up with its writes."""
    return moving(0, op.result.padded_bytes, chip)


OPAQUE_RULES = {"callback": _callback, "rng": _rng}


def _vector_cycles(op: Op, chip: Chip) -> float:
    if op.get("turns_tiles"):
        return vector.transposing_cycles(op.result) / chip.cores_per_device
    if op.get("moves") == "lanes":
        return (
            op.result.size
            / (layouts.LANES * layouts.SUBLANES)
            * chip.relayout_cycles
            / chip.cores_per_device
        )
    return vector.cycles(op, chip)


def _operand_casts(ops: list[Op]) -> Iterator[Op]:
    before = itertools.takewhile(lambda op: kind(op) is not Kind.MATMUL, ops)
    return (op for op in before if all(x.name in ("convert", "vector_loop") for x in op.walk()))


def _kernel(op: Op, read: int, written: int, chip: Chip) -> Work:
    """The DMA works beside the core. What is fused with a matmul comes before and after it.

    Only an operand's cast is beside it, since each register is cast on its way into the MXU.
    """
    inner = [op]
    if kind(op) is Kind.KERNEL:
        inner = [each for each in op.body.ops if kind(each) not in (Kind.COPY, Kind.VIEW)]
    matmul, casts = graph.matmul_of(op), list(_operand_casts(inner))
    seconds = {each: _vector_cycles(each, chip) / (chip.clock_ghz * 1e9) for each in inner}
    for each in casts:
        if matmul and each.results[0].size == matmul.operands[1].size:
            seconds[each] *= mxu.visited_share(matmul)
    on_vector, casting = sum(seconds.values()), sum(seconds[each] for each in casts)
    on_hbm = hbm_seconds(read, written, chip)
    flops, on_mxu, at_peak = 0, 0.0, 0.0
    if matmul:
        flops, on_mxu = mxu.product_of(matmul).flops, mxu_seconds(matmul, chip)
        if on_mxu:
            at_peak = flops / (mxu.peak_flops(chip) * mxu.speed(matmul, chip))
    latencies = [
        (read, chip.dma_microseconds),
        (written, chip.dma_microseconds),
        (on_mxu, chip.mxu_microseconds),
        (any(map(vector.reduces, inner)), chip.reduction_microseconds),
    ]
    latency = 1e-6 * sum(microseconds for is_paid, microseconds in latencies if is_paid)
    if isinstance(chip, Gpu):
        latency += 1e-6 * chip.launch_microseconds
    # With double buffering, all of the shorter is hidden but for filling and draining the pipeline.
    compute = on_mxu + on_vector - min(on_mxu, casting)
    steps = max(op.get("tiles", 1), (read + written) / (chip.dma_block_mib * 2**20))
    return Work(
        seconds=latency + max(compute, on_hbm) + min(compute, on_hbm) / steps,
        flops=flops,
        mxu_seconds=at_peak,
        hbm_bytes=read + written,
        vector_seconds=on_vector,
        dma_seconds=on_hbm,
        written_bytes=written,
        unit=_limit(on_mxu, on_vector, on_hbm),
        compute_seconds=compute,
    )
