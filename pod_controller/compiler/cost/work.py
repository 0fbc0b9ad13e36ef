"""What an op asks of a device."""

import dataclasses
from typing import NamedTuple

from chip_worker.hardware import Chip
from pod_controller.compiler.cost import network


class Remote(NamedTuple):
    """What a Pallas kernel sends to other devices. The first three are of one device."""

    dmas: float
    bytes: float
    peers: int
    links: network.Transfer
    exposed_seconds: float  # Those of the kernel's in which the core only waits for the links.


@dataclasses.dataclass(frozen=True)
class Work:
    """The core is busy for `seconds`, and HBM for `dma_seconds` of those."""

    seconds: float = 0
    flops: int = 0
    mxu_seconds: float = 0  # What the products alone would take at the MXUs' peak rate.
    hbm_bytes: int = 0
    vector_seconds: float = 0
    dma_seconds: float = 0
    written_bytes: int = 0  # Of `hbm_bytes`.
    unit: str = "hbm"  # What limits it: that, "mxu", "vector", "scalar", "sparsecore" or "host".
    compute_seconds: float = 0  # Of the MXUs and the vector unit.
    sparse_core_seconds: float = 0  # As if all of the device's were busy.
    remote: Remote | None = None
    is_extrapolated: bool = False  # Whether it is a Pallas kernel that was too long to follow.


def hbm_seconds(read: float, written: float, chip: Chip) -> float:
    weighted = read / chip.hbm_read_share + written / chip.hbm_write_share
    return weighted / (chip.hbm_gbps * 1e9 / chip.devices)


def moving(read: int, written: int, chip: Chip) -> Work:
    seconds = hbm_seconds(read, written, chip)
    return Work(seconds, hbm_bytes=read + written, dma_seconds=seconds, written_bytes=written)


def pcie_seconds(size: int, chip: Chip) -> float:
    return chip.dma_microseconds * 1e-6 + size / (chip.pcie_gbps * 1e9 / chip.devices)  # Each way.
