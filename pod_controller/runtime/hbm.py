"""One device's account of its high-bandwidth memory."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from chip_worker.errors import Code, PodError
from chip_worker.hardware import format_bytes
from pod_proto.pod_pb2 import DeviceMemory

LISTED_ARRAYS = 5


class Resident(NamedTuple):
    """An array in HBM, as an out-of-memory error lists it."""

    size: int
    unpadded_size: int
    type: str
    source: str

    def __str__(self) -> str:
        size = format_bytes(self.size)
        if self.size > 1.1 * self.unpadded_size:
            size += f" ({format_bytes(self.unpadded_size)} unpadded)"
        return f"{size}  {self.type}  from {self.source}"


class Hbm:
    """The padded bytes in use on one device, against its capacity."""

    def __init__(self, device: int, capacity: int) -> None:
        self.device = device
        self.capacity = capacity
        self.used = 0
        self.peak = 0
        self.allocations = 0
        self.largest_allocation = 0
        self._residents: collections.Counter[Resident] = collections.Counter()

    def overflow(self, size: int, purpose: str, arrays: Sequence[Resident]) -> PodError | None:
        """The error to raise if `size` more bytes, of which `arrays` are the most, do not fit."""
        if self.used + size <= self.capacity:
            return None
        return PodError(
            Code.RESOURCE_EXHAUSTED,
            f"Device {self.device} is out of HBM: it needs {format_bytes(self.used + size)} "
            f"and its limit is {format_bytes(self.capacity)}. Of that, {format_bytes(size)} "
            f"is for {purpose} and {format_bytes(self.used)} for arrays already there. "
            "Shard over more devices, create arrays sharded (jit with out_shardings), "
            "donate arguments, or use a smaller batch. The largest live arrays:"
            + self.list_largest(arrays),
        )

    def list_largest(self, arrays: Sequence[Resident]) -> str:
        """Of those here and `arrays`, each on a new line."""
        alive = (self._residents + collections.Counter(arrays)).items()
        largest = sorted(alive, key=lambda pair: -pair[0].size * pair[1])[:LISTED_ARRAYS]
        lines = [f"{count} x {array}" if count > 1 else str(array) for array, count in largest]
        return "".join(f"\n  {line}" for line in lines)

    def to_proto(self) -> DeviceMemory:
        return DeviceMemory(
            used_bytes=self.used,
            peak_bytes=self.peak,
            limit_bytes=self.capacity,
            allocations=self.allocations,
            largest_allocation_bytes=self.largest_allocation,
        )

    def forget_history(self) -> None:
        self.peak, self.allocations, self.largest_allocation = self.used, 0, 0

    def note_peak(self, temporary_size: int) -> None:
        self.peak = max(self.peak, self.used + temporary_size)

    def allocate(self, array: Resident) -> None:
        self._residents[array] += 1
        self.used += array.size
        self.allocations += 1
        self.largest_allocation = max(self.largest_allocation, array.size)
        self.note_peak(0)

    def release(self, array: Resident) -> None:
        self.used -= array.size
        self._residents[array] -= 1
        if not self._residents[array]:
            del self._residents[array]
