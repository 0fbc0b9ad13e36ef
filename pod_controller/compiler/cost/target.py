"""What a program is compiled for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from chip_worker.hardware import Chip
from pod_controller.compiler.cost.network import Network
from pod_controller.compiler.cost.work import Work

_MOST_SHARE = 0.99  # A script has a few other arrays beside a program's.


@dataclasses.dataclass(frozen=True)
class Options:
    """What the compiler's flags decide. The sets hold names of ops."""

    synchronous: frozenset[str] = frozenset()  # The core waits for these.
    unpipelined: frozenset[str] = frozenset()  # These stay in their own iteration of a loop.
    on_sparse_cores: frozenset[str] = frozenset()
    least_windowed_bytes: int = 256 << 20  # Of a gather. This is XLA's default.
    scheduler_share: float = 0.95  # Of the HBM. This is too.


@dataclasses.dataclass(frozen=True)
class Target:
    network: Network  # The slice, and the devices of it that the program runs on.
    options: Options = dataclasses.field(default_factory=Options)
    # What steered ops cost here, which several passes ask. It is `timing.steered`'s to fill.
    timers: dict[object, Any] = dataclasses.field(default_factory=dict)
    # By the numbers of their parts, what embedding ops take with the ids of one execution.
    embeddings: Mapping[int, Work] = dataclasses.field(default_factory=dict)

    @property
    def chip(self) -> Chip:
        return self.network.slice.chip

    @property
    def usable_hbm_bytes(self) -> int:
        """How far a program fills the HBM, if it has the choice."""
        return int(_MOST_SHARE * self.chip.hbm_bytes)

    @property
    def scheduler_hbm_bytes(self) -> int:
        return min(int(self.options.scheduler_share * self.chip.hbm_bytes), self.usable_hbm_bytes)

    @property
    def partitions(self) -> int:
        return len(self.network.devices)
