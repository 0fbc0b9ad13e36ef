"""The compiler after its frontend: the passes in their order, and what the plan then costs."""

import collections
import functools
from collections.abc import Callable, Iterator

import numpy as np

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice
from chip_worker.ir import encoding
from chip_worker.ir.program import Block
from chip_worker.ir.traits import Kind
from chip_worker.mosaic.signature import describe
from chip_worker.ops import kind
from pod_controller.compiler import accounts, findings, flags, limits, rewriting
from pod_controller.compiler.analysis import verifier
from pod_controller.compiler.analysis.memory import Memory
from pod_controller.compiler.cost import nccl, power
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.passes import (
    combine,
    divisors,
    frequencies,
    fuse,
    gathers,
    layout,
    loops,
    narrow,
    offload,
    order,
    reassociate,
    recompute,
    reduce_scatter,
    results,
    schedule,
    simplify,
    spaces,
    sparse_cores,
    stacks,
    tables,
    tile,
    vectorize,
    windowed,
)
from pod_controller.compiler.timing import steered, timing
from pod_controller.compiler.timing.timing import Timer
from pod_proto.compiler_pb2 import Compiled

Pass = Callable[[Block, Target], Block]


def _in_every_block(rewrite: Pass) -> Pass:
    @functools.wraps(rewrite)
    def apply(main: Block, target: Target) -> Block:
        return rewriting.everywhere(main, lambda block: rewrite(block, target))

    return apply


def tidy(block: Block, target: Target) -> Block:
    return rewriting.fill_in_sources(rewriting.remove_dead_ops(block))


PASSES: list[Pass] = [
    offload.place_on_host,
    _in_every_block(sparse_cores.offload_marked_ops),  # Before a rewrite drops their marks.
    _in_every_block(gathers.make_locally),
    _in_every_block(simplify.simplify),
    _in_every_block(reassociate.add_before_reducing),
    _in_every_block(reduce_scatter.form_reduce_scatters),
    _in_every_block(simplify.slice_early),
    _in_every_block(tidy),
    tables.mark_histograms,
    _in_every_block(divisors.mark_scalar_divisors),
    _in_every_block(gathers.send_narrow),
    _in_every_block(narrow.cast_before_loops),
    _in_every_block(loops.count_trips),
    _in_every_block(loops.update_in_place),
    frequencies.find_frequencies,
    windowed.window_collectives,
    layout.assign_layouts,
    results.copy_shared_results,
    _in_every_block(combine.combine_gathers),
    _in_every_block(combine.combine_reductions),
    _in_every_block(fuse.fuse),
    _in_every_block(vectorize.vectorize),
    _in_every_block(tile.tile_kernels),
    tables.find_tables,
    order.order_for_memory,
    recompute.recompute_to_fit,
    _in_every_block(sparse_cores.offload_gathers),
    _in_every_block(sparse_cores.copy_live_tables),
    schedule.schedule,
    stacks.make_stacks_early,
    spaces.keep_on_chip,
]


# A GPU's arrays have no tiles to choose, and its compiler cuts no windows unless it is told to.
_ONLY_FOR_TPUS = (windowed.window_collectives, layout.assign_layouts)


def stages(main: Block, target: Target) -> Iterator[tuple[str, Block]]:
    """Each pass's name, and the program after it."""
    for rewrite in PASSES:
        if not (target.network.slice.is_of_gpus and rewrite in _ONLY_FOR_TPUS):
            main = rewrite(main, target)
            yield rewrite.__name__, main


def make_plan(main: Block, target: Target) -> Block:
    """What chips execute and the clock times: one and the same."""
    ((_, plan),) = collections.deque(stages(main, target), maxlen=1)  # It frees earlier ones.
    verifier.verify(plan)
    return plan


def target_of(compiled: Compiled, slice_: Slice, power_share: float) -> Target:
    network = nccl.network_of(power.limited(slice_, power_share), np.array(compiled.devices))
    return Target(network, flags.options(compiled.flags, slice_.chip))


def complete(compiled: Compiled, imported: Block, slice_: Slice) -> None:
    """Adds the plan and its cost to what the frontend knows of a program."""
    slice_ = flags.with_scoped_vmem(slice_, compiled.flags)
    # A TPU's compiler knows nothing of faults, so they change the time and never the plan.
    target = target_of(compiled, slice_.repaired(), slice_.chip.power_share)
    plan = make_plan(imported, target)
    memory, parts = Memory(plan), Timer(target).parts(plan)
    busy = timing.mxu_seconds(parts)
    compiled.power_share = power.share_of(busy, slice_)
    if slice_.faults or (busy and compiled.power_share != slice_.chip.power_share):
        target = target_of(compiled, slice_, compiled.power_share)
        parts = Timer(target).parts(plan)
    levels = memory.program_levels(plan)

    compiled.program = encoding.encode(plan)
    compiled.memory.CopyFrom(accounts.describe_memory(plan, memory, compiled.parameters))
    compiled.parts.extend(accounts.describe_part(part, levels, target) for part in parts)
    compiled.host_functions.extend(op["function"] for op in plan.walk() if op.name == "callback")
    compiled.findings.extend(findings.examine(compiled, imported, parts, slice_))
    compiled.assumptions.extend(flags.ignored(compiled.flags, slice_))
    _check_pallas_kernels(compiled, plan, target)


def _check_pallas_kernels(compiled: Compiled, plan: Block, target: Target) -> None:
    calls = {(op.regions, op.source): op for op in plan.walk() if kind(op) is Kind.PALLAS}
    is_for_gpus = target.network.slice.is_of_gpus
    if calls and is_for_gpus:
        compiled.assumptions.append(
            "A GPU cannot run a TPU's Pallas kernels. It is assumed to have its own, such as "
            "cuDNN's attention, with the same arithmetic and traffic."
        )
    for call in calls.values():
        limits.check_cores(call, target.chip)
        for finding in () if is_for_gpus else limits.overflows(call, target.chip):
            compiled.findings.append(finding)
            refusal = PodError(Code.RESOURCE_EXHAUSTED, finding.message)
            compiled.cannot_run.CopyFrom(refusal.to_proto())
        if steered.work_of(call, target).is_extrapolated:
            compiled.assumptions.append(
                f"The {describe(call)} is too long to follow to its end on every device. The rest "
                "is assumed to be like the part that was followed."
            )
