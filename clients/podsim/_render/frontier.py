"""Serving plans as a page: cost against latency, with a line for each slice and mesh."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

from chip_worker.hardware import format_time
from podsim._render import page
from podsim._render.page import label, shape, svg

Row = Mapping[str, Any]

_COST, _TIME = "dollars_per_million_tokens", "tpot_seconds"
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 1080, 30, 470


def render(model: str, best: Sequence[Row], points: Sequence[Row]) -> str:
    lines = collections.defaultdict(list)
    for point in sorted((x for x in points if x[_COST]), key=lambda x: x["batch"]):
        lines[_name(point)].append(point)
    colours = {name: f"hsl({at * 137 % 360} 60% 42%)" for at, name in enumerate(lines)}
    legend = "".join(f'<i style="background:{x}"></i>{escape(name)}' for name, x in colours.items())
    rows = "".join(f"<li><b>{escape(_name(row))}</b>: {escape(_figures(row))}</li>" for row in best)
    return page.whole(
        f"serving {model}",
        [
            f"<h2>Cost against latency</h2><small>{legend}</small>",
            svg(1100, 520, _plot(lines, colours, best))
            if lines
            else "<p>No slice has a price.</p>",
            "<small>A dot is a batch, and a large one the largest within the limits.</small>",
            f"<h2>The cheapest first <small>Times are modelled.</small></h2><ol>{rows}</ol>",
        ],
    )


def _plot(
    lines: Mapping[str, list[Row]], colours: Mapping[str, str], best: Sequence[Row]
) -> Iterator[str]:
    points = [point for line in lines.values() for point in line]
    across, times = _axis([point[_TIME] for point in points], _LEFT, _RIGHT)
    up, costs = _axis([point[_COST] for point in points], _BOTTOM, _TOP)
    for cost in costs:
        yield shape("line", x1=_LEFT, x2=_RIGHT, y1=up(cost), y2=up(cost), stroke="#e3e8f0")
        yield label(_LEFT - 8, up(cost) + 4, f"${cost:g}", "end")
    yield from (label(across(x), _BOTTOM + 20, format_time(x), "middle") for x in times)
    yield label(0, 14, "Dollars for a million output tokens")
    yield label((_LEFT + _RIGHT) / 2, _BOTTOM + 42, "Time for each token", "middle")
    for name, line in lines.items():
        places = [(across(point[_TIME]), up(point[_COST])) for point in line]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        yield shape("polyline", points=path, fill="none", stroke=colours[name])
        for point, (x, y) in zip(line, places, strict=True):
            is_best = any(_name(row) == name and row["batch"] == point["batch"] for row in best)
            dot = {"cx": x, "cy": y, "r": 7 if is_best else 3}
            yield shape("circle", f"{name}: {_figures(point)}", fill=colours[name], **dot)


def _axis(
    values: Sequence[float], start: int, end: int
) -> tuple[Callable[[float], float], list[float]]:
    """Where a value is on a logarithmic axis, and the round ones on it."""
    least, most = min(values) / 1.6, max(values) * 1.6
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)))
    ticks = (digit * 10.0**power for power in powers for digit in (1, 2, 5))

    def place(value: float) -> float:
        return start + (end - start) * math.log(value / least, most / least)

    return place, [tick for tick in ticks if least <= tick <= most]


def _name(row: Row) -> str:
    return " ".join([row["slice"], *(f"{axis}={size}" for axis, size in row["mesh"].items())])


def _figures(row: Row) -> str:
    cost = f", ${row[_COST]:.3g} for a million" if row[_COST] else ""
    return (
        f"a batch of {row['batch']:,}, {format_time(row['ttft_seconds'])} to the first token, "
        f"{format_time(row[_TIME])} for each, {row['tokens_per_second']:,.0f} a second{cost}"
    )
