"""Which of a run's processes this one is, and so which devices are its own."""

import dataclasses
import functools
import os
from typing import Self

from chip_worker.hardware import Slice
from podsim import _environment


@dataclasses.dataclass(frozen=True)
class Process:
    slice: Slice
    run: str
    index: int
    shares: list[list[int]]  # Each process's devices.
    hosts: int
    deadline_seconds: float

    @classmethod
    def of_host(cls) -> Self:
        """The one that `podsim run` started on this host."""
        slice_ = Slice.from_json(os.environ[_environment.SLICE_VARIABLE])
        host = _environment.Host.read()
        shares = slice_.devices_of_hosts(host.count)
        return cls(slice_, host.run, host.index, shares, host.count, host.deadline_seconds)

    @property
    def devices(self) -> list[int]:
        return self.shares[self.index]

    @functools.cached_property
    def owners(self) -> dict[int, int]:
        """The process of each device."""
        return {device: index for index, share in enumerate(self.shares) for device in share}

    def of_device(self, rank: int) -> Self:
        """One of the processes that a host starts, if it starts one for each of its devices."""
        shares = [[device] for share in self.shares for device in share]
        return dataclasses.replace(self, index=self.index * len(self.devices) + rank, shares=shares)

    def alone(self) -> Self:
        """With one device, and as if there were no others."""
        return dataclasses.replace(self, run="", index=0, shares=[self.devices[:1]], hosts=1)
