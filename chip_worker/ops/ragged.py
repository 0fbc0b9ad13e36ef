"""`ragged_all_to_all`: each member of a group sends slices of its rows into the others' arrays.

Its operands are the array that it updates, the rows, and four tables that have the same number of
entries for each member: where each slice starts, its length, where it goes, and the lengths of
those that arrive.
"""

from collections.abc import Sequence

import numpy as np

from chip_worker.errors import Code, PodError, used_at
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op
from chip_worker.ir.traits import Aliasing, Effects, Kind, Traits, Unit
from chip_worker.network.exchange import Exchange
from chip_worker.ops.collectives import Collective, Participant

ROWS, SEND_SIZES = 1, 3  # Among the operands.

# Ahead of the rows goes each slice's place and length, since only the sender knows the first.
_HEADER = np.dtype(np.int32)
HEADER_BYTES = 2 * _HEADER.itemsize


def _ragged_all_to_all(op: Op, participant: Participant) -> Collective:
    group = participant.groups(op)[0].tolist()

    def fault(problem: str) -> PodError:
        return PodError(
            Code.INVALID_ARGUMENT,
            f"In the ragged_all_to_all{used_at(op.source)}, device {participant.device} {problem}",
        )

    def slices(starts: Array, sizes: Array, array: Array, verb: str) -> list[slice]:
        found = [slice(x, x + y) for x, y in zip(starts.tolist(), sizes.tolist(), strict=True)]
        for each in found:
            if each.start != each.stop and not 0 <= each.start < each.stop <= len(array):
                raise fault(
                    f"{verb} rows {each.start}:{each.stop} of {len(array)}. A TPU would touch "
                    "other memory. Make the array fit the worst case, or cut the sizes."
                )
        return found

    def exchange_rows(exchange: Exchange, operands: Sequence[Array]) -> list[Array]:
        output, rows, *tables = operands
        starts, sizes, places, expected = (x.reshape(len(group), -1) for x in tables)
        for at, member in enumerate(group):
            pieces = [rows[each] for each in slices(starts[at], sizes[at], rows, "sends")]
            exchange.send(member, 0, np.array([places[at], sizes[at]], _HEADER))
            exchange.send(member, 1, np.concatenate(pieces))
        result = output.copy()
        for at, member in enumerate(group):
            there, lengths = exchange.receive(member, 0, _HEADER, (2, sizes.shape[1]))
            arrived = exchange.receive(member, 1, rows.dtype, (lengths.sum(), *rows.shape[1:]))
            if (lengths != expected[at]).any():
                raise fault(
                    f"expects {expected[at].tolist()} rows from device {member}, which sends "
                    f"{lengths.tolist()}. A TPU would hang. recv_sizes has to be the all_to_all of "
                    "send_sizes."
                )
            pieces = np.split(arrived, np.cumsum(lengths[:-1]))
            for each, piece in zip(slices(there, lengths, result, "is sent"), pieces, strict=True):
                result[each] = piece
        return [result]

    return exchange_rows


OPS = {
    "ragged_all_to_all": Traits(
        _ragged_all_to_all, Kind.EXCHANGE, Aliasing.UPDATES, Effects.COMMUNICATES, Unit.LINKS
    )
}
