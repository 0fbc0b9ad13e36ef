"""What each collective op computes, in terms of messages.

An op may have several operands of one type, which travel together. Its `groups` attribute has a
row of partition ids for each group, filled with -1 where groups differ in size.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from chip_worker.hardware import Slice
from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Value
from chip_worker.ir.traits import Aliasing, Effects, Kind, Traits, Unit
from chip_worker.network import packing
from chip_worker.network.exchange import Exchange
from chip_worker.network.part import Combine, Part, Share
from chip_worker.network.plan import plan_collective
from chip_worker.ops import regions

Collective = Callable[[Exchange, Sequence[Array]], list[Array]]


@dataclasses.dataclass(frozen=True)
class Participant:
    """One of the devices that run a program together."""

    slice: Slice
    devices: Array  # By partition id.
    device: int

    @property
    def partition(self) -> int:
        return int(np.flatnonzero(self.devices == self.device)[0])

    def groups(self, op: Op) -> tuple[Array, Array]:
        """As devices: this one's group, and all of the op's groups that have that size."""
        groups = op["groups"]
        (own,) = groups[(groups == self.partition).any(1)]
        sizes, size = (groups >= 0).sum(1), int((own >= 0).sum())
        return self.devices[own[:size]], self.devices[groups[sizes == size, :size]]


Rule = Callable[[Op, Participant], Collective]


def payload_bytes(op: Op) -> int:
    """The larger of one device's input and output."""
    return max(sum(x.packed_bytes for x in values) for values in (op.operands, op.results))


def _part(op: Op, participant: Participant) -> tuple[Part, int]:
    group, groups = participant.groups(op)
    plan = plan_collective(op.name, participant.slice, groups, payload_bytes(op))
    itemsize = op.results[0].dtype.itemsize
    width = -(-payload_bytes(op) // itemsize // len(group))
    return Part(plan, group, participant.device, width, itemsize), len(group)


def _hop_combiner(op: Op) -> Combine:
    if "packed_dtype" not in op.attributes:
        return _combiner_of(op, op.operands[0].dtype)
    dtype = dtypes.BY_NAME[op["packed_dtype"]].dtype
    combine = _combiner_of(op, dtype)

    def combine_packed(x: Array, y: Array, out: Array) -> None:
        total = packing.unpack(x, dtype)
        combine(total, packing.unpack(y, dtype), out=total)
        out[...] = packing.pack(total)

    return combine_packed


def _combiner_of(op: Op, dtype: dtypes.DType) -> Combine:
    """Narrow floats travel in their own type, so each hop adds in f32 and rounds."""
    if "combiner" in op.attributes and not dtypes.is_narrow(dtype):
        return regions.COMBINERS[op["combiner"]]
    combine = regions.combiner(op)
    return lambda x, y, out: dtypes.assign(out, combine(dtypes.widen(x), dtypes.widen(y))[0])


def _overlaps(widths: list[int], share: Share) -> list[tuple[int, slice, slice]]:
    """Of arrays laid side by side, those in a stream's share: which, and the columns in each."""
    first, last = share.columns.start, share.columns.stop
    found = []
    for at, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(widths)])):
        low, high = max(start, first), min(end, last)
        if low < high:
            found.append((at, slice(low - start, high - start), slice(low - first, high - first)))
    return found


def _separate(joined: Array, widths: list[int]) -> list[Array]:
    ends = itertools.accumulate(widths)
    return [joined[..., end - width : end] for end, width in zip(ends, widths, strict=True)]


