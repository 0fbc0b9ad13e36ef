"""Phrases that several messages share."""

import math
from collections.abc import Sequence

from chip_worker.hardware import Gpu, generations
from pod_proto.report import SliceDescription


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def name_of(slice_: SliceDescription) -> str:
    return slice_.name if slice_.num_slices == 1 else f"{slice_.num_slices} x {slice_.name}"


def on_domains(generation: str, topology: Sequence[int]) -> list[str]:
    """A note if GPUs are spread over NVLink domains that they do not fill, as no name shows."""
    gpu = generations().get(generation)
    if not isinstance(gpu, Gpu) or topology[1] == 1 or topology[0] == gpu.domain_chips:
        return []
    return [
        f"{generation}-{math.prod(topology)} is {topology[1]} NVLink domains of {topology[0]}, "
        f"since domains are equal. A multiple of {gpu.domain_chips} GPUs fills them."
    ]
