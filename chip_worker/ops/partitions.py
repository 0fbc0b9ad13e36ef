"""Reads the ids that jax-tpu-embedding prepares for a device's SparseCores.

With N SparseCores in all, row r of a table is row r // N of shard r % N. Each SparseCore has an
equal share of its device's samples, and a partition of their ids for each shard. Partitions lie one
after another, and `pointers` says where each ends. Minibatches repeat all of that.
"""

from collections.abc import Iterator
from typing import NamedTuple

from chip_worker.errors import Code, PodError, used_at
from chip_worker.ir import layouts
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op

# The places of the operands that every embedding op starts with.
POINTERS, IDS, SAMPLES, GAINS, MINIBATCHES = range(5)

ALIGNMENT = 8  # A partition starts at a multiple of it, and there are at least so many pointers.


class Partition(NamedTuple):
    minibatch: int
    core: int  # Of this device's SparseCores, the one whose samples these are.
    shard: int
    entries: slice  # Of the ids, the samples and the gains.


def fault(op: Op, problem: str) -> PodError:
    return PodError(Code.INVALID_ARGUMENT, f"In the {op.name}{used_at(op.source)}, {problem}")


def read(op: Op, pointers: Array, minibatches: int) -> Iterator[Partition]:
    cores, shards, size = op["cores"], op["shards"], op.operands[IDS].size
    width = max(shards, ALIGNMENT)
    if not 0 <= minibatches * cores * width <= pointers.size:
        raise fault(
            op,
            f"there are {minibatches} minibatches, and row pointers for "
            f"{pointers.size // cores // width}. Pass the inputs as they were preprocessed.",
        )
    ends = pointers[: minibatches * cores * width].reshape(cores, minibatches, width).tolist()
    start = 0
    for core in range(cores):
        # Minibatches share the whole buffer. Otherwise each SparseCore counts from its own part.
        origin = 0 if op["is_minibatched"] else core * size // cores
        limit = size if op["is_minibatched"] else size // cores
        start = start if op["is_minibatched"] else 0
        for minibatch in range(minibatches):
            for shard, end in enumerate(ends[core][minibatch][:shards]):
                if not 0 <= end <= limit:
                    raise fault(
                        op,
                        f"a row pointer is {end}, and the buffer has room for {limit} ids. "
                        "Preprocess the inputs for this mesh, with these specs.",
                    )
                entries = slice(origin + start, origin + max(start, end))
                yield Partition(minibatch, core, shard, entries)
                start = layouts.round_up(max(start, end), ALIGNMENT)
