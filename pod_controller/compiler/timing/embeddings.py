"""What an embedding op costs, from the ids that each SparseCore has for each shard."""

from collections.abc import Mapping, Sequence

import numpy as np

from chip_worker.errors import PodError
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from chip_worker.ops import partitions
from chip_worker.ops.partitions import IDS, MINIBATCHES, POINTERS
from pod_controller.compiler.cost import sparse_cores
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.work import Work
from pod_controller.compiler.timing.pallas import Tables
from pod_controller.compiler.timing.pallas.course import Given


class EmbeddingTimer:
    """It is asked what a Pallas kernel's timer is.

    A device's usage is its ids and its distinct ids, for each of its SparseCores and each shard.
    """

    deciding = (POINTERS, IDS, MINIBATCHES)
    needs_data = False

    def __init__(self, op: Op, target: Target) -> None:
        self._op = op
        self._target = target

    def work(self, tables: Tables) -> Work:
        if POINTERS in tables and MINIBATCHES in tables:
            try:
                return self.combined(self._on_each_device(tables))
            except PodError:  # Only a run refuses bad ids.
                pass
        return sparse_cores.of_embedding(self._op, sparse_cores.full_load(self._op), self._target)

    def mean(self, calls: Sequence[tuple[Given, float]]) -> Array:
        """Of one device's calls, each made so many times."""
        counts = [self._usage(given.operands) for given, _ in calls]
        return np.asarray(np.average(counts, 0, [times for _, times in calls]))

    def combined(self, by_partition: Mapping[int, Array]) -> Work:
        ids, distinct = np.stack([by_partition[at] for at in sorted(by_partition)], 1)
        asked = distinct.sum(1).reshape(len(distinct), -1, self._op["cores"]).sum(2)
        load = sparse_cores.Load(ids.sum(2).max(), distinct.sum((0, 1)).max(), asked)
        return sparse_cores.of_embedding(self._op, load, self._target)

    def _on_each_device(self, tables: Tables) -> dict[int, Array]:
        return {
            device: self._usage({at: each[device % len(each)] for at, each in tables.items()})
            for device in range(self._target.partitions)
        }

    def _usage(self, operands: Mapping[int, Array]) -> Array:
        op = self._op
        usage = np.zeros((2, op["cores"], op["shards"]))
        for each in partitions.read(op, operands[POINTERS], int(operands[MINIBATCHES])):
            count = each.entries.stop - each.entries.start
            if IDS in operands:
                distinct = len(np.unique(operands[IDS][each.entries]))
            else:
                distinct = sparse_cores.most_distinct(op, np.array(count)).item()
            usage[:, each.core, each.shard] += count, distinct
        return usage
