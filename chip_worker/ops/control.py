"""Ops that need more of a device than their operands: kernels, loops, branches and callbacks."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from chip_worker.errors import Code, PodError, used_at
from chip_worker.ir import encoding
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import PALLAS_CALL, Block, Op
from chip_worker.ir.traits import Aliasing, Effects, Kind, Traits, Unit
from chip_worker.ops import mxu
from chip_worker.ops.collectives import Participant
from chip_worker.ops.elementwise import Function
from chip_worker.ops.kernel import Kernel
from chip_worker.scratchpad import Scratchpad
from pod_proto.chip_pb2 import KernelCall
from pod_proto.program_pb2 import Callback

# Even an empty loop takes minutes to count this far, so a longer one may as well be endless.
_MOST_ITERATIONS = 10_000_000

# Takes a list of arguments, which it empties so that dead arrays are freed, and returns results.
Routine = Callable[[list[Array]], list[Array]]


@dataclasses.dataclass
class Run:
    """One execution on one device. The controller reads it to learn why a run is late."""

    number: int
    call_host: Callable[[Callback], Callback]
    occurrences: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    # How often each region whose frequency depends on data has run, by its part's number.
    parts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    # Of the steered ops among those parts: each `KernelCall`, and how often it was made.
    kernel_calls: collections.Counter[bytes] = dataclasses.field(
        default_factory=collections.Counter
    )
    kernel_wait: str = ""  # What a kernel needs from another device.
    spins: int = 0
    loop_source: str = ""

    def note_call(self, op: Op, operands: Sequence[Array], scalars: bytes = b"") -> None:
        """Its time depends on data, so the controller is told all that decided its course."""
        (part,) = op["parts"]
        call = KernelCall(part=part, scalars=scalars)
        for at in op["deciding"]:
            call.tables[at].CopyFrom(encoding.encode_tensor(np.asarray(operands[at])))
        self.parts[part] += 1
        self.kernel_calls[call.SerializeToString(deterministic=True)] += 1


class Device(Protocol):
    participant: Participant
    scratchpad: Scratchpad
    run: Run  # The one that is under way.

    def prepare_block(self, block: Block) -> Routine: ...

    def stop_if_aborted(self) -> None: ...


def _prepare_regions(op: Op, device: Device) -> list[Routine]:
    def counted(routine: Routine, part: int) -> Routine:
        def run(arguments: list[Array]) -> list[Array]:
            device.run.parts[part] += 1
            return routine(arguments)

        return run

    routines = [device.prepare_block(region) for region in op.regions]
    return list(map(counted, routines, op["parts"])) if "parts" in op.attributes else routines


def _vector_loop(op: Op, device: Device) -> Function:
    return Kernel(op, device.scratchpad)


def _partition_id(op: Op, device: Device) -> Function:
    return lambda: np.array(device.participant.partition, op.result.dtype)


def _callback(op: Op, device: Device) -> Function:
    def callback(*operands: Array) -> list[Array]:
        arrays = map(encoding.encode_tensor, map(np.asarray, operands))
        answer = device.run.call_host(Callback(function=op["function"], arrays=arrays))
        if answer.HasField("failure"):
            message = f"The host callback{used_at(op.source)} failed: {answer.failure.message}"
            raise PodError(Code.INTERNAL, message)
        return list(map(encoding.decode_tensor, answer.arrays))

    return callback


def _rng(op: Op, device: Device) -> Function:
    """It takes no seed. So that a script repeats, each starts afresh when its program is loaded."""
    generator = np.random.default_rng(device.participant.partition)
    shape, dtype = op.result.shape, op.result.dtype

    def draw(first: Array, second: Array, *sides: Array) -> Array:
        if op["rng_distribution"] == "NORMAL":
            return np.asarray(generator.normal(float(first), float(second), shape)).astype(dtype)
        if dtype.kind in "iu":
            return np.asarray(generator.integers(first, second, shape)).astype(dtype)
        numbers = np.asarray(generator.uniform(float(first), float(second), shape)).astype(dtype)
        return np.where(numbers < second, numbers, first)  # Rounding may have reached the end.

    return draw


def _case(op: Op, device: Device) -> Function:
    branches = _prepare_regions(op, device)

    def case(index: Array, *operands: Array) -> list[Array]:
        chosen = int(index) if 0 <= int(index) < len(branches) else -1
        return branches[chosen](list(operands))

    return case


def _while(op: Op, device: Device) -> Function:
    condition, body = _prepare_regions(op, device)
    # With a trip count the condition need not run, unless it does more than decide.
    has_effects = any(inner.get("has_side_effect") for inner in op.condition.walk())
    trip_count = None if has_effects else op.get("trip_count")
    may_spin = not any(inner.name in (*mxu.OPS, PALLAS_CALL) for inner in op.body.walk())

    def loop(*initial: Array) -> list[Array]:
        state = list(initial)
        for at in op.get("updated_in_place", ()):
            state[at] = state[at].copy()
        if trip_count is not None:
            for _ in range(trip_count):
                state = body(state)
            return state
        spins = may_spin and not _ends_soon(op, state)
        while condition(state.copy())[0]:
            device.stop_if_aborted()
            device.run.spins += spins
            device.run.loop_source = op.source
            state = body(state)
        return state

    return loop


def _ends_soon(loop: Op, state: list[Array]) -> bool:
    if "trip_count" in loop.attributes:
        return True
    if "counting" not in loop.attributes:
        return False
    counter, bound = (int(state[at]) for at in loop["counting"])
    return bound - counter <= _MOST_ITERATIONS


OPS = {
    "callback": Traits(
        _callback, Kind.OPAQUE, effects=Effects.CALLS_OUT, unit=Unit.HOST, needs_device=True
    ),
    "case": Traits(_case, Kind.BRANCH, unit=Unit.NONE, needs_device=True),
    "done": Traits(None, Kind.DONE, Aliasing.FORWARDS, unit=Unit.NONE),
    "fusion": Traits(None, Kind.KERNEL, Aliasing.OVERWRITES),
    PALLAS_CALL: Traits(None, Kind.PALLAS, effects=Effects.CALLS_OUT),
    "partition_id": Traits(_partition_id, Kind.CONSTANT, unit=Unit.NONE, needs_device=True),
    "rng": Traits(_rng, Kind.OPAQUE, effects=Effects.CALLS_OUT, needs_device=True),
    "start": Traits(None, Kind.START, unit=Unit.DMA),
    "vector_loop": Traits(_vector_loop, Kind.KERNEL, needs_device=True),
    "while": Traits(_while, Kind.LOOP, Aliasing.OVERWRITES, unit=Unit.NONE, needs_device=True),
}
