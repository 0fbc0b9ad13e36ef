"""What a `ragged_all_to_all` costs, from the rows that each device sends to each other one."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from chip_worker.ops import ragged
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.work import Remote, Work, moving
from pod_controller.compiler.timing.pallas import Tables
from pod_controller.compiler.timing.pallas.course import Given


class ExchangeTimer:
    """It is asked what a Pallas kernel's timer is. A device's usage is its rows for each member."""

    deciding = (ragged.SEND_SIZES,)
    needs_data = False

    def __init__(self, op: Op, target: Target) -> None:
        self._op = op
        self._target = target
        self._groups: Array = op["groups"]
        self._works: dict[bytes, Work] = {}

    def work(self, tables: Tables) -> Work:
        """Without the sizes, the shorter array is taken to be full, and shared out evenly."""
        members = self._groups.shape[1]
        rows = min(value.shape[0] for value in self._op.operands[:2])
        sent = np.full((1, members), rows / members)
        if ragged.SEND_SIZES in tables:
            sent = np.array([self._by_member(x) for x in tables[ragged.SEND_SIZES]], float)
        if sent.tobytes() not in self._works:
            self._works = {sent.tobytes(): self._work(sent[self._groups % len(sent)])}
        return self._works[sent.tobytes()]

    def mean(self, calls: Sequence[tuple[Given, float]]) -> Array:
        """Of one device's calls, each made so many times."""
        sent = [self._by_member(given.operands[ragged.SEND_SIZES]) for given, _ in calls]
        return np.asarray(np.average(sent, 0, [times for _, times in calls]))

    def combined(self, by_partition: Mapping[int, Array]) -> Work:
        sent = np.zeros((self._target.partitions, self._groups.shape[1]))
        sent[list(by_partition)] = list(by_partition.values())
        return self._work(sent[self._groups])

    def _by_member(self, sizes: Array) -> Array:
        return np.asarray(np.maximum(sizes, 0).reshape(self._groups.shape[1], -1).sum(1))

    def _work(self, sent: Array) -> Work:
        """`sent` has an axis for the groups, one for the sender and one for the receiver."""
        rows, members = self._op.operands[ragged.ROWS], self._groups.shape[1]
        row_bytes = math.prod(rows.shape[1:]) * rows.dtype.itemsize
        header = ragged.HEADER_BYTES * self._op.operands[ragged.SEND_SIZES].size / members
        ends = self._groups[:, :, None], self._groups[:, None, :]
        links = self._target.network.exchange(*ends, sent * row_bytes + header)
        most_sent, most_received = (round(sent.sum(axis).max() * row_bytes) for axis in (2, 1))
        core = moving(most_sent, most_received, self._target.chip)
        remote = Remote(1, max(most_sent, most_received), members - 1, links, links.seconds)
        return dataclasses.replace(core, seconds=core.seconds + links.seconds, remote=remote)
