"""`podsim top`."""

import collections
import contextlib
import io
import itertools
import json
import math
import sys
import time
from typing import Annotated, Any

import typer
from rich.columns import Columns
from rich.console import Console, ConsoleDimensions, Group, RenderableType
from rich.live import Live
from rich.text import Text

from chip_worker.hardware import format_bytes, format_time
from pod_proto import pod_pb2
from podsim._cli.options import Address, printable
from podsim._sdk.pod import connect

_REFRESH_SECONDS = 1
_HISTORY = 40
_CELL = 14  # Columns for a chip.
_LINK = 5  # And for the link beside it.
_GAP = 4  # Between blocks.
_HEADING_LINES = 6
_SPARKS = "▁▂▃▄▅▆▇█"

Row = dict[str, Any]


def top(
    address: Address = None,
    once: Annotated[bool, typer.Option("--once", help="Print one frame and exit.")] = False,
) -> None:
    """Watch a pod's torus and its running jobs, until Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Escapes for what it lacks would not line up.
        sys.stdout.reconfigure(errors="replace")
    console = Console()
    with connect(address) as pod, contextlib.suppress(KeyboardInterrupt):
        view, client = View(pod.address), pod._client

        def frame() -> RenderableType:
            reply = client.call(client.stub.GetSnapshot, pod_pb2.Empty())
            return view.draw(json.loads(reply.json), console.size if console.is_terminal else None)

        if once or not console.is_terminal:
            console.print(frame())
            return
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(frame(), refresh=True)
                time.sleep(_REFRESH_SECONDS)


class View:
    def __init__(self, address: str) -> None:
        self._address = address
        self._losses: dict[str, collections.deque[tuple[int, float]]] = {}  # By job.

    def draw(
        self, snapshot: dict[str, list[Row]], size: ConsoleDimensions | None = None
    ) -> RenderableType:
        (pod,), chips = snapshot["pod"], snapshot["chips"]
        links = {(each["chip"], each["neighbour"]): each for each in snapshot["links"]}
        planes = collections.defaultdict(list)
        for chip in chips:
            planes[chip["slice_index"], chip["z"]].append(chip)
        heading = (
            f"{pod['slice']} ({pod['topology']}) at {self._address}   "
            f"{sum(chip['up'] for chip in chips)}/{len(chips)} chips up   {pod['queued']} queued   "
            f"{format_time(pod['modelled_seconds'])} modelled"
        )
        faults = [
            f"link {a}-{b} is " + (f"{1 / x['health']:g} times slower" if x["up"] else "cut")
            for (a, b), x in links.items()
            if a < b and x["health"] < 1
        ]
        faults += [
            f"chip {x['chip']} replaced {x['replacements']}x" for x in chips if x["replacements"]
        ]
        faults[:0] = [f"chip {chip['chip']} is down" for chip in chips if not chip["up"]]
        blocks = [_plane(each, links) for each in planes.values()]
        if size and not _fit(blocks, size):
            blocks = list(map(_small_plane, planes.values()))
        if len(planes) > 1:
            names = (Text.assemble((f"z = {z}, slice {at}\n", "bold")) for at, z in planes)
            blocks = [name.append(block) for name, block in zip(names, blocks, strict=True)]
        return Group(
            Text(heading, "bold"),
            *self._jobs(snapshot["jobs"], len(chips)),
            *_cubes(pod, snapshot["cubes"]),
            Text(", ".join(faults), "red"),
            Text("Shares of modelled time: MXU on chips, the busier direction on links.", "dim"),
            Text(),
            Columns(blocks, padding=(1, _GAP)),
        )

    def _jobs(self, jobs: list[Row], pod_chips: int) -> list[Text]:
        """Those that run, or else the last."""
        shown = [job for job in jobs if job["running"]] or jobs[-1:]
        self._losses = {
            name: self._losses.get(name, collections.deque(maxlen=_HISTORY))
            for name in (job["job_id"] for job in shown)
        }
        lines = [line for job in shown for line in self._job(job, pod_chips)]
        return lines or [Text("No job has run.", "dim")]

    def _job(self, job: Row, pod_chips: int) -> list[Text]:
        lines = [Text(f"{job['job_id']} {printable(job['job_name'])}: {job['state']}")]
        if 0 < job["chip_count"] < pod_chips:
            lines[0].append(f" on {job['slice']}, chips {_ranges(job['chips'])}")
        if job["wall_seconds"] is None:
            return lines
        lines[0].append(f"   step {job['step']}/{job['steps']} ")
        lines[0].append(_bar(job["step"] / job["steps"], 16), "green")
        lines.append(
            Text(
                f"a step: {format_time(job['modelled_seconds'])} modelled, "
                f"{format_time(job['wall_seconds'])} wall-clock   "
                f"{job['checkpoints']} checkpoint(s)   {job['restarts']} restart(s)"
            )
        )
        if job["restarts"]:
            lines[-1].append(f"   goodput {job['goodput']:.1%}")
        shown = sorted(job["metrics"].items(), key=lambda each: each[0] != "loss")[:4]
        lines.append(Text("".join(f"{printable(key)} {value:.4g}   " for key, value in shown)))
        if "loss" in job["metrics"]:
            lines[-1].append(self._spark(job), "cyan")
        return lines

    def _spark(self, job: Row) -> str:
        """The losses seen while this has been watching."""
        seen = self._losses[job["job_id"]]
        if not seen or seen[-1][0] != job["step"]:
            seen.append((job["step"], job["metrics"]["loss"]))
        losses = [loss for _, loss in seen if math.isfinite(loss)]
        low, high = min(losses, default=0), max(losses, default=0)
        return "".join(_SPARKS[round(7 * (x - low) / (high - low or 1))] for x in losses)


def _ranges(numbers: list[int]) -> str:
    """As in 0-3,8."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{x[0]}-{x[-1]}" if len(x) > 1 else str(x[0]) for x in spans)


