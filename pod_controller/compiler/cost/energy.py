"""The energy that work takes of one device, beyond what its chip draws when it is idle."""

from chip_worker.hardware import Chip
from pod_controller.compiler.cost import instructions, mxu
from pod_controller.compiler.cost.work import Work

_PICO = 1e-12


def of_work(work: Work, chip: Chip) -> float:
    """A unit draws the same whatever the type, so a narrower one takes less for each product."""
    lanes = instructions.lanes(chip) * chip.cores_per_device
    picojoules = (
        work.mxu_seconds * mxu.peak_flops(chip) * chip.flop_picojoules
        + work.vector_seconds * lanes * chip.clock_ghz * 1e9 * chip.vector_picojoules
        + work.hbm_bytes * chip.hbm_picojoules
    )
    return picojoules * _PICO + work.sparse_core_seconds * chip.sparse_core_watts / chip.devices


def of_core(busy_seconds: float, chip: Chip) -> float:
    """Its sequencer, its clocks and its memories, whichever unit the work is for."""
    return busy_seconds * chip.core_watts / chip.devices


def of_links(size: float, chip: Chip) -> float:
    """A byte counts once for each link that it crosses."""
    return size * chip.link_picojoules * _PICO