def _to_rows(x: Array, axis: int, count: int) -> Array:
    """`x` cut into `count` pieces along `axis`, a piece to a row."""
    cut = x.reshape(math.prod(x.shape[:axis]), count, math.prod(x.shape[axis:]) // count)
    return cut.swapaxes(0, 1).reshape(count, x.size // count)


def _from_rows(rows: Array, axis: int, whole: Value) -> Array:
    shape, count = whole.shape, len(rows)
    pieces = rows.reshape(count, math.prod(shape[:axis]), math.prod(shape[axis:]) // count)
    return pieces.swapaxes(0, 1).reshape(shape)


def _all_reduce(op: Op, participant: Participant) -> Collective:
    (part, _), combine = _part(op, participant), _hop_combiner(op)
    widths, dtype = [value.size for value in op.results], op.results[0].dtype
    filler = np.zeros(part.size - sum(widths), dtype)

    def all_reduce(exchange: Exchange, operands: Sequence[Array]) -> list[Array]:
        # Every member ends with every row, so it does not matter which elements a row holds.
        flat, *others = [x.reshape(-1) for x in operands]
        total = exchange.empty(part.size, dtype)
        if others or filler.size or part.needs_copy:
            flat = np.concatenate([flat, *others, filler], out=total)
        part.run(exchange, flat, total, combine)
        return [x.reshape(y.shape) for x, y in zip(_separate(total, widths), operands, strict=True)]

    return all_reduce


def _reduce_scatter(op: Op, participant: Participant) -> Collective:
    (part, size), combine = _part(op, participant), _hop_combiner(op)
    widths, dtype = [value.size for value in op.results], op.results[0].dtype
    layouts = [(share, np.argsort(share.ranks), _overlaps(widths, share)) for share in part.shares]

    def reduce_scatter(exchange: Exchange, operands: Sequence[Array]) -> list[Array]:
        rows = [_to_rows(x, axis, size) for x, axis in zip(operands, op["axes"], strict=True)]
        work = exchange.empty(part.size, dtype)
        for share, places, overlaps in layouts:
            for at, in_operand, in_share in overlaps:
                share.rows(work)[places, in_share] = rows[at][:, in_operand]
        part.run(exchange, work, work, combine)
        own = np.concatenate([share.rows(work)[share.own_row] for share in part.shares])
        pieces = _separate(own, widths)
        return [x.reshape(value.shape) for x, value in zip(pieces, op.results, strict=True)]

    return reduce_scatter


def _all_gather(op: Op, participant: Participant) -> Collective:
    part, size = _part(op, participant)
    widths, dtype = [value.size for value in op.operands], op.results[0].dtype
    layouts = [(share, _overlaps(widths, share)) for share in part.shares]

    def all_gather(exchange: Exchange, operands: Sequence[Array]) -> list[Array]:
        own = np.concatenate([x.reshape(-1) for x in operands])
        work = exchange.empty(part.size, dtype)
        for share in part.shares:
            share.rows(work)[share.own_row] = own[share.columns]
        part.run(exchange, work, work, None)
        rows = [np.empty((size, width), dtype) for width in widths]
        for share, overlaps in layouts:
            for at, in_result, in_share in overlaps:
                rows[at][share.ranks, in_result] = share.rows(work)[:, in_share]
        return list(map(_from_rows, rows, op["axes"], op.results))

    return all_gather


def _all_to_all(op: Op, participant: Participant) -> Collective:
    group = participant.groups(op)[0].tolist()
    # Without a dimension to split, there is one operand for each member.
    split, concatenated = op.get("split_dimension"), op.get("concat_dimension")

    def swap(exchange: Exchange, step: int, pieces: Sequence[Array]) -> list[Array]:
        for member, piece in zip(group, pieces, strict=True):
            exchange.send(member, step, piece)
        return [exchange.receive(member, step, piece.dtype, piece.shape) for member in group]

    def all_to_all(exchange: Exchange, operands: Sequence[Array]) -> list[Array]:
        if split is None:
            return swap(exchange, 0, operands)
        return [
            np.concatenate(swap(exchange, step, np.split(x, len(group), split)), concatenated)
            for step, x in enumerate(operands)
        ]

    return all_to_all


def _collective_permute(op: Op, participant: Participant) -> Collective:
    pairs = participant.devices[op["source_target_pairs"].reshape(-1, 2)].tolist()
    targets = [target for source, target in pairs if source == participant.device]
    sources = [source for source, target in pairs if target == participant.device]

    def collective_permute(exchange: Exchange, operands: Sequence[Array]) -> list[Array]:
        (x,) = operands
        for target in targets:
            exchange.send(target, 0, x)
        return [exchange.receive(sources[0], 0, x.dtype, x.shape) if sources else np.zeros_like(x)]

    return collective_permute


def _packing(rule: Rule, op: Op, participant: Participant) -> Collective:
    """`rule`'s collective, which moves bytes if the op's type is smaller than one."""
    if not packing.is_packed(op):
        return rule(op, participant)
    collective = rule(packing.on_the_links(op), participant)
    operand_axes, result_axes = packing.axes(op)

    def pack(x: Array, axis: int | None) -> Array:
        rows = x.reshape(1, x.size) if axis is None else _to_rows(x, axis, op["groups"].shape[1])
        return packing.pack(rows)

    def unpack(data: Array, axis: int | None, value: Value) -> Array:
        rows = packing.unpack(data, value.dtype)[:, : value.size // len(data)]
        return rows.reshape(value.shape) if axis is None else _from_rows(rows, axis, value)

    def packed(exchange: Exchange, operands: Sequence[Array]) -> list[Array]:
        results = collective(exchange, list(map(pack, operands, operand_axes)))
        return list(map(unpack, results, result_axes, op.results))

    return packed


def _traits(rule: Rule, aliasing: Aliasing = Aliasing.NONE) -> Traits:
    packed = functools.partial(_packing, rule)
    return Traits(packed, Kind.COLLECTIVE, aliasing, Effects.COMMUNICATES, Unit.LINKS)


OPS = {
    "all_gather": _traits(_all_gather),
    "all_reduce": _traits(_all_reduce, Aliasing.OVERWRITES),
    "all_to_all": _traits(_all_to_all),
    "collective_permute": _traits(_collective_permute),
    "reduce_scatter": _traits(_reduce_scatter),
}
