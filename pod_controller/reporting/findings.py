"""A report's findings: those of its programs and of the run as a whole, in order of importance."""

import collections
from collections.abc import Iterator, Sequence

from chip_worker.hardware import Slice, format_bytes, format_time
from chip_worker.ir import encoding
from pod_controller.compiler.thresholds import large_bytes
from pod_controller.runtime.hbm import Resident
from pod_controller.runtime.shards import Shard
from pod_proto import report
from pod_proto.compiler_pb2 import Compiled, Finding

# Time is worth a finding from this share of all of it, and from this much in one execution.
_LEAST_SHARE = 0.2
_LEAST_SECONDS = 10e-6
_LEAST_EXPOSED_SECONDS = 100e-6  # Less is latency, which no sharding avoids.

_MOST_OF_A_CODE = 5
_NAMED_LINES = 3


def overflow(message: str, arrays: Sequence[Resident]) -> Finding:
    source = next((array.source for array in arrays if ":" in array.source), "")
    return Finding(code="hbm-overflow", message=message, source=source)


def lone_array(shard: Shard, slice_: Slice) -> Finding | None:
    if slice_.devices == 1 or shard.resident.size < large_bytes(slice_):
        return None
    return Finding(
        code="single-device",
        message=f"{shard.value} ({format_bytes(shard.resident.size)}) was sent from the host to 1 "
        f"of {slice_.devices} devices. Give jax.device_put a sharding.",
        bytes=shard.resident.size,
    )


def rank(
    compiled: Sequence[Compiled],
    programs: Sequence[report.Program],
    others: Sequence[Finding],
    slice_: Slice,
) -> list[report.Finding]:
    """What does not fit comes first. The rest go by their share of the time or of the HBM."""
    total = sum(each.seconds * max(each.executions, 1) for each in programs) or 1
    found = [(finding, 1) for finding in (*others, *_recompilations(compiled))]
    for each, program in zip(compiled, programs, strict=True):
        executions = max(program.executions, 1)  # It may only have been compiled.
        found += [(x, executions) for x in (*each.findings, *_exposure(program))]
        found += [(x, executions) for x in _recomputation(program)]
    distinct: dict[tuple[str, str], report.Finding] = {}
    for finding, executions in found:
        time, memory = finding.seconds * executions / total, finding.bytes / slice_.chip.hbm_bytes
        # However little recomputation costs, it says that the program is at the limit of HBM.
        is_only_time = finding.seconds and not finding.bytes and finding.code != "recomputed"
        if is_only_time and (time < _LEAST_SHARE or finding.seconds < _LEAST_SECONDS):
            continue
        share = 1.0 if finding.code in report.OVERFLOWS else min(max(time, memory), 1.0)
        distinct.setdefault(
            (finding.message, finding.source),
            report.Finding(finding.code, finding.message, finding.source, share),
        )
    counts: collections.Counter[str] = collections.Counter()
    ranked = []
    for entry in sorted(
        distinct.values(), key=lambda x: (x.code not in report.OVERFLOWS, -x.share)
    ):
        counts[entry.code] += 1
        if counts[entry.code] <= _MOST_OF_A_CODE:
            ranked.append(entry)
    return ranked


def _exposure(program: report.Program) -> Iterator[Finding]:
    seconds = program.exposed_comm_seconds
    if seconds >= _LEAST_EXPOSED_SECONDS and program.collectives:
        worst = max(program.collectives, key=lambda each: each.seconds)
        yield Finding(
            code="exposed-communication",
            message=f"{program.name} waits for transfers for {format_time(seconds)} of its "
            f"{format_time(program.seconds)} (modelled). The most expensive is {worst.count:g} x "
            f"{worst.op} of {format_bytes(worst.bytes)} over {worst.group_size} devices. "
            "Give each device a larger batch, split the model over fewer devices, or send bf16.",
            source=worst.source,
            seconds=seconds,
        )


def _recomputation(program: report.Program) -> Iterator[Finding]:
    by_line: dict[str, float] = collections.defaultdict(float)
    for kernel in program.kernels:
        if kernel.recomputed:
            by_line[kernel.source] += kernel.seconds
    if not by_line:
        return
    seconds = sum(by_line.values())
    lines = sorted(filter(None, by_line), key=lambda line: -by_line[line])
    named = ", ".join(lines[:_NAMED_LINES]) or "some lines"
    if hidden := len(lines[_NAMED_LINES:]):
        named += f" and {hidden} more"
    verdict = "does not fit, although" if program.overflow_bytes else "fits only because"
    yield Finding(
        code="recomputed",
        message=f"{program.name} {verdict} the compiler computes the results of {named} again "
        f"instead of keeping them. That takes {format_time(seconds)} of its "
        f"{format_time(program.seconds)} (modelled). Shard over more devices, use a smaller batch, "
        "or choose what is computed again with jax.checkpoint.",
        source=lines[0] if lines else "",
        seconds=seconds,
    )


def _recompilations(programs: Sequence[Compiled]) -> Iterator[Finding]:
    versions = collections.defaultdict(list)
    for each in programs:
        if not each.is_eager and any(part.flops for part in each.parts):
            ports = (*each.parameters, *each.results)
            versions[each.name, *((port.name, port.source) for port in ports)].append(each)
    for first, *later in versions.values():
        if not later:
            continue
        for ports in zip(*(each.parameters for each in (first, *later)), strict=True):
            types = list(dict.fromkeys(str(encoding.decode_type(port.whole)) for port in ports))
            if len(types) > 1:
                yield Finding(
                    code="recompilation",
                    message=f"{first.name} was compiled {1 + len(later)} times, because "
                    f"{ports[0].name} changed from {' to '.join(types[:4])}. Pad it to one shape, "
                    "bucket it into a few, or drop the last short batch.",
                    source=ports[0].source,
                )
                break
        else:
            # Twice is usual: the first call's arguments are often not yet sharded.
            if len(later) > 1:
                yield Finding(
                    code="recompilation",
                    message=f"{first.name} was compiled {1 + len(later)} times for arguments of "
                    "the same shapes. Pass what changes as an array, not as a static argument.",
                    source=next((port.source for port in first.results), ""),
                )
