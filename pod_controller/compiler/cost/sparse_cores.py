"""What the SparseCores' work takes. All of it rests on the one published time of a gather.

A SparseCore reads a row of up to 512 bytes, and writes another, in `sparse_core_row_nanoseconds`.
Its lanes are assumed to do one instruction in each of the TensorCore's cycles.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from chip_worker.hardware import Chip
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind
from chip_worker.ops.embeddings import GRADIENTS, ID, TABLE
from chip_worker.ops.partitions import IDS
from pod_controller.compiler.cost import instructions, network, vector, work
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.work import Remote, Work


def _pieces(size: float) -> int:
    """A long row is taken piece by piece."""
    return math.ceil(size / vector.ROW_BYTES)


def _indexed(op: Op) -> tuple[int, int]:
    """The pieces and the bytes that a gather or a scatter takes of its table."""
    moved = op.results[0] if op.name == "gather" else op.operands[-1]
    indices = vector.serial_indices(op)
    return indices * _pieces(moved.packed_bytes / indices), moved.packed_bytes


def _lane_seconds(ops: Iterable[Op], chip: Chip) -> float:
    """Of one SparseCore, from what the TensorCore's vector units would take."""
    lanes = instructions.lanes(chip) * chip.cores_per_device
    cycles = sum(vector.cycles(op, chip) for op in ops) * lanes / chip.sparse_core_lanes
    return cycles / (chip.clock_ghz * 1e9)


def _work(busy: float, share: float, read: float, written: float, chip: Chip) -> Work:
    """For so many seconds, that share of the device's SparseCores is busy."""
    seconds = max(busy, work.hbm_seconds(read, written, chip))
    return Work(
        chip.collective_microseconds * 1e-6 + seconds,
        hbm_bytes=round(read + written),
        written_bytes=round(written),
        unit="sparsecore",
        sparse_core_seconds=share * seconds,
    )


def of_gather(op: Op, chip: Chip) -> Work:
    """One that the compiler offloads by itself. A device's SparseCores share its indices."""
    seconds = _indexed(op)[0] * chip.sparse_core_row_nanoseconds * 1e-9
    size = op.result.padded_bytes
    return _work(seconds / chip.sparse_cores_per_device, 1, size, size, chip)


def _part(op: Op) -> tuple[int, int] | None:
    """The pieces and the bytes of its first operand, if it touches no more of that."""
    if vector.serial_indices(op):
        return _indexed(op)
    if op.name in ("slice", "dynamic_slice"):
        return _whole(op.result)
    return _whole(op.operands[1]) if op.name == "dynamic_update_slice" else None


def _whole(value: Value) -> tuple[int, int]:
    return _pieces(value.packed_bytes), value.packed_bytes


def of_region(kernel: Op, chip: Chip) -> Work:
    """Of `compute_on`. It streams through one SparseCore, as the published gather did."""
    body = kernel.body
    parts = {op: part for op in body.ops if (part := _part(op))}
    updates = [op for op in parts if op.name in ("scatter", "dynamic_update_slice")]
    in_place = {op.results[0] for op in updates if op.operands[0] in body.parameters}
    scanned = {x for op in body.ops for x in op.operands[1 if op in parts else 0 :]}
    reads = [_whole(x) for x in body.parameters if x in scanned]
    reads += [part for op, part in parts.items() if op.name != "dynamic_update_slice"]
    writes = [_whole(x) for x in body.results if x not in in_place] + [parts[op] for op in updates]
    read, written = (np.sum([(0, 0), *each], 0) for each in (reads, writes))
    moving = max(read[0], written[0]) * chip.sparse_core_row_nanoseconds * 1e-9
    others = (op for op in body.ops if op not in parts and kind(op) is not Kind.VIEW)
    busy = float(max(moving, _lane_seconds(others, chip)))
    return _work(busy, 1 / chip.sparse_cores_per_device, int(read[1]), int(written[1]), chip)


class Load(NamedTuple):
    """Of an embedding op, on the SparseCore that has the most of each."""

    ids: float  # Of its samples.
    rows: float  # That all ask of its shard.
    # By the device that asks and the one that has them, the rows. One number if all are alike.
    asked: Array | float


def full_load(op: Op) -> Load:
    """As many ids as the buffer and the limits have room for."""
    cores, shards = op["cores"], op["shards"]
    ids = op.operands[IDS].size / cores / shards
    ids = min(ids, op["max_ids_per_partition"])
    rows = most_distinct(op, np.array(ids)).item()
    return Load(ids * shards, rows * shards, rows * cores**2)


def most_distinct(op: Op, ids: Array) -> Array:
    """Of partitions with so many ids."""
    limit = min(op["max_unique_ids_per_partition"], _table(op).shape[0] // op["cores"])
    return np.asarray(np.minimum(ids, limit))


def _table(op: Op) -> Value:
    return op.results[0] if op.regions else op.operands[TABLE]


def of_embedding(op: Op, load: Load, target: Target) -> Work:
    """The SparseCores at each end and the links between them work one after another."""
    chip, table, cores = target.chip, _table(op), op["cores"]
    row_bytes = table.packed_bytes / table.shape[0]
    samples = (op.operands[GRADIENTS] if op.regions else op.result).shape[0] / cores
    each_row = _pieces(row_bytes) * chip.sparse_core_row_nanoseconds * 1e-9
    busy = (max(load.ids, samples) + load.rows) * each_row
    read, written = load.ids + load.rows, samples + load.rows
    if op.regions:
        touched = min(load.rows, table.shape[0] / cores)
        slots = sum(vector.slots(x, chip) for x in op.body.ops if kind(x) is Kind.ELEMENTWISE)
        cycles = table.size / table.shape[0] * slots / chip.sparse_core_lanes
        busy += touched * max(len(op.results) * each_row, cycles / (chip.clock_ghz * 1e9))
        read, written = read + touched * len(op.results), load.rows + touched * len(op.results)
        messages = [load.asked * (ID.itemsize + row_bytes)]
    else:
        messages = [load.asked * ID.itemsize, np.transpose(load.asked) * row_bytes]
    own = _work(busy, 1, cores * read * row_bytes, cores * written * row_bytes, chip)
    if target.partitions == 1:
        return own
    links = network.in_turn([target.network.among_all(sizes) for sizes in messages])
    size = cores * load.rows * (ID.itemsize + row_bytes)
    remote = Remote(1, size, target.partitions - 1, links, 0)
    return dataclasses.replace(own, seconds=own.seconds + links.seconds, remote=remote)
