"""A program's peak memory, from which arrays are alive at each op."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence

from chip_worker import hbm
from chip_worker.network import collectives
from chip_worker.ops import movement
from chip_worker.program import Block, Op, Value
from pod_proto.compiler_pb2 import MemoryPlan, Port


@dataclasses.dataclass(frozen=True)
class _Memory:
    """The rules of one kind of memory."""

    size: Callable[[Value], int]
    overwrites: Callable[[Op], bool]  # Whether results can take the place of dying operands.
    scratch: Callable[[Op], int]


_OVERWRITING = ("all_reduce", "dynamic_update_slice", "fusion", "scatter", "while")

_HBM = _Memory(
    size=lambda value: hbm.footprint(value.dtype, value.shape),
    overwrites=lambda op: op.name in _OVERWRITING,
    scratch=lambda op: 0,
)


def plan_memory(main: Block, parameters: Sequence[Port], results: Sequence[Port]) -> MemoryPlan:
    ports = list(zip(main.parameters + main.results, (*parameters, *results), strict=True))
    offloaded = {value for value, port in ports if port.memory_kind != "device"}

    def size(value: Value) -> int:
        return 0 if value in offloaded else _HBM.size(value)

    donated = [value for value, port in ports if port.donated]
    arguments, outputs = sum(map(size, main.parameters)), sum(map(size, main.results))
    reusable = collections.Counter(map(size, donated)) & collections.Counter(
        map(size, main.results)
    )
    aliased = sum(reusable.elements())

    device = dataclasses.replace(_HBM, size=size)
    host = _Memory(lambda value: value.host_bytes, lambda op: "in_place" in op.attributes, _scratch)
    return MemoryPlan(
        argument_bytes=arguments,
        output_bytes=outputs,
        aliased_bytes=aliased,
        # A result that is also an argument, or another result, still needs a copy of its own.
        peak_bytes=arguments + max(_growth(main, donated, device), outputs - aliased),
        host_bytes=_growth(main, (), host),
    )


def hbm_growth(block: Block) -> int:
    return _growth(block, (), _HBM)


def _scratch(op: Op) -> int:
    """The RAM that NumPy takes in passing: copies widened to f32, and scatter's positions."""
    if op.name in ("convolution", "dot_general", "reduce", "reduce_window", "scatter", "sort"):
        return 6 * sum(value.size for value in op.operands)
    return sum(value.host_bytes for value in op.results) if op.name in collectives.RULES else 0


def _growth(block: Block, owned: Collection[Value], memory: _Memory) -> int:
    """The most bytes in use beyond the parameters. The block may free those that it `owns`."""
    buffer_of = _buffers(block)
    last_use = {
        buffer_of[value]: at
        for at, op in enumerate(block.ops)
        for value in op.results + op.operands
    }
    for value in (*block.results, *(set(block.parameters) - set(owned))):
        last_use[buffer_of[value]] = len(block.ops)

    live = peak = 0
    for at, op in enumerate(block.ops):
        touched = {buffer_of[value] for value in op.operands + op.results}
        dying = {buffer for buffer in touched if buffer and last_use[buffer] == at}
        created = [value for value in op.results if buffer_of[value] is value]
        live += sum(map(memory.size, created))
        shared = 0
        if memory.overwrites(op):
            whole = dying.intersection(_overwritable(op, buffer_of))
            sizes = [collections.Counter(map(memory.size, values)) for values in (whole, created)]
            shared = sum((sizes[0] & sizes[1]).elements())
        peak = max(peak, live - shared + memory.scratch(op) + _inner_growth(op, memory))
        live -= sum(map(memory.size, dying))
    return peak


def _overwritable(op: Op, buffer_of: dict[Value, Value | None]) -> list[Value | None]:
    """The buffers that an op reads whole and in order, so that it can write just behind."""
    operands = op.operands[:1] if op.name in ("dynamic_update_slice", "scatter") else op.operands
    buffers = ((value, buffer_of[value]) for value in operands)
    return [buffer for value, buffer in buffers if buffer and buffer.size == value.size]


def _inner_growth(op: Op, memory: _Memory) -> int:
    if op.name == "while":
        condition, body = op.regions
        return max(_growth(condition, (), memory), _growth(body, body.parameters, memory))
    if op.name == "case":  # A branch's results are the op's own, which are counted already.
        most = max(_growth(branch, (), memory) for branch in op.regions)
        return max(0, most - sum(map(memory.size, op.results)))
    return 0


def _buffers(block: Block) -> dict[Value, Value | None]:
    """For each value, the value whose memory holds it, or None if it is made on the fly."""
    stored = _must_be_stored(block)
    buffer_of: dict[Value, Value | None] = {value: value for value in block.parameters}
    for op in block.ops:
        for at, result in enumerate(op.results):
            if op.name in ("optimization_barrier", "reshape") or _is_invariant(op, at):
                buffer_of[result] = buffer_of[op.operands[at]]
            elif op.name in movement.VIEWS and result not in stored:
                buffer_of[result] = buffer_of[op.operands[0]] if op.operands else None
            else:
                buffer_of[result] = result
    return buffer_of


def _is_invariant(op: Op, at: int) -> bool:
    return op.name == "while" and op.regions[1].results[at] is op.regions[1].parameters[at]


def _must_be_stored(block: Block) -> set[Value]:
    """Values that some op needs in memory as they are, and cannot read through a view."""
    stored = set(block.results)
    for op in reversed(block.ops):
        takes_buffers = op.name in (*collectives.RULES, "case", "optimization_barrier", "while")
        if takes_buffers or (op.name == "reshape" and op.result in stored):
            stored.update(op.operands)
    return stored
