"""What each op that runs on a core costs: its compute, its HBM traffic, and so its time."""

import dataclasses

from chip_worker import hbm
from chip_worker.hardware import Chip
from chip_worker.ops import movement
from chip_worker.ops import mxu as mxu_ops
from chip_worker.program import Block, Op, Value
from pod_controller.compiler import placement as places
from pod_controller.compiler.cost import mxu, vector
from pod_controller.compiler.placement import Placement

_FREE = ("constant", "optimization_barrier", "partition_id", "reshape")


@dataclasses.dataclass(frozen=True)
class Work:
    seconds: float = 0
    flops: int = 0
    mxu_seconds: float = 0  # What the products alone would take at the MXUs' peak rate.
    hbm_bytes: int = 0


def hbm_seconds(read: float, written: float, chip: Chip) -> float:
    weighted = read / chip.hbm_read_share + written / chip.hbm_write_share
    return weighted / (chip.hbm_gbps * 1e9 / chip.devices)


def kernel_costs(block: Block, placement: Placement, chip: Chip) -> dict[Op, Work]:
    """For every op but transfers and branches. For a loop, it is the cost of setting it up."""
    buffer_of = places.buffers(block)
    last_reader = {buffer_of[value]: op for op in block.ops for value in op.operands}

    def stored(value: Value) -> int:
        is_elsewhere = value in placement.on_chip or value in placement.host
        return 0 if is_elsewhere else hbm.footprint(value.dtype, value.shape)

    def can_overwrite(op: Op, value: Value) -> bool:
        buffer = buffer_of[value]
        is_whole = buffer is not None and buffer.size == value.size
        return is_whole and last_reader[buffer] is op and buffer not in placement.borrowed

    # What reading each value takes of HBM. Through a view, no more than the view covers.
    fetched = {
        value: 0 if value in placement.cached else stored(value) for value in block.parameters
    }
    costs = {}
    for op in block.ops:
        for at, value in enumerate(op.results):
            fetched[value] = stored(value)
            if buffer_of[value] is not value:
                source = fetched[op.operands[at]] if op.operands else 0
                fetched[value] = min(source, fetched[value])
        if places.is_transfer(op, placement) or op.name == "case":
            continue
        if op.name == "while":
            filled = [at for at in _starting_values(op) if not can_overwrite(op, op.operands[at])]
            read = sum(fetched[op.operands[at]] for at in filled)
            written = sum(stored(op.results[at]) for at in filled)
            costs[op] = Work(hbm_seconds(read, written, chip), hbm_bytes=read + written)
            continue
        reads = [fetched[value] for value in op.operands]
        written = sum(stored(value) for value in op.results)
        if op.name in ("dynamic_update_slice", "scatter"):
            if can_overwrite(op, op.operands[0]):
                update = op.operands[1 if op.name == "dynamic_update_slice" else -1]
                written = min(written, hbm.footprint(update.dtype, update.shape))
                reads[0] = written * (op.name == "scatter")
                if op.name != "scatter" and buffer_of[update] not in block.parameters:
                    costs[op] = Work()  # Whatever computes the update writes it there.
                    continue
        elif op.name == "gather" or op.name in movement.VIEWS:
            reads[:1] = [
                min(size, hbm.footprint(op.result.dtype, op.result.shape)) for size in reads[:1]
            ]
        costs[op] = (
            Work() if _is_free(op, buffer_of, placement) else _work(op, reads, written, chip)
        )
    return costs


def _starting_values(loop: Op) -> list[int]:
    """The arrays of a loop's state that it needs in buffers of its own before its first turn."""
    producer = {value: op for op in loop.regions[1].ops for value in op.results}
    stacks = {  # Those that it overwrites completely need no start.
        at
        for at in loop["updated_in_place"]
        if producer[loop.regions[1].results[at]].operands[1].size * loop.get("trip_count", 0)
        >= loop.results[at].size
    }
    changing = (at for at in range(len(loop.results)) if not places.is_invariant(loop, at))
    return [at for at in changing if at not in stacks and loop.results[at].size > 1]


def _is_free(op: Op, buffer_of: dict[Value, Value | None], placement: Placement) -> bool:
    if op.name in _FREE or all(value in placement.host for value in op.results):
        return True
    if all(buffer_of[value] is not value for value in op.results):
        return True
    # Counters and indices are the scalar unit's, which runs ahead of the rest.
    return all(x.size == 1 and x.dtype.kind in "biu" for x in op.operands + op.results)


def _work(op: Op, reads: list[int], written: int, chip: Chip) -> Work:
    inner = op.regions[0].ops if op.name == "matmul_fusion" else (op,)
    clock = chip.clock_ghz * 1e9
    compute = sum(vector.cycles(each, chip) for each in inner if each.name not in movement.VIEWS)
    flops, ideal, read, tiles = 0, 0.0, sum(reads), op.get("tiles", 1)
    for matmul in (each for each in inner if each.name in mxu_ops.RULES):
        product = mxu.product_of(matmul)
        flops = product.flops
        if mxu.uses_mxu(matmul):
            speed = mxu.speed(matmul, chip)
            ideal = flops / (mxu.peak_flops(chip) * speed)
            # The two units work at once.
            compute = max(compute, mxu.cycles(product, speed, chip) / chip.mxu_share)
            read = sum(size * times for size, times in zip(reads, op["reads"], strict=True))
    times = compute / clock, hbm_seconds(read, written, chip)
    # With double buffering, all of the shorter is hidden but for filling and draining the pipeline.
    steps = max(tiles, (read + written) / (chip.dma_block_mib * 2**20))
    latency = chip.dma_microseconds * (bool(read) + bool(written))
    latency += chip.mxu_microseconds * bool(ideal)
    latency += chip.reduction_microseconds * any(map(vector.reduces, inner))
    return Work(1e-6 * latency + max(times) + min(times) / steps, flops, ideal, read + written)