def _cubes(pod: Row, cubes: list[Row]) -> list[Text]:
    if not cubes:
        return []
    moved = [x for x in cubes if x["state"] == "in use" and x["place"] != x["cube"]]
    text = (
        f"{pod['switches']} optical switches, rewired {pod['rewirings']}x   "
        f"{pod['spare_cubes']} spare cube(s)   {pod['broken_cubes']} broken"
    )
    text += "".join(f"   cube {x['cube']} is in place {x['place']}" for x in moved)
    return [Text(text, "yellow" if pod["broken_cubes"] else "")]


def _fit(blocks: list[Text], size: ConsoleDimensions) -> bool:
    lines = blocks[0].plain.splitlines()
    across = (size.width + _GAP) // (len(lines[0]) + _GAP)
    return (
        across > 0 and -(-len(blocks) // across) * (len(lines) + 2) + _HEADING_LINES <= size.height
    )


def _small_plane(chips: list[Row]) -> Text:
    plane = Text()
    for chip in chips:
        if chip["x"] == 0 and chip["y"] > 0:
            plane.append("\n")
        plane.append(f"{chip['mxu']:4.0%} " if chip["up"] else "DOWN ", "" if chip["up"] else "red")
    return plane


def _plane(chips: list[Row], links: dict[tuple[int, int], Row]) -> Text:
    """The chips of one z, with x across. A link that wraps round is drawn after the last chip."""
    grid = {(chip["x"], chip["y"]): chip["chip"] for chip in chips}
    across, down = (max(axis) + 1 for axis in zip(*grid, strict=True))

    def link(chip: Row, right: int, below: int) -> Row | None:
        x, y = chip["x"] + right, chip["y"] + below
        if (right and x == across <= 2) or (below and y == down <= 2):
            return None  # An axis of two has one link.
        ends = chip["chip"], grid[x % across, y % down]
        both = [links[each] for each in (ends, ends[::-1]) if each in links]
        return max(both, key=lambda each: each["busy"], default=None)

    lines = []
    for y in range(down):
        band = [Text() for _ in range(4)]
        for chip in chips[y * across : (y + 1) * across]:
            beside = [Text(), _link(link(chip, 1, 0), "─"), Text(), Text()]
            cell = [*_cell(chip), Text("  ") + _link(link(chip, 0, 1), "│")]
            for line, left, right in zip(band, cell, beside, strict=True):
                left.align("left", _CELL)
                right.align("left", _LINK + 1)
                line.append(left).append(right)
        lines += band
    plane = Text("\n").join(lines)
    plane.no_wrap = True
    return plane


def _cell(chip: Row) -> list[Text]:
    if not chip["up"]:
        return [Text(f"chip {chip['chip']}", "bold white on red"), Text("DOWN", "red"), Text()]
    return [
        Text(f"chip {chip['chip']}".ljust(_CELL - 1), "bold reverse"),
        Text.assemble((_bar(chip["mxu"], 7), "green"), f"{chip['mxu']:6.1%}"),
        Text(f"{format_bytes(chip['hbm_used'])} HBM", "red" if chip["hbm_peak"] > 0.9 else ""),
    ]


def _link(link: Row | None, stroke: str) -> Text:
    if not link:
        return Text()
    if not link["up"]:
        return Text(f"{stroke}cut", "bold red")
    return Text(f"{stroke}{link['busy']:.0%}", "red" if link["health"] < 1 else "cyan")


def _bar(share: float, width: int) -> str:
    filled = round(min(share, 1) * width)
    return "█" * filled + "░" * (width - filled)
