"""Gives waiting jobs their chips, and runs each on the slice that it asked for."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from chip_worker.errors import Code, PodError
from chip_worker.hardware import HardwareError, Slice, parse_part
from pod_controller.fleet import placement
from pod_controller.fleet.chips import Chips
from pod_controller.fleet.fleet import Fleet
from pod_controller.fleet.part import Part
from pod_controller.runtime.listener import Listener
from pod_controller.runtime.runtime import Runtime

Waiter = TypeVar("Waiter")


def asked_for(name: str, pod: Slice) -> Slice:
    """No name is all of the pod."""
    try:
        slice_ = parse_part(name, pod) if name else pod
    except HardwareError as error:
        raise PodError(Code.INVALID_ARGUMENT, str(error)) from None
    if slice_.chips > pod.chips or not placement.choose(pod, slice_):
        message = f"{placement.why_not(pod, slice_)}. Ask for another slice, or for none."
        raise PodError(Code.INVALID_ARGUMENT, message)
    return pod if slice_.wiring == pod.wiring else slice_


def grant(
    pod: Slice, waiting: Iterable[tuple[Waiter, Slice]], busy: Iterable[int]
) -> Iterator[tuple[Waiter, list[int]]]:
    """Those that can start now, and their chips. `waiting` has the oldest first.

    One that has to wait lays claim to the place with the fewest busy chips, and later ones start
    only elsewhere. So that place empties, and no stream of small jobs holds up a large one.
    """
    busy, claimed, refused = set(busy), set[int](), set[Slice]()
    for waiter, slice_ in waiting:
        if slice_ in refused:
            continue
        if not (chips := placement.choose(pod, slice_, busy, claimed)):
            refused.add(slice_)
            claimed.update(placement.choose(pod, slice_, busy) or ())  # After those before it.
        elif busy.isdisjoint(chips):
            busy.update(chips)
            yield waiter, chips
        else:
            claimed.update(chips)


class Carver:
    def __init__(
        self, fleet: Fleet, whole: Runtime, meter: Callable[[Slice, Sequence[int]], Listener]
    ) -> None:
        """`meter` listens for the pod to a slice whose chips have those numbers in it."""
        self.whole = whole
        self._fleet = fleet
        self._meter = meter

    @contextlib.asynccontextmanager
    async def runtime(self, slice_: Slice, chips: Sequence[int]) -> AsyncIterator[Runtime]:
        fleet, whole = self._fleet, self.whole
        accounts = [whole.hbm[device] for chip in chips for device in whole.slice.devices_of(chip)]
        for account in accounts:
            account.forget_history()
        if slice_.wiring == whole.slice.wiring:
            yield whole
            return
        fleet.parts.append(part := Part(fleet, slice_, chips))
        fleet.cubes.rewirings += bool(slice_.cubes and whole.slice.cubes)
        engine = Chips(fleet, part)
        supervisor = asyncio.create_task(engine.supervise())
        try:
            yield Runtime(engine, whole.compiler, None, [self._meter(slice_, chips)], accounts)
        finally:
            supervisor.cancel()
            fleet.parts.remove(part)
            part.close()
