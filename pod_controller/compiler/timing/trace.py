"""A timeline as a profile keeps it: when each op starts, and what it occupies."""

from collections.abc import Mapping

from chip_worker.ir.program import Op
from pod_controller.compiler.analysis.graph import main_op
from pod_controller.compiler.cost.transfers import HBM
from pod_controller.compiler.timing.timing import Repeated, Span
from pod_proto import trace_pb2


def encode(repeated: Repeated, levels: Mapping[Op, int]) -> trace_pb2.Region:
    region = trace_pb2.Region(times=repeated.times, seconds=repeated.timeline.seconds)
    for span in repeated.timeline.spans:
        if span.transfer and span.transfer.seconds:
            entry = _add(region, span, span.transfer.name, levels)
            entry.start, entry.seconds = span.transfer_start, span.transfer.seconds
            entry.bytes = span.transfer.bytes
            entry.lanes.extend(sorted(span.transfer.units))
            entry.pipelined = bool(span.op.get("pipelined"))
        is_prefetch = span.transfer and HBM in span.transfer.units  # Its bytes are in already.
        if span.work.seconds or (span.work.hbm_bytes and not is_prefetch):
            entry = _add(region, span, name_of(span), levels)
            entry.start, entry.seconds = span.start, span.work.seconds
            entry.flops, entry.mxu_seconds = span.work.flops, span.work.mxu_seconds
            entry.bytes, entry.written_bytes = span.work.hbm_bytes, span.work.written_bytes
            entry.dma_seconds = span.work.dma_seconds
            for inner in span.regions:
                if inner.times and inner.timeline.seconds:
                    entry.regions.append(encode(inner, levels))
    return region


def _add(
    region: trace_pb2.Region, span: Span, name: str, levels: Mapping[Op, int]
) -> trace_pb2.Span:
    result = ", ".join(map(str, span.op.results[:3]))
    source = main_op(span.op).source or span.op.source
    return region.spans.add(name=name, level=levels[span.op], result=result, source=source)


def name_of(span: Span) -> str:
    return f"{span.transfer.name}_start" if span.transfer else shown_name(main_op(span.op))


def shown_name(op: Op) -> str:
    """A Pallas kernel has its own."""
    return str(op.get("kernel", op.name))
