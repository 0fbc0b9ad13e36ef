"""A plan's time and memory, as the messages that the controller reads."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from chip_worker.ir.program import Block, Op, Space
from chip_worker.ir.traits import Kind
from chip_worker.ops import collectives, kind
from pod_controller.compiler.analysis import buffers, graph, origins, peak_arrays, ram, vmem
from pod_controller.compiler.analysis.memory import Memory
from pod_controller.compiler.cost import energy, network
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.work import Remote, Work
from pod_controller.compiler.timing import timing, trace
from pod_controller.compiler.timing.timing import Part, Repeated, Span, Timeline
from pod_proto import compiler_pb2
from pod_proto.compiler_pb2 import MemoryPlan, Port


def describe_memory(main: Block, memory: Memory, parameters: Sequence[Port]) -> MemoryPlan:
    plan = MemoryPlan(
        ram_bytes=ram.ram_bytes(main),
        vmem_bytes=max((op.get("vmem_bytes", 0) for op in main.walk()), default=0),
        vmem_peak_bytes=vmem.peak_bytes(main),
        arrays=_arrays(main, memory, [port.name for port in parameters]),
    )
    plan.MergeFrom(_totals(main, memory))
    values = (*main.parameters, *(value for op in main.walk() for value in op.results))
    if any(value.space is Space.HOST for value in values):
        plan.host.CopyFrom(_totals(main, Memory(main, Space.HOST)))
    return plan


def _totals(main: Block, memory: Memory) -> MemoryPlan:
    outputs = sum(map(memory.size, main.results))
    aliased = sum(map(memory.size, peak_arrays.aliased(main, memory)))
    return MemoryPlan(
        argument_bytes=memory.argument_bytes,
        output_bytes=outputs,
        aliased_bytes=aliased,
        peak_bytes=memory.argument_bytes
        + memory.constant_bytes
        + max(memory.usage(main).peak.growth, outputs - aliased),
    )


def _arrays(main: Block, memory: Memory, names: Sequence[str]) -> list[MemoryPlan.Array]:
    arguments = set(main.parameters)
    alike = collections.Counter(
        (str(value), size, value.packed_bytes, source, value in arguments)
        for size, value, source in peak_arrays.alive_at_peak(main, memory, names)
    )
    arrays = [
        MemoryPlan.Array(
            type=type_,
            bytes=size,
            unpadded_bytes=unpadded,
            source=source,
            count=count,
            is_argument=is_argument,
        )
        for (type_, size, unpadded, source, is_argument), count in alike.items()
    ]
    return sorted(arrays, key=lambda array: -array.bytes * array.count)


def describe_part(part: Part, levels: Mapping[Op, int], target: Target) -> compiler_pb2.Part:
    message = compiler_pb2.Part(
        assumed_count=part.assumed_count,
        assumed_share=part.assumed_share,
        assumption=part.assumption,
        seconds=part.timeline.seconds,
        exposed_seconds=part.timeline.exposed_seconds,
        timeline=trace.encode(Repeated(part.timeline, 1), levels).SerializeToString(),
        kernels=_kernels(part.timeline),
    )
    sent: list[tuple[network.Transfer, float]] = []
    for span, times in part.timeline.walk():
        message.flops += times * span.work.flops
        message.mxu_seconds += times * span.work.mxu_seconds
        message.vector_seconds += times * span.work.vector_seconds
        message.hbm_bytes += times * span.work.hbm_bytes
        message.joules += times * energy.of_work(span.work, target.chip)
        if remote := span.work.remote:
            sent.append((remote.links, times))
            message.collectives.append(_remote_dmas(graph.main_op(span.op), remote, times))
        if not span.transfer:
            continue
        op = buffers.transfer_of(span.op)
        if kind(op) is Kind.COLLECTIVE:
            sent.append((target.network.transfer(op), times))
            message.collectives.extend(_as_written(op, times, span.transfer.seconds))
        elif kind(op) is Kind.COPY and op.result.space is not Space.VMEM:
            message.pcie_bytes += times * span.transfer.bytes
    for (chip, neighbour), size in target.network.link_bytes(sent).items():
        message.links.add(chip=chip, neighbour=neighbour, bytes=size)
    on_links = sum(times * transfer.bytes for transfer, times in sent) / target.partitions
    message.joules += energy.of_links(on_links, target.chip)
    message.joules += energy.of_core(message.seconds - message.exposed_seconds, target.chip)
    return message


def describe_kernel(call: Op, work: Work, target: Target) -> compiler_pb2.Part:
    return describe_part(Part(timing.alone(call, work)), {call: 0}, target)


def _remote_dmas(call: Op, remote: Remote, times: float) -> compiler_pb2.Collective:
    return compiler_pb2.Collective(
        op="remote_dma" if kind(call) is Kind.PALLAS else call.name,
        bytes=round(remote.bytes / max(remote.dmas, 1)),
        group_size=1 + remote.peers,
        count=times * remote.dmas,
        seconds=times * remote.links.seconds,
        source=call.source,
    )


def _kernels(timeline: Timeline) -> list[compiler_pb2.Part.Kernel]:
    """All that the core works on. Its part in a transfer counts, and so does a loop's set-up."""
    found: dict[tuple[str, str, str, bool], compiler_pb2.Part.Kernel] = {}
    for span, times in timeline.walk():
        if not times or not (span.own_seconds or span.work.hbm_bytes):
            continue
        main, unit = graph.main_op(span.op), span.work.unit
        recomputed = bool(span.op.get("recomputed") or main.get("recomputed"))
        for source, name, share in _lines(span, main):
            key = source, name, unit, recomputed
            if key not in found:
                found[key] = compiler_pb2.Part.Kernel(
                    source=source, name=name, unit=unit, recomputed=recomputed
                )
            kernel = found[key]
            kernel.count += times
            kernel.vmem_bytes = max(kernel.vmem_bytes, span.op.get("vmem_bytes", 0))
            kernel.seconds += times * share * span.own_seconds
            kernel.flops += times * share * span.work.flops
            kernel.hbm_bytes += times * share * span.work.hbm_bytes
    return list(found.values())


