"""What a kernel is given on one device, and what its body then does."""

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np

from chip_worker.ir.dtypes import Array
from pod_controller.compiler.analysis.pallas.outline import Outline


@dataclasses.dataclass(frozen=True)
class Given:
    operands: Mapping[int, Array]  # Some of those that are deciding. The rest are guessed.
    partition: int = 0
    scalars: Array | None = None  # Those that a run made from other data, in order.


@dataclasses.dataclass
class Traffic:
    """Of DMAs. All of these add up."""

    read: float = 0  # Bytes of HBM.
    written: float = 0
    hbm_seconds: float = 0
    outstanding_seconds: float = 0  # In which one was under way, latency included.
    exposed_seconds: float = 0  # In which the core waited for another device.
    remote_dmas: float = 0
    # Bytes, by the partition that they go to.
    sent: dict[int, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(int))

    def add(self, other: "Traffic", times: float = 1) -> None:
        for name, amount in vars(other).items():
            if name != "sent":
                setattr(self, name, getattr(self, name) + times * amount)
        for partition, size in list(other.sent.items()):
            self.sent[partition] += times * size


@dataclasses.dataclass
class Course:
    busy: Array  # The seconds of each step's body. It broadcasts to the grid.
    counts: Array  # How often each stretch runs.
    traffic: Traffic = dataclasses.field(default_factory=Traffic)
    effort: float = 0  # What following it took, in scalar ops.
    is_cut: bool = False  # Then it was too long to follow, and its start stands for the rest.


def scalar_memory(outline: Outline, operands: Mapping[int, Array]) -> Array:
    """An f64 holds any scalar that a kernel has."""
    memory = np.zeros(outline.words + 1)
    for at, root in outline.tables.items():
        start = outline.addresses[root]
        memory[start : start + root.size] = np.asarray(operands[at]).view(root.dtype).ravel()
    return memory
