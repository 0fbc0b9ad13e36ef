"""Tells a late run from a stuck one, and names the chip that is missing.

A fixed deadline on a collective cannot do this: a healthy chip may arrive minutes after the others
on a slow host. So a wait is excused for as long as data moves or some device computes.
"""

import collections
import os
from collections.abc import Sequence

from chip_worker.errors import Code, PodError, used_at
from chip_worker.hardware import Slice
from pod_proto.chip_pb2 import ChipStatus, DeviceStatus

# How long devices may wait while nothing useful happens.
STALL_SECONDS = float(os.environ.get("PODSIM_STALL_SECONDS") or 5)

# How long they may wait for one that keeps computing.
LONGEST_WAIT_SECONDS = max(1800.0, STALL_SECONDS)

# A loop with no known end and no matmul stops being an excuse after this many iterations.
MOST_SPINS = 10_000


class Watchdog:
    """Watches one run, through the statuses of the pod's chips."""

    def __init__(self, slice_: Slice, run: int, devices: Sequence[int]) -> None:
        self._slice = slice_
        self._run = run
        self._devices = devices
        self._state: object = None
        self._still_since = self._useless_since = 0.0
        self._first: dict[int, DeviceStatus] = {}  # As they were when the run came to a stand.
        self._previous: dict[int, DeviceStatus] = {}

    def observe(self, now: float, chips: Sequence[ChipStatus]) -> PodError | None:
        answered = {status.device: status for chip in chips for status in chip.devices}
        statuses = {device: answered[device] for device in self._devices if device in answered}
        waits = {
            device: status.wait
            for device, status in statuses.items()
            if status.run == self._run and status.HasField("wait")
        }
        own_chips = {self._slice.chip_of(device) for device in self._devices}
        state = waits, sum(chip.bytes_received for chip in chips if chip.chip in own_chips)
        if not waits or state != self._state:
            self._state, self._first = state, statuses
            self._still_since = self._useless_since = now
        elif any(self._is_working(device, statuses) for device in self._devices):
            self._useless_since = now
        self._previous = statuses
        waited = now - self._still_since
        if now - self._useless_since < STALL_SECONDS and waited < LONGEST_WAIT_SECONDS:
            return None
        return self._blame(waits, statuses, waited)

    def _is_working(self, device: int, statuses: dict[int, DeviceStatus]) -> bool:
        if device not in statuses or device not in self._previous:
            return True  # It is in an op that holds Python's lock. A frozen chip fails its pings.
        status = statuses[device]
        if status.run != self._run or status.HasField("wait") or self._is_spinning(status):
            return False
        has_clock = status.HasField("cpu_seconds")
        has_computed = status.cpu_seconds > self._previous[device].cpu_seconds
        return status.is_in_callback or has_computed or not has_clock

    def _is_spinning(self, status: DeviceStatus) -> bool:
        return status.spins - self._first.get(status.device, status).spins > MOST_SPINS

    def _blame(
        self, waits: dict[int, DeviceStatus.Wait], statuses: dict[int, DeviceStatus], waited: float
    ) -> PodError:
        if in_kernels := {
            x: wait for x, wait in waits.items() if wait.site < 0 and wait.description
        }:
            return _deadlock(in_kernels, waited)
        # Those that are left with such a wait have finished, and only wait for the rest to.
        finished = {device for device, wait in waits.items() if wait.site < 0}
        if finished != waits.keys():
            waits = {device: wait for device, wait in waits.items() if device not in finished}
        # Blame one that is not waiting itself. If all are, blame one that left the majority.
        places = {device: (wait.site, wait.occurrence) for device, wait in waits.items()}
        crowd = collections.Counter(places.values())
        waiter = max(
            waits,
            key=lambda device: (
                waits[device].sender not in waits,
                places.get(waits[device].sender) != places[device],
                crowd[places[device]],
            ),
        )
        missing = waits[waiter].sender
        status = statuses.get(missing)
        if missing in waits:
            doing = f"is waiting in another collective, the {waits[missing].description}"
        elif missing in finished or (status and status.run != self._run):
            doing = "finished the program without it"
        elif status and self._is_spinning(status):
            doing = f"is still in the loop{used_at(status.loop_source)} after {status.spins} turns"
        else:
            doing = "has not reached it"
        joined = waits[waiter].description or "end of the program"
        chip = self._slice.describe_chip(self._slice.chip_of(missing))
        return PodError(
            Code.DEADLINE_EXCEEDED,
            f"Device {missing} ({chip}) never joined the {joined}: it {doing}, "
            f"and device {waiter} has waited {waited:.0f} s. Every device of a group must reach "
            "the same collectives in the same order, so look for a branch or loop that depends on "
            "the device. If it is only slow, set PODSIM_STALL_SECONDS to wait longer.",
        )


def _deadlock(waits: dict[int, DeviceStatus.Wait], waited: float) -> PodError:
    device = min(waits)
    return PodError(
        Code.DEADLINE_EXCEEDED,
        f"A Pallas kernel has a wait that cannot end. On device {device}, "
        f"{waits[device].description}, and no device has sent anything for {waited:.0f} s. "
        f"Devices {sorted(waits)} are all waiting so, and on a TPU they would hang. Check that "
        "each wait has a signal or DMA with its size, from a device that is not waiting first.",
    )
