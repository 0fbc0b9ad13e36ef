"""What a program is compiled for."""

import dataclasses
from typing import Any

from chip_worker.hardware import Chip
from pod_controller.compiler.cost.network import Network


@dataclasses.dataclass(frozen=True)
class Target:
    network: Network  # The slice, and the devices of it that the program runs on.
    # What Pallas kernels cost here, which several passes ask. It is `timing.pallas`'s to fill.
    kernel_timers: dict[object, Any] = dataclasses.field(default_factory=dict)

    @property
    def chip(self) -> Chip:
        return self.network.slice.chip

    @property
    def partitions(self) -> int:
        return len(self.network.devices)
