"""The VMEM and the SMEM that a kernel takes on a core."""

from typing import NamedTuple

from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.mosaic.signature import Signature

# The compiler streams vectors through the registers from one op to the next. It cannot get past one
# of these before all of that op's operand, or all of its regions, have gone by.
_STOPS = ("arg_reduce", "convolution", "dot_general", "for", "if", "reduce", "scope", "while")

# Their results are read again from where their operands lie.
_VIEWS = ("broadcast_in_dim", "concatenate", "reinterpret", "reshape", "slice")


class Held(NamedTuple):
    size: int
    what: str  # "blocks", "scratch" or "live values".
    value: Value
    source: str


def vmem(call: Op) -> list[Held]:
    """All that is there at the kernel's peak."""
    return [*_buffers(call, Space.VMEM), *_peak(call.body, Space.VMEM, set())]


def smem(call: Op) -> list[Held]:
    return [*_buffers(call, Space.SMEM), *_peak(call.body, Space.SMEM, set())]


def total(held: list[Held]) -> int:
    return sum(each.size for each in held)


def _size(value: Value) -> int:
    return value.packed_bytes if value.space is Space.SMEM else value.padded_bytes


def _buffers(call: Op, space: Space) -> list[Held]:
    signature = Signature(call)
    held = [Held(x.buffers * _size(x.block), "blocks", x.block, "") for x in signature.windows]
    held += [Held(_size(ref), "scratch", ref, "") for ref in signature.scratch]
    return [each for each in held if each.value.space is space]


def _peak(block: Block, space: Space, of_data: set[Value]) -> list[Held]:
    """`of_data` has the vectors that derive from a load. Others are made where they are used."""
    last_use = {x: at for at, op in enumerate(block.ops) for x in _reads(op)}
    last_use |= dict.fromkeys(block.results, len(block.ops))
    for op in reversed(block.ops):
        if op.name in _VIEWS:
            for value in op.operands:
                last_use[value] = max(last_use[value], last_use.get(op.result, 0))
    allocated: list[Held] = []
    live: list[Held] = []
    most: list[Held] = []
    for at, op in enumerate(block.ops):
        if op.name == "allocate" and op.result.space is space:
            allocated.append(Held(_size(op.result), "scratch", op.result, op.source))
            most = max(most, allocated.copy(), key=total)
        if op.name in _STOPS:
            live = [each for each in live if last_use[each.value] > at - bool(op.regions)]
            of_data.update(x for region in op.regions for x in region.parameters)
            inside = max((_peak(x, space, of_data) for x in op.regions), key=total, default=[])
            most = max(most, allocated + live + inside, key=total)
        if op.name in ("load", "random_bits") or op.regions or not of_data.isdisjoint(op.operands):
            of_data.update(op.results)
            if space is Space.VMEM and op.name not in ("load", *_VIEWS):
                vectors = (x for x in op.results if x.shape and x in last_use)
                computed = [x for x in vectors if not op.name.startswith("ref_")]
                live += [Held(_size(x), "live values", x, op.source) for x in computed]
    return most


def _reads(op: Op) -> list[Value]:
    inside = [x for each in op.walk() for region in each.regions for x in region.results]
    return [*inside, *(value for each in op.walk() for value in each.operands)]