def _lines(span: Span, main: Op) -> Iterator[tuple[str, str, float]]:
    """The source lines that a span's work is for, what it is called, and the share of each."""
    op = span.op
    if span.transfer and kind(main) is Kind.COLLECTIVE:
        for source, _, share in _pieces(main):
            yield source, main.name, share
    elif span.transfer:
        yield op.source, span.transfer.name, 1
    elif kind(op) is Kind.LOOP:  # It fills the arrays that its body goes on to change.
        changing = [x for at, x in enumerate(op.body.results) if not buffers.is_invariant(op, at)]
        largest = sorted(changing, key=lambda value: -value.padded_bytes)
        lines = filter(None, map(origins.makers(op.body).get, largest))
        yield next(lines, op.source), "loop_setup", 1
    elif span.is_copy_only:
        yield op.source, "copy", 1
    else:
        yield main.source or op.source, trace.shown_name(main), 1


def _pieces(op: Op) -> list[tuple[str, int, float]]:
    """The line, the size and the share of each collective that a combined one was made of."""
    sources = op.get("sources") or (op.source,)
    sizes = [collectives.payload_bytes(op)]
    if len(sources) > 1:
        pairs = zip(op.operands, op.results, strict=True)
        sizes = [max(x.packed_bytes, y.packed_bytes) for x, y in pairs]
    total = sum(sizes)
    shares = [size / total if total else 1 / len(sizes) for size in sizes]
    return list(zip(sources, sizes, shares, strict=True))


def _as_written(op: Op, count: float, seconds: float) -> list[compiler_pb2.Collective]:
    """A combined collective as the ones it was made of, which share its time by size."""
    if "groups" in op.attributes:
        group_size = op["groups"].shape[1]
    else:
        group_size = _longest_chain(op["source_target_pairs"].reshape(-1, 2).tolist())
    return [
        compiler_pb2.Collective(
            op=op.name,
            bytes=size,
            group_size=group_size,
            count=count,
            seconds=count * seconds * share,
            source=source,
        )
        for source, size, share in _pieces(op)
    ]


def _longest_chain(pairs: list[list[int]]) -> int:
    """The most devices that a permutation's pairs join in one line or ring."""
    following = {pair[0]: pair[1] for pair in pairs}
    heads = set(following) - set(following.values())
    longest = 1
    for start in [*heads, *following]:
        device, length = start, 0
        while device in following:
            device, length = following.pop(device), length + 1
        longest = max(longest, length + (device != start))
    return longest
