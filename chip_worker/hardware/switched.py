"""Builds the fabric of GPUs: a switch for each NVLink domain, and InfiniBand between them all.

Both are taken to block nothing, so only a GPU's own two ports can be busy.
"""

from collections.abc import Iterator

import numpy as np

from chip_worker.hardware.chips import Gpu
from chip_worker.hardware.fabric import Array, Fabric, Lane, Leg
from chip_worker.hardware.slices import Slice

NVLINK, INFINIBAND = 0, 1  # Its ports, and its lanes.


def build(slice_: Slice) -> Fabric:
    gpu, (in_domain, domains) = slice_.chip, slice_.topology
    assert isinstance(gpu, Gpu)
    domain = np.arange(slice_.chips) // in_domain
    lanes = [
        Lane("NVLink", slice(0, 1), gpu.link_gbps * 1e9 * gpu.link_share, gpu.hop_microseconds),
        Lane("InfiniBand", slice(1, 2), gpu.dcn_gbps * 1e9 * gpu.dcn_share, gpu.dcn_microseconds),
    ]

    def route(sources: Array, targets: Array) -> Iterator[Leg]:
        ports = np.where(domain[sources] == domain[targets], NVLINK, INFINIBAND)
        yield Leg(ports, (sources != targets).astype(int))

    switches = np.stack([domain, np.full_like(domain, domains)])
    return Fabric(lanes, slice_.chips + switches, route, is_separable=False)
