"""Faults that users ask for, now or at a step of a job."""

import asyncio
import itertools
from collections.abc import Collection

from chip_worker.errors import Code, PodError
from chip_worker.hardware import CUT, WHAT_HAS_CUBES
from pod_controller.fleet.fleet import Fleet
from pod_proto.chip_pb2 import Reply
from pod_proto.pod_pb2 import Fault

MOST_WAITING = 1000
LARGEST_FACTOR = 1e6

_CHIPS_NAMED = {
    Fault.KILL_CHIP: 1,
    Fault.FREEZE_CHIP: 1,
    Fault.CUT_LINK: 2,
    Fault.SLOW_LINK: 2,
    Fault.REPAIR: 0,
    Fault.KILL_CUBE: 0,
}
_NOTICE_SECONDS = 20


class FaultInjector:
    def __init__(self, fleet: Fleet) -> None:
        self.waiting: list[Fault] = []
        self._fleet = fleet

    async def inject(self, fault: Fault) -> None:
        self._check(fault)
        if fault.HasField("at_step"):
            self.waiting.append(fault)
            return
        loss = self._apply(fault)
        if loss and fault.kind == Fault.KILL_CHIP:
            await asyncio.wait([loss], timeout=_NOTICE_SECONDS)  # What follows sees the new chip.
        elif fault.kind == Fault.REPAIR:
            self.waiting.clear()

    def are_due(self, step: int, chips: Collection[int]) -> bool:
        """For a job that has these chips. No fault is for one that it would not touch."""
        return any(self._is_due(fault, step, chips) for fault in self.waiting)

    def strike(self, step: int, chips: Collection[int]) -> None:
        due = [fault for fault in self.waiting if self._is_due(fault, step, chips)]
        self.waiting = [fault for fault in self.waiting if not self._is_due(fault, step, chips)]
        for fault in due:
            self._apply(fault)

    def _is_due(self, fault: Fault, step: int, chips: Collection[int]) -> bool:
        hit = self._chips_hit(fault)
        return fault.at_step <= step and (not hit or any(chip in chips for chip in hit))

    def _chips_hit(self, fault: Fault) -> Collection[int]:
        """A repair is for the job that has the faults, those that still wait included."""
        fleet = self._fleet
        if fault.kind == Fault.KILL_CUBE:
            return fleet.cubes.places[fault.cube]
        if fault.kind != Fault.REPAIR:
            return fault.chips
        waiting = (self._chips_hit(x) for x in self.waiting if x.kind != Fault.REPAIR)
        links = (link[:2] for link in fleet.slice.faults)
        return set(itertools.chain(*waiting, *links, *fleet.cubes.replaced_places))

    def _apply(self, fault: Fault) -> asyncio.Future[Reply] | None:
        fleet = self._fleet
        if fault.kind in (Fault.KILL_CHIP, Fault.FREEZE_CHIP):
            return fleet.halt(fault.chips[0], freeze=fault.kind == Fault.FREEZE_CHIP)
        if fault.kind == Fault.KILL_CUBE:
            fleet.kill_cube(fault.cube)
        elif fault.kind == Fault.REPAIR:
            fleet.set_links(fleet.slice.repaired())
            fleet.repair_cubes()
        elif fleet.slice.slowness(*fault.chips) != CUT:
            factor = CUT if fault.kind == Fault.CUT_LINK else fault.factor
            fleet.set_links(fleet.slice.with_fault(fault.chips[0], fault.chips[1], factor))
        return None

    def _check(self, fault: Fault) -> None:
        if complaint := self._complaint(fault):
            raise PodError(Code.INVALID_ARGUMENT, complaint)

    def _complaint(self, fault: Fault) -> str | None:
        slice_, chips = self._fleet.slice, list(fault.chips)
        if _CHIPS_NAMED.get(fault.kind) != len(chips):
            return f"There is no fault of kind {fault.kind} that names {len(chips)} chips."
        if fault.kind == Fault.KILL_CUBE and not 0 <= fault.cube < (count := len(slice_.cubes)):
            has = f"has 0 to {count - 1}" if count else f"has none. {WHAT_HAS_CUBES}"
            return f"There is no cube {fault.cube}: {slice_.name} {has.rstrip('.')}."
        for chip in chips:
            if not 0 <= chip < slice_.chips:
                return f"There is no chip {chip}: {slice_.name} has 0 to {slice_.chips - 1}."
        if len(chips) == 2 and chips[1] not in (linked := slice_.fabric.neighbours(chips[0])):
            return (
                f"No link joins chips {chips[0]} and {chips[1]}. The neighbours of "
                f"{slice_.describe_chip(chips[0])} are {', '.join(map(str, linked)) or 'none'}."
            )
        if fault.kind == Fault.SLOW_LINK and not 1 <= fault.factor <= LARGEST_FACTOR:
            return (
                f"The factor must be from 1 to {LARGEST_FACTOR:,.0f}, not {fault.factor:g}. It "
                "says how many times slower the link gets: 10 leaves a tenth of its bandwidth."
            )
        if fault.HasField("at_step") and fault.at_step < 1:
            return f"Steps count from 1, so there is no step {fault.at_step}."
        if fault.HasField("at_step") and len(self.waiting) >= MOST_WAITING:
            return f"{MOST_WAITING} faults are waiting already. `podsim fault repair` drops them."
        return None
