"""The ops that start DMAs, signal semaphores and wait for them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Space
from chip_worker.mosaic.core import Core
from chip_worker.mosaic.refs import Accesses, KernelFault, Memory, Ref
from chip_worker.mosaic.remote import Place
from chip_worker.mosaic.semaphores import Arrival
from chip_worker.mosaic.signature import by_role
from chip_worker.ops.elementwise import Function


def _barrier(op: Op) -> Function:
    memory = Memory(-1 - op["collective_id"], Space.SEMAPHORE, np.zeros(1, np.int32))
    return lambda core: Ref(memory, memory.parts, memory.parts.dtype, ())


def _destination(core: Core, given: dict[str, Any]) -> tuple[int, int]:
    """A device is named by its place in the program's mesh."""
    participant = core.launch.device.participant
    place, number = int(given.get("device", participant.partition)), given.get("core", core.number)
    if not 0 <= place < len(participant.devices):
        raise KernelFault(
            f"sends to device {place}, and its mesh has {len(participant.devices)}. Take the "
            "neighbour's index modulo the size of the axis."
        )
    if not 0 <= number < core.launch.cores:
        raise KernelFault(f"sends to core {number}, and runs on {core.launch.cores}.")
    return int(participant.devices[place]), int(number)


def _send(core: Core, op: Op, given: dict[str, Any], target: Place | None, data: Array) -> None:
    device, number = _destination(core, given)
    address = core.address(given["semaphore"])._replace(core=number)
    core.launch.inbox.send(device, address, op.source, target, data)
    core.reads.clear()


def _under_way(ref: Ref, accesses: Accesses, line: str, amount: int) -> Arrival:
    return Arrival(amount, line, ref.start, accesses.add(ref.parts, line))


def _dma_start(op: Op) -> Function:
    """A local copy is made at once. Nothing can tell, since an early access is an error."""
    is_remote = "device" in op["roles"] or "core" in op["roles"]

    def start(core: Core, *operands: Any) -> list[Array]:
        given = by_role(op, operands)
        source, target = given["source"], given["target"]
        if not target.bytes:
            return []
        core.note_read(source, op.source)
        leaving = _under_way(source, source.memory.draining, op.source, target.bytes)
        if is_remote:
            _send(core, op, given, Place.of(target), source.read().copy())
            if "sent" in given:
                core.semaphore(given["sent"]).add(leaving)
            else:
                leaving.finish()
            return []
        target.check_drained()
        target.write(source.read())
        coming = _under_way(target, target.memory.filling, op.source, target.bytes)
        core.semaphore(given["semaphore"]).add(
            dataclasses.replace(coming, finish=lambda: (coming.finish(), leaving.finish()))
        )
        return []

    return start


def _dma_wait(op: Op) -> Function:
    def wait(core: Core, semaphore: Ref, moved: Ref) -> list[Array]:
        core.wait(semaphore, moved.bytes, op.source, moved)
        return []

    return wait


def _signal(op: Op) -> Function:
    def signal(core: Core, *operands: Any) -> list[Array]:
        given = by_role(op, operands)
        _send(core, op, given, None, np.array(given["amount"], np.int32))
        return []

    return signal


def _wait(op: Op) -> Function:
    def wait(core: Core, semaphore: Ref, amount: Array) -> list[Array]:
        core.wait(semaphore, int(amount), op.source)
        return []

    return wait


def _semaphore_read(op: Op) -> Function:
    def read(core: Core, ref: Ref) -> Any:
        semaphore = core.semaphore(ref)
        core.launch.turns.give_way(core.number, lambda: True)  # The kernel may be polling.
        while core.launch.has_peers and core.launch.inbox.poll():
            pass
        semaphore.absorb_all()
        return np.int32(semaphore.count)

    return read


RULES: dict[str, Callable[[Op], Function]] = {
    "barrier": _barrier,
    "dma_start": _dma_start,
    "dma_wait": _dma_wait,
    "semaphore_read": _semaphore_read,
    "signal": _signal,
    "wait": _wait,
}
