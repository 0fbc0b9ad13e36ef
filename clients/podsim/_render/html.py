"""A report as one self-contained page. Whatever comes from the user's program is escaped."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

from chip_worker.hardware import Slice, format_bytes, format_time
from pod_proto.report import Program, Report
from pod_proto.trace_pb2 import Trace
from podsim._render import page, timeline, top_lines
from podsim._render.page import label, shape, svg
from podsim._render.summary import describe_energy, summarize
from podsim._render.timeline import CORE, Event
from podsim._render.words import name_of

_SPANS = 1500
_SHOWN_LINES = 10
_LEFT, _WIDTH = 190, 900  # Of the plots over time.

_COLOURS = {
    "matmul": "#2a6fdb",
    "other kernel": "#8fb4ee",
    "wait": "#e0533d",
    "transfer": "#2f9e77",
}


def render(report: Report, content: bytes) -> str:
    return page.whole(name_of(report.slice), _body(report, Trace.FromString(content)))


def render_for_notebook(report: Report, content: bytes) -> str:
    return page.framed(name_of(report.slice), _body(report, Trace.FromString(content)))


def _body(report: Report, trace: Trace) -> list[str]:
    findings = "".join(
        f"<li><b>{escape(x.code)}</b> <small>{escape(x.source)}</small><br>{escape(x.message)}</li>"
        for x in report.findings
    )
    body: list[str] = []
    if report.programs and trace.programs:
        body += _program(report, trace)
    if report.programs:
        body += _tables(report.programs[0])
    body += [
        f"<h2>Findings</h2>{f'<ol>{findings}</ol>' if findings else '<p>None.</p>'}",
        "<details><summary>Summary as text</summary>"
        f"<pre>{escape(summarize(report))}</pre></details>",
    ]
    return body


def _program(report: Report, trace: Trace) -> Iterator[str]:
    """The one that takes most of the time."""
    program = report.programs[0]
    named = [each for each in trace.programs if each.name == program.name] or trace.programs
    timelines = (timeline.events_of(each, _SPANS) for each in named)
    events, length = min(timelines, key=lambda each: abs(each[1] - program.seconds))
    slice_, length = Slice.from_json(trace.slice), length or 1
    yield (
        f"<p><b>{escape(program.name)}</b> takes {format_time(program.seconds)} (modelled), of "
        f"which {format_time(program.exposed_comm_seconds)} waits for transfers. "
        f"MXU utilisation is {program.mxu_utilization:.0%}. It peaks at "
        f"{format_bytes(program.peak_hbm_bytes)} of {format_bytes(program.hbm_limit_bytes)}, and "
        + ("fits." if program.fits else "DOES NOT FIT.")
    )
    if program.joules:
        yield f" It takes {escape(describe_energy(program, report.slice))}."
    legend = "".join(f'<i style="background:{x}"></i>{name}' for name, x in _COLOURS.items())
    yield f"<h2>Timeline <small>{legend}</small></h2>{_lanes(events, length)}"
    yield "<small>A long loop is drawn as one stretched turn. Hover for the source line.</small>"
    yield f"<h2>HBM over time</h2>{_memory(events, length, program)}"
    roofline = _roofline(events, trace.peak_flops, slice_)
    yield f'<div class="pair"><div><h2>Roofline</h2>{roofline}</div>'
    yield f"<div><h2>Link load</h2>{_torus(program, slice_)}</div></div>"


def _tables(program: Program) -> Iterator[str]:
    yield _table("Where the time goes", top_lines.by_time(program), format_time)
    yield _table("What is in HBM at the peak", top_lines.by_memory(program), format_bytes)


def _table(title: str, lines: Sequence[top_lines.Line], show: Callable[[float], str]) -> str:
    rows = []
    for line in lines[:_SHOWN_LINES]:
        cells = f"{line.share:.0%}", show(line.amount), line.what, line.source
        rows.append(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>")
    return f"<h2>{title}</h2><table>{''.join(rows)}</table>" if rows else ""


def _tip(event: Event) -> str:
    span = event.span
    return f"{span.name} {span.result}\n{format_time(event.seconds)} (modelled)\n{span.source}"


def _time_axis(length: float, y: float) -> Iterator[str]:
    for tick in range(5):
        anchor = "end" if tick == 4 else "start"
        yield label(_LEFT + tick * _WIDTH / 4, y, format_time(tick * length / 4), anchor)


def _lanes(events: Sequence[Event], length: float) -> str:
    lanes = {name: 22 * at for at, name in enumerate(sorted({x.lane for x in events}, key=_rank))}
    shapes = [label(0, y + 13, name) for name, y in lanes.items()]
    for event in events:
        x, width = _LEFT + _WIDTH * event.start / length, _WIDTH * event.seconds / length
        place = {"x": x, "y": lanes[event.lane], "width": width, "height": 18}
        shapes.append(shape("rect", _tip(event), fill=_COLOURS[_kind(event)], **place))
    bottom = 22 * len(lanes) + 12
    return svg(_LEFT + _WIDTH, bottom + 4, [*shapes, *_time_axis(length, bottom)])


def _kind(event: Event) -> str:
    if event.is_wait:
        return "wait"
    if event.span.lanes:
        return "transfer"
    return "matmul" if event.span.flops else "other kernel"


def _rank(lane: str) -> tuple[bool, str]:
    return lane != CORE, lane


def _memory(events: Sequence[Event], length: float, program: Program) -> str:
    base, height = program.argument_bytes + program.resident_bytes, 110
    top = max(program.hbm_limit_bytes, program.peak_hbm_bytes + program.resident_bytes)
    points = [f"{_LEFT},{height}"]
    for event in sorted((x for x in events if x.lane == CORE), key=lambda x: x.start):
        y = height * (1 - (base + event.level) / top)
        for moment in (event.start, event.start + event.seconds):
            points.append(f"{_LEFT + _WIDTH * moment / length:.1f},{y:.1f}")
    limit = height * (1 - program.hbm_limit_bytes / top)
    shapes = [
        shape("polygon", points=" ".join([*points, f"{_LEFT + _WIDTH},{height}"]), fill="#8fb4ee"),
        shape("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=limit + 1, y2=limit + 1, stroke="#e0533d"),
        label(0, min(limit + 12, height - 16), f"limit {format_bytes(program.hbm_limit_bytes)}"),
        label(0, height, f"at the start {format_bytes(base)}"),
    ]
    return svg(_LEFT + _WIDTH, height + 20, [*shapes, *_time_axis(length, height + 15)])


def _roofline(events: Sequence[Event], peak: float, slice_: Slice) -> str:
    """Both axes are logarithmic. A kernel that reads nothing from HBM stands at the right edge."""
    bandwidth = slice_.chip.hbm_gbps * 1e9 / slice_.chip.devices

    def place(intensity: float, rate: float) -> tuple[float, float]:
        across = min(max(math.log10(intensity), 0), 5)
        return 60 + 92 * across, 40 + 70 * min(max(math.log10(peak / rate), -0.5), 3)

    roof = [place(x, min(peak, x * bandwidth)) for x in (1, peak / bandwidth, 1e5)]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in roof)
    shapes = [shape("polyline", points=line, fill="none", stroke="#1c2430")]
    kernels = collections.defaultdict(list)
    for event in events:
        if event.lane == CORE and event.span.flops:
            kernels[event.number].append(event)
    total = sum(x.seconds for x in events if x.lane == CORE)
    for alike in kernels.values():
        span, share = alike[0].span, sum(x.seconds for x in alike) / total
        x, y = place(span.flops / (span.bytes or 1), span.flops / span.seconds)
        dot = {"cx": x, "cy": y, "r": 2.5 + 25 * share**0.5}
        shapes.append(shape("circle", _tip(alike[0]), fill="#2a6fdb", opacity=0.45, **dot))
    shapes += [label(place(10**n, peak)[0], 272, f"{10**n:,}", "middle") for n in range(6)]
    shapes += [label(52, 44 + 70 * n, f"{peak / 1e12 / 10**n:.3g}", "end") for n in range(4)]
    shapes += [label(0, 14, "TFLOP/s"), label(290, 290, "FLOPs for each byte of HBM", "middle")]
    return svg(550, 296, shapes)


def _torus(program: Program, slice_: Slice) -> str:
    """The first slice, a square for each z. Stubs stand for links that wrap round or lead up."""
    if slice_.is_of_gpus:
        return "<p>GPUs have switches and no torus. The timeline has their two networks.</p>"
    if not program.links:
        return "<p>No link is used, or the slice has too many to list (above 512 chips).</p>"
    sent = {(x.chip, x.neighbour): x.bytes for x in program.links}
    across, down, deep = (*slice_.topology, 1)[:3]
    rate = slice_.chip.link_gbps * 1e9 * slice_.chip.link_share
    columns = math.ceil(math.sqrt(deep * 2 * down / across))
    columns, shapes, loads = min(columns, deep), [], [0.0]
    for chip in range(math.prod(slice_.topology)):
        x, y, z = (*slice_.chip_position(chip)[:-1], 0)[:3]
        left = 10 + 20 * (x + z % columns * (across + 1))
        top = 14 + 20 * (y + z // columns * (down + 1))
        for axis, (right, below) in enumerate(((20, 0), (0, 20), (7, -7))[: len(slice_.topology)]):
            at, side = (x, y, z)[axis], slice_.topology[axis]
            if at + 1 < side or slice_.is_twisted or slice_.rings[axis]:
                other, reach = slice_.next_along(chip, axis), 1 if at + 1 < side else 0.6
                size = max(sent.get((chip, other), 0), sent.get((other, chip), 0))
                loads.append(load := min(size / rate / (program.seconds or 1), 1))
                ends = {
                    "x1": left,
                    "y1": top,
                    "x2": left + reach * right,
                    "y2": top + reach * below,
                }
                shade = "70% 50%" if size else "0% 85%"  # A link that is not used is grey.
                colour = f"hsl({round(210 * (1 - load))} {shade})"
                tip = f"{chip}-{other}: {format_bytes(size)}, busy {load:.0%} of the time"
                shapes.append(shape("line", tip, stroke=colour, **ends, **{"stroke-width": 3}))
        shapes.append(
            shape("circle", slice_.describe_chip(chip), cx=left, cy=top, r=3, fill="#1c2430")
        )
    width, height = 20 * columns * (across + 1), 20 * -(-deep // columns) * (down + 1)
    drawing = svg(width, height, shapes).replace("<svg", '<svg style="height:270px"')
    return (
        f"{drawing}<small>Blue is idle, and red always busy. The most is {max(loads):.0%}.</small>"
    )
