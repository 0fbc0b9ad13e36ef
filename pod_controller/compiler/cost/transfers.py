"""What runs beside the core: collectives, the SparseCores' work, and copies between memories."""

import dataclasses

from chip_worker.hardware import Gpu
from chip_worker.ir.program import Op, Space
from chip_worker.ir.traits import Kind
from chip_worker.ops import collectives, is_offloaded, kind
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.cost import sparse_cores, work
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.work import Work

HBM, SPARSE_CORES = "HBM DMA", "SparseCores"


@dataclasses.dataclass(frozen=True)
class Transfer:
    name: str
    bytes: int
    seconds: float
    units: frozenset[str]  # It has each to itself.
    core: Work = dataclasses.field(default_factory=Work)  # The core's own part in it.
    holds_core: bool = False


def is_transfer(op: Op) -> bool:
    """Whether the scheduler is to give it a start and a done. A prefetch is made with those."""
    if kind(op) is Kind.COPY:
        return (op.operands[0].space is Space.HOST) != (op.result.space is Space.HOST)
    return kind(op) is Kind.COLLECTIVE or is_offloaded(op)


def cost_of(op: Op, target: Target) -> Transfer:
    if kind(op) is Kind.COLLECTIVE:
        return _collective(op, target)
    if is_offloaded(op):
        return _offloaded(op, target)
    size = op.result.padded_bytes
    if op.result.space is Space.VMEM:
        seconds = work.hbm_seconds(size, 0, target.chip)
        return Transfer("prefetch", size, seconds, frozenset([HBM]), Work(hbm_bytes=size))
    seconds = work.pcie_seconds(size, target.chip)
    if op.result.space is Space.HOST:
        return Transfer("to_host", size, seconds, frozenset(["PCIe to host"]))
    return Transfer("to_device", size, seconds, frozenset(["PCIe from host"]))


def _offloaded(op: Op, target: Target) -> Transfer:
    if kind(op) is Kind.KERNEL:
        own = sparse_cores.of_region(op, target.chip)
    elif kind(op) is Kind.EXCHANGE:
        known = target.embeddings.get(op["parts"][0])
        own = known or sparse_cores.of_embedding(op, sparse_cores.full_load(op), target)
    else:
        own = sparse_cores.of_gather(op, target.chip)
    units = frozenset([SPARSE_CORES, *(own.remote.links.lanes if own.remote else ())])
    name, beside = graph.main_op(op).name, dataclasses.replace(own, seconds=0)
    return Transfer(name, own.written_bytes, own.seconds, units, beside)


def _collective(op: Op, target: Target) -> Transfer:
    """The core reads what it sends or adds, and stores the result."""
    links, size = target.network.transfer(op), collectives.payload_bytes(op)
    moved = size
    if "axes" in op.attributes or graph.combines(op):  # A member's own piece stays where it is.
        moved = int(size * (1 - 1 / op["groups"].shape[1]))
    # An all-reduce does both: it is a reduce-scatter and then an all-gather.
    sums = 1 if graph.combines(op) else 0
    copies = 0 if graph.combines(op) and "axes" in op.attributes else 1
    core = work.moving((2 * sums + copies) * moved, (sums + copies) * moved, target.chip)
    if isinstance(target.chip, Gpu):  # NCCL's kernel has some of the SMs for as long as it runs.
        taken = links.seconds * target.chip.collective_core_share
        core = dataclasses.replace(core, seconds=taken, dma_seconds=min(taken, core.seconds))
        return Transfer(op.name, size, links.seconds, links.lanes, core)
    if "source_target_pairs" in op.attributes:  # One DMA, from memory to memory.
        core = dataclasses.replace(core, seconds=0, dma_seconds=0)
    is_beside = op.name in target.options.on_sparse_cores or "compute_on" in op.attributes
    if is_beside:
        core = dataclasses.replace(
            core, seconds=0, dma_seconds=0, unit="sparsecore", sparse_core_seconds=links.seconds
        )
    seconds = links.seconds + core.seconds  # The links stand idle while the core does its part.
    # A window is made of permutes on a TPU. Between slices, the core waits for the hosts.
    is_synchronous = op.name in target.options.synchronous and not op.get("is_window")
    holds_core = (is_synchronous and not is_beside) or links.crosses_slices
    return Transfer(op.name, size, seconds, links.lanes, core, holds_core)
