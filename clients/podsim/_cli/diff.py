"""`podsim diff`."""

import json
import math
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from chip_worker.hardware import format_bytes, format_time, read_configuration
from pod_proto import stored
from pod_proto.report import Program, Report
from podsim._cli import options
from podsim._connection.controller import say
from podsim._diff import changes
from podsim._errors import PodsimError
from podsim._render.words import counted, name_of

_LARGEST_FILE = 256 << 20
_SHOWN_PROGRAMS, _SHOWN_ROWS = 10, 8


def _limit(text: str) -> object:
    return typer.Option(metavar="PERCENT", help=f"Exit with 3 if {text} by more.")


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD.json")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json")],
    max_slowdown: Annotated[float | None, _limit("the modelled time grows")] = None,
    max_memory_growth: Annotated[float | None, _limit("the peak of HBM grows")] = None,
) -> None:
    """Say what changed between two reports, by source line. Exits with 3 past a limit."""
    for limit in (max_slowdown, max_memory_growth):
        if limit is not None and not 0 <= limit < math.inf:
            raise PodsimError(f"A limit is a percentage from 0, as in 2.5, and not {limit}.")
    before, after = _read(old), _read(new)
    pairs = changes.pairs(before, after)
    for line in _describe(before, after, pairs):
        print(options.printable(line))
    failures = list(changes.past_limits(pairs, max_slowdown, max_memory_growth))
    for failure in failures:
        say(options.printable(failure))
    raise typer.Exit(options.DOES_NOT_FIT if failures else 0)


def _read(file: Path) -> Report:
    advice = "Make one with `podsim estimate --report FILE.json`."
    try:
        fields = json.loads(read_configuration(file, _LARGEST_FILE))
        stored.check(Report, fields)
    except OSError as error:
        raise PodsimError(f"Cannot read {file}: {error.strerror}.") from None
    except (RecursionError, ValueError) as error:
        raise PodsimError(f"{file} is not a report in JSON: {error}. {advice}") from None
    report = Report._from_dict(fields)
    if not any(program.seconds for program in report.programs):  # A gate must not pass on nothing.
        raise PodsimError(f"{file} has no programs to compare. {advice}")
    return report


def _describe(old: Report, new: Report, pairs: list[changes.Pair]) -> Iterator[str]:
    yield " -> ".join(dict.fromkeys(name_of(report.slice) for report in (old, new)))
    yield f"time  {_change(*changes.totals(pairs), format_time)} (modelled)"
    yield f"HBM   {_change(*changes.peaks(pairs), format_bytes)}"
    changed = [pair for pair in pairs if _figures(pair.old) != _figures(pair.new) or pair.rows()]
    changed.sort(key=lambda pair: -abs(operator.sub(*changes.totals([pair]))))
    for pair in changed[:_SHOWN_PROGRAMS]:
        yield from ("", *_describe_pair(pair))
    yield ""
    if hidden := changed[_SHOWN_PROGRAMS:]:
        yield f"{counted(len(hidden), 'more program')} changed."
    yield f"{counted(len(pairs) - len(changed), 'program')} unchanged."


def _figures(program: Program | None) -> object:
    return program and (program.seconds, program.peak_hbm_bytes, program.fits, program.executions)


def _describe_pair(pair: changes.Pair) -> Iterator[str]:
    old, new, program = pair.old, pair.new, pair.either
    verdict = "" if program.fits else ", DOES NOT FIT"
    if not (old and new):
        figures = f"{format_time(program.seconds)}, {format_bytes(program.peak_hbm_bytes)}"
        runs = counted(program.executions, "execution")
        yield f"{program.name} is {'new' if new else 'gone'}: {runs} of {figures}{verdict}"
        return
    earlier = "" if old.executions == new.executions else f"{old.executions} -> "
    yield f"{new.name}, {earlier}{counted(new.executions, 'execution')}"
    yield f"  time     {_change(old.seconds, new.seconds, format_time)}"
    yield f"  waiting  {_change(old.exposed_comm_seconds, new.exposed_comm_seconds, format_time)}"
    yield f"  HBM      {_change(old.peak_hbm_bytes, new.peak_hbm_bytes, format_bytes)}{verdict}"
    for title, rows in pair.rows().items():
        show = format_bytes if title == "memory" else format_time
        yield f"  {title}"
        for row in rows[:_SHOWN_ROWS]:
            step = ("+" if row.new > row.old else "-") + show(abs(row.new - row.old))
            yield f"    {step:>12}  {show(row.old)} -> {show(row.new)}  {row.what}  {row.source}"
        if hidden := rows[_SHOWN_ROWS:]:
            yield f"    and {counted(len(hidden), 'smaller change')}"


def _change(old: float, new: float, show: Callable[[float], str]) -> str:
    if old == new:
        return f"{show(new)}, unchanged"
    return f"{show(old)} -> {show(new)}" + (f", {new / old - 1:+.1%}" if old else "")
