"""TPU generations and GPUs, slices and their links. Needs neither Ray nor JAX."""

from chip_worker.hardware.chips import (
    Chip,
    Gpu,
    HardwareError,
    brief,
    generations,
    override,
    read_configuration,
    tpus,
)
from chip_worker.hardware.faults import CUT, LinkFaults
from chip_worker.hardware.names import MOST_CHIPS, named_slices, parse_part, parse_slice
from chip_worker.hardware.slices import CHIPS_OF_A_HOST, WHAT_HAS_CUBES, Slice
from chip_worker.hardware.units import format_bytes, format_energy, format_time

__all__ = [
    "CHIPS_OF_A_HOST",
    "CUT",
    "MOST_CHIPS",
    "WHAT_HAS_CUBES",
    "Chip",
    "Gpu",
    "HardwareError",
    "LinkFaults",
    "Slice",
    "brief",
    "format_bytes",
    "format_energy",
    "format_time",
    "generations",
    "named_slices",
    "override",
    "parse_part",
    "parse_slice",
    "read_configuration",
    "tpus",
]
