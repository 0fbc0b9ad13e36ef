"""The SparseCores' lookups and updates of a table that is spread over all of a program's devices.

A SparseCore names each distinct id of a partition once, to the device that has its row. A lookup
gets those rows back, and an update sends each one's summed gradient along.
"""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from chip_worker.ir.traits import Aliasing, Effects, Kind, Traits, Unit
from chip_worker.network.exchange import Exchange
from chip_worker.ops import partitions, regions
from chip_worker.ops.collectives import Collective, Participant
from chip_worker.ops.partitions import GAINS, IDS, MINIBATCHES, POINTERS, SAMPLES, Partition

# After the operands that `partitions` reads, a lookup has its table. An update has the gradients,
# then the table and the optimizer's slots, and then its hyperparameters.
TABLE = GRADIENTS = MINIBATCHES + 1

ID = np.dtype(np.int32)
_PADDING = 2**31 - 1


@dataclasses.dataclass
class _Request:
    """What this device asks of one other. The last three have an element for each id."""

    rows: Array  # Of that device's table.
    places: Array  # In `rows`.
    samples: Array
    gains: Array


class _Requests:
    """Of one op on one device, which has so many samples and so many rows of the table."""

    def __init__(self, op: Op, device: int, samples: int, rows: int) -> None:
        self._op, self._device = op, device
        self._samples, self._rows = samples // op["cores"], rows // op["cores"]

    def by_minibatch(self, operands: Sequence[Array]) -> list[list[_Request]]:
        """In each, one for every device."""
        op, count = self._op, int(operands[MINIBATCHES])
        pieces = collections.defaultdict(list)
        for each in partitions.read(op, operands[POINTERS], count):
            pieces[each.minibatch, each.shard // op["cores"]].append(self._of(each, operands))
        devices = range(op["shards"] // op["cores"])
        return [[_joined(pieces[at, device]) for device in devices] for at in range(count)]

    def _of(self, partition: Partition, operands: Sequence[Array]) -> _Request:
        ids, samples, gains = (operands[at][partition.entries] for at in (IDS, SAMPLES, GAINS))
        ids, samples, gains = (each[ids != _PADDING] for each in (ids, samples, gains))
        distinct, places = np.unique(ids, return_inverse=True)
        self._require_room(partition, "ids", len(ids), "max_ids_per_partition")
        self._require_room(partition, "distinct ids", len(distinct), "max_unique_ids_per_partition")
        self._require_within(partition, distinct, self._rows, "row")
        self._require_within(partition, samples, self._samples, "sample")
        first_row = partition.shard % self._op["cores"] * self._rows
        return _Request(
            first_row + distinct, places, partition.core * self._samples + samples, gains
        )

    def _require_room(self, partition: Partition, what: str, count: int, limit: str) -> None:
        if count > self._op[limit]:
            raise partitions.fault(
                self._op,
                f"{self._whose(partition)} has {count} {what} for shard {partition.shard} of the "
                f"table, and {limit} is {self._op[limit]}. Raise that in the TableSpec, or with "
                "embedding.update_preprocessing_parameters, or turn minibatching on.",
            )

    def _require_within(self, partition: Partition, found: Array, count: int, what: str) -> None:
        if (outside := found[(found < 0) | (found >= count)]).size:
            raise partitions.fault(
                self._op,
                f"{self._whose(partition)} names {what} {outside[0]} of {count} for shard "
                f"{partition.shard}. A TPU would touch other memory. Keep ids from 0 to below the "
                "vocabulary's size, and preprocess them for this mesh.",
            )

    def _whose(self, partition: Partition) -> str:
        return f"SparseCore {partition.core} of device {self._device}"


def _joined(pieces: list[_Request]) -> _Request:
    starts = np.cumsum([0, *(len(each.rows) for each in pieces[:-1])])
    return _Request(
        np.concatenate([each.rows for each in pieces]).astype(ID),
        np.concatenate([start + each.places for start, each in zip(starts, pieces, strict=True)]),
        np.concatenate([each.samples for each in pieces]),
        np.concatenate([each.gains for each in pieces]),
    )


def _as_rows(array: Array) -> Array:
    """A table of width 1 may be a vector."""
    return array.reshape(len(array), -1)


def _quantised(op: Op, rows: Array) -> Array:
    """To the nearest of evenly spaced levels, as TensorFlow's QuantizationConfig defines it."""
    if "levels" not in op.attributes:
        return rows
    least, most, count = op["levels"]
    step = (most - least) / (count - 1)
    return np.asarray(np.floor((np.clip(rows, least, most) - least) / step + 0.5) * step + least)


def _lookup(op: Op, participant: Participant) -> Collective:
    devices, samples = participant.devices.tolist(), op.result.shape[0]
    requests = _Requests(op, participant.device, samples, op.operands[TABLE].shape[0])

    def lookup(exchange: Exchange, operands: Sequence[Array]) -> list[Array]:
        table = _as_rows(operands[TABLE])
        sums = np.zeros((samples, table.shape[1]), table.dtype)
        for minibatch, each in enumerate(requests.by_minibatch(operands)):
            asking, answering = 2 * minibatch, 2 * minibatch + 1
            for device, request in zip(devices, each, strict=True):
                exchange.send(device, asking, request.rows)
            for device in devices:
                wanted = exchange.receive(device, asking, ID, (-1,))
                exchange.send(device, answering, _quantised(op, table[wanted]))
            for device, request in zip(devices, each, strict=True):
                shape = len(request.rows), table.shape[1]
                rows = exchange.receive(device, answering, table.dtype, shape)
                np.add.at(sums, request.samples, request.gains[:, None] * rows[request.places])
        return [sums.reshape(op.result.shape)]

    return lookup


def _update(op: Op, participant: Participant) -> Collective:
    devices, optimizer = participant.devices.tolist(), regions.vectorize(op.body)
    samples, count = op.operands[GRADIENTS].shape[0], len(op.results)
    requests = _Requests(op, participant.device, samples, op.results[0].shape[0])

    def update(exchange: Exchange, operands: Sequence[Array]) -> list[Array]:
        gradients, *rest = operands[GRADIENTS:]
        gradients, settings = _as_rows(gradients), rest[count:]
        variables = [_as_rows(each).copy() for each in rest[:count]]
        width, dtype = gradients.shape[1], gradients.dtype
        for minibatch, each in enumerate(requests.by_minibatch(operands)):
            naming, giving = 2 * minibatch, 2 * minibatch + 1
            for device, request in zip(devices, each, strict=True):
                sums = np.zeros((len(request.rows), width), dtype)
                np.add.at(sums, request.places, request.gains[:, None] * gradients[request.samples])
                exchange.send(device, naming, request.rows)
                exchange.send(device, giving, sums)
            named = [exchange.receive(device, naming, ID, (-1,)) for device in devices]
            given = [
                exchange.receive(device, giving, dtype, (len(rows), width))
                for device, rows in zip(devices, named, strict=True)
            ]
            # The optimizer sees a row once, with all of its gradient, and no row that has none.
            touched, places = np.unique(np.concatenate(named), return_inverse=True)
            totals = np.zeros((len(touched), width), dtype)
            np.add.at(totals, places, np.concatenate(given))
            updated = optimizer(totals, *(x[touched] for x in variables), *settings)
            for variable, rows in zip(variables, updated, strict=True):
                variable[touched] = rows
        return [x.reshape(value.shape) for x, value in zip(variables, op.results, strict=True)]

    return update


OPS = {
    name: Traits(rule, Kind.EXCHANGE, aliasing, Effects.COMMUNICATES, Unit.SPARSE_CORES)
    for name, rule, aliasing in (
        ("embedding_lookup", _lookup, Aliasing.NONE),
        ("embedding_update", _update, Aliasing.OVERWRITES),
    )
}
