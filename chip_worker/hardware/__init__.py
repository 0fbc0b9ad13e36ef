"""TPU generations, slices and their geometry. Needs neither Ray nor JAX."""

from chip_worker.hardware.chips import Chip, HardwareError, generations
from chip_worker.hardware.names import named_slices, parse_slice
from chip_worker.hardware.torus import CUT, Faults, Slice
from chip_worker.hardware.units import format_bytes, format_time

__all__ = [
    "CUT",
    "Chip",
    "Faults",
    "HardwareError",
    "Slice",
    "format_bytes",
    "format_time",
    "generations",
    "named_slices",
    "parse_slice",
]
