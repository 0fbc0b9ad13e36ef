"""A report as a few lines of text."""

import collections
import math
from collections.abc import Callable, Iterator

from chip_worker.hardware import format_bytes, format_energy, format_time
from pod_proto.report import OVERFLOWS, Collective, Program, Report, Sharding, SliceDescription
from podsim._render import top_lines
from podsim._render.words import counted, name_of, on_domains

_SHOWN = 5
_SHOWN_LINES = 3
_SHOWN_ARRAYS = 12

# A program with less of the time than this is mostly one of JAX's eager ops.
_LEAST_SHARE = 0.05


def summarize(report: Report) -> str:
    name = name_of(report.slice)
    total = sum(map(_total_seconds, report.programs))
    lines = [f"On a real {name}, this would take {format_time(total)} of modelled device time."]
    if report.programs and not any(program.executions for program in report.programs):
        lines = [f"On a real {name}, this would only compile. The times are of one execution."]
    lines += on_domains(report.slice.generation, report.slice.topology)
    # One that was only compiled is as notable as if it had run once.
    weights = [program.seconds * max(program.executions, 1) for program in report.programs]
    least = _LEAST_SHARE * sum(weights)
    notable = sum(weight >= least for weight in weights)
    largest = report.programs[: min(max(notable, 1), _SHOWN)]
    if any(program.executions <= 1 for program in largest):
        largest += [each for each in _commonest(report.programs) if each not in largest]
    too_large = [x for x in report.programs if not x.fits and x not in largest][:_SHOWN]
    for program in largest + too_large:
        lines += ["", *_describe(program, report.slice)]
    if others := [program for program in report.programs if program not in largest + too_large]:
        lines += ["", f"{counted(len(others), 'smaller program')} not shown."]
        lines += _notes([assumption for program in others for assumption in program.assumptions])
    overflows = [each for each in report.findings if each.code in OVERFLOWS]
    # What follows one overflow mostly repeats it.
    for finding in (overflows[:2] + report.findings[len(overflows) :])[:_SHOWN]:
        where = f" at {finding.source}" if finding.source else ""
        lines += ["", f"{finding.code}{where}: {finding.message}"]
    if (goodput := report.goodput) and goodput.share < 1:
        lines += [
            "",
            f"goodput {goodput.share:.2%} (modelled): {format_time(goodput.useful_seconds)} of "
            f"useful steps, {format_time(goodput.lost_seconds)} for {goodput.lost_steps} made "
            f"again, {format_time(goodput.rewiring_seconds)} of rewiring and "
            f"{format_time(goodput.restoring_seconds)} of restoring",
        ]
    if report.sharding:
        lines += ["", *_describe_sharding(report.sharding)]
    return "\n".join(lines)


def _commonest(programs: list[Program]) -> list[Program]:
    """An eager op may run more often than a step, so this has the commonest with a matmul too."""
    repeated = sorted((x for x in programs if x.executions > 1), key=lambda x: -x.executions)
    steps = [program for program in repeated if program.flops]
    return steps[:1] + [program for program in repeated[:1] if not program.flops]


def _describe_sharding(sharding: Sharding) -> Iterator[str]:
    yield f"sharding ({sharding.strategy})"
    for each in sharding.candidates:
        mesh = ", ".join(f"{name}={size}" for name, size in each.mesh.items() if size > 1)
        figures = ""
        if each.seconds is not None and each.peak_hbm_bytes is not None:
            figures = (
                f"{format_time(each.seconds)} (modelled), {format_bytes(each.peak_hbm_bytes)}: "
            )
        yield f"  mesh     {mesh or 'one device':<18} {figures}{each.verdict}"
    largest = sorted(sharding.arrays, key=lambda array: -math.prod(array.shape))
    for array in largest[:_SHOWN_ARRAYS]:
        sides = (
            f"{side}/{'*'.join(axes)}" if axes else str(side)
            for side, axes in zip(array.shape, array.spec, strict=True)
        )
        yield f"  array    {array.path}  {array.dtype}[{', '.join(sides)}]"
    if hidden := len(largest[_SHOWN_ARRAYS:]):
        yield f"           and {hidden} no larger"
    yield from (f"  note     {note}" for note in sharding.notes)


def _total_seconds(program: Program) -> float:
    return program.seconds * program.executions


def _describe(program: Program, slice_: SliceDescription) -> Iterator[str]:
    yield f"{program.name}, {counted(program.executions, 'execution')}"
    yield (
        f"  time     {format_time(program.seconds)} each (modelled), "
        f"of which {format_time(program.exposed_comm_seconds)} waits for transfers"
    )
    yield from _top(top_lines.by_time(program), format_time)
    if repeated := [kernel for kernel in program.kernels if kernel.recomputed]:
        where = f", most at {repeated[0].source}" if repeated[0].source else ""
        yield (
            f"  repeats  {sum(each.count for each in repeated):g} x a kernel recomputed to save "
            f"HBM, {format_time(sum(each.seconds for each in repeated))}{where}"
        )
    yield (
        f"  compute  {program.flops:.3g} FLOPs per device, "
        f"MXU utilisation {program.mxu_utilization:.0%}"
    )
    if program.joules:  # A stored report may have none.
        yield f"  energy   {describe_energy(program, slice_)}"
    others = ""
    if program.resident_bytes:
        others = f" and {format_bytes(program.resident_bytes)} of other arrays"
    verdict = "fits" if program.fits else "but a Pallas kernel DOES NOT FIT on the chip"
    if program.overflow_bytes:
        verdict = f"DOES NOT FIT, by {format_bytes(program.overflow_bytes)}"
    yield (
        f"  HBM      {format_bytes(program.peak_hbm_bytes)} at its peak{others}, "
        f"in {format_bytes(program.hbm_limit_bytes)}: {verdict}"
    )
    yield from _top(top_lines.by_memory(program), format_bytes)
    alike = collections.defaultdict(list)
    for each in program.collectives:
        alike[each.op, each.group_size].append(each)
    for group in sorted(alike.values(), key=_seconds_of, reverse=True)[:_SHOWN]:
        longest = max(group, key=lambda each: each.seconds)
        where = f", most at {longest.source}" if longest.source else ""
        yield (
            f"  network  {sum(each.count for each in group):g} x {longest.op} over "
            f"{longest.group_size} devices, {format_time(_seconds_of(group))}{where}"
        )
    yield from _notes(program.assumptions)


def describe_energy(program: Program, slice_: SliceDescription) -> str:
    watts = program.joules / program.seconds / slice_.chips
    doubt = f" ({slice_.generation}'s power is assumed)" if slice_.power == "assumed" else ""
    return f"{format_energy(program.joules)} without hosts, at {watts:.0f} W a chip{doubt}"


def _top(lines: list[top_lines.Line], show: Callable[[float], str]) -> Iterator[str]:
    for line in lines[:_SHOWN_LINES]:
        yield f"    {line.share:4.0%}   {show(line.amount)}  {line.what}  {line.source}"


def _seconds_of(collectives: list[Collective]) -> float:
    return sum(each.seconds for each in collectives)


def _notes(assumptions: list[str]) -> Iterator[str]:
    distinct = list(dict.fromkeys(assumptions))
    for assumption in distinct[:_SHOWN]:
        yield f"  note     {assumption}"
    if hidden := len(distinct[_SHOWN:]):
        yield f"           and {hidden} more assumptions, which the report lists"
