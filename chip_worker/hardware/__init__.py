"""TPU generations, slices and their geometry. Needs neither Ray nor JAX."""

from chip_worker.hardware.chips import (
    Chip,
    HardwareError,
    brief,
    generations,
    override,
    read_configuration,
)
from chip_worker.hardware.names import MOST_CHIPS, named_slices, parse_slice
from chip_worker.hardware.torus import CUT, Faults, Slice
from chip_worker.hardware.units import format_bytes, format_time

__all__ = [
    "CUT",
    "MOST_CHIPS",
    "Chip",
    "Faults",
    "HardwareError",
    "Slice",
    "brief",
    "format_bytes",
    "format_time",
    "generations",
    "named_slices",
    "override",
    "parse_slice",
    "read_configuration",
]
