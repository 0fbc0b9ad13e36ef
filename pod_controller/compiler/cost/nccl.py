"""What collectives take of the GPUs' NVLink and InfiniBand, by the algorithms that NCCL has.

Members of one domain share the work out, so that each sends only its part between domains. Both
networks are busy at once, since the data goes through them in chunks.
"""

import math
from collections.abc import Mapping

import numpy as np

from chip_worker.hardware import Gpu, Slice
from chip_worker.hardware.switched import INFINIBAND, NVLINK
from chip_worker.ir.dtypes import Array
from pod_controller.compiler.cost import network
from pod_controller.compiler.cost.network import Load, Network, Rule, Sizes


def _gpu_of(links: Network) -> Gpu:
    assert isinstance(links.slice.chip, Gpu)
    return links.slice.chip


def _spread(links: Network, groups: Array) -> tuple[Array, Array]:
    """For each member: how many of its group are in its domain, and how many domains that spans."""
    in_domain, domains = links.slice.topology
    cells = np.arange(len(groups))[:, None] * domains + groups // in_domain
    distinct, places, counts = np.unique(cells, return_inverse=True, return_counts=True)
    return counts[places], np.bincount(distinct // domains)[:, None]


def _load(links: Network, groups: Array, near: Array, far: Array, *steps: int) -> list[Load]:
    sent = links.nothing_sent()
    sent[NVLINK, groups], sent[INFINIBAND, groups] = near, far
    return [Load(sent, 1, *steps)]


def _ring(links: Network, groups: Array, sizes: Sizes) -> list[Load]:
    """An all-gather or a reduce-scatter."""
    members, domains = _spread(links, groups)
    near, far = (members - 1) / members, (domains - 1) / domains / members
    steps = members.max() - 1, domains.max() - 1
    return _load(links, groups, sizes.payload * near, sizes.payload * far, *steps)


def _all_reduce(links: Network, groups: Array, sizes: Sizes) -> list[Load]:
    """Switches that can add take each array in once. Between domains, it goes up and down trees."""
    members, domains = _spread(links, groups)
    near, far = 2 * (members - 1) / members, 2 * (domains - 1) / domains / members
    if share := _gpu_of(links).switch_sum_share:
        near = np.minimum(near, 1 / share)
    steps = 2 * (members.max() - 1), 2 * math.ceil(math.log2(domains.max()))
    return _load(links, groups, sizes.payload * near, sizes.payload * far, *steps)


def _all_to_all(links: Network, groups: Array, sizes: Sizes) -> list[Load]:
    members, piece = _spread(links, groups)[0], sizes.operands / groups.shape[1]
    near, far = piece * (members - 1), piece * (groups.shape[1] - members)
    return _load(links, groups, near, far, members.max() - 1)


_RULES = {
    **network.RULES,
    "all_gather": _ring,
    "all_reduce": _all_reduce,
    "all_to_all": _all_to_all,
    "reduce_scatter": _ring,
}


class GpuNetwork(Network):
    @property
    def rules(self) -> Mapping[str, Rule]:
        return _RULES

    @property
    def lists_links(self) -> bool:
        """They lead to switches, and a report's are between chips."""
        return False

    def _seconds(self, load: Load) -> float:
        """By the quicker protocol: one sends flags among the data, and one waits for fences."""
        gpu, busy = _gpu_of(self), self._busy_seconds(load.sent)
        steps = dict(zip(self.fabric.lanes, (load.steps, load.far_steps), strict=True))
        latency = sum(max(steps[lane], 1) * lane.microseconds * 1e-6 for lane in busy)
        sending = max(busy.values(), default=0.0)
        return min(latency + sending / gpu.eager_share, latency * gpu.bulk_latency_factor + sending)


def network_of(slice_: Slice, devices: Array) -> Network:
    return (GpuNetwork if slice_.is_of_gpus else Network)(slice_, devices)
