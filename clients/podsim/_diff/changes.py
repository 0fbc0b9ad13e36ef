"""What changed between two reports, and whether that is past a limit."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from chip_worker.hardware import format_bytes, format_time
from pod_proto.report import Program, Report
from podsim._diff import sources

_LEAST_SHARE = 0.01  # A program with less of the time and of the HBM is mostly an eager op.


class Row(NamedTuple):
    """A program's kernels, collectives or arrays of one source line."""

    source: str
    what: str
    old: float  # Seconds or bytes.
    new: float


@dataclasses.dataclass(frozen=True)
class Pair:
    old: Program | None
    new: Program | None

    @property
    def either(self) -> Program:
        program = self.new or self.old
        assert program
        return program

    def rows(self) -> dict[str, list[Row]]:
        """Those of each list that changed, the largest change first."""
        old, new = list(_entries(self.old)), list(_entries(self.new))
        renamed = sources.renames(_contents(old), _contents(new))
        amounts: dict[tuple[str, str], list[float]] = collections.defaultdict(lambda: [0, 0])
        names: dict[tuple[str, str], list[list[str]]] = collections.defaultdict(lambda: [[], []])
        for side, entries in enumerate((old, new)):
            for title, source, what, amount in entries:
                key = title, source if side else renamed.get(source, source)
                amounts[key][side] += amount
                names[key][side].append(what)
        found = collections.defaultdict(list)
        for (title, source), (before, after) in amounts.items():
            if not math.isclose(before, after, rel_tol=1e-6):
                what = " -> ".join(dict.fromkeys(each[0] for each in names[title, source] if each))
                found[title].append(Row(source, what, before, after))
        return {
            x: sorted(rows, key=lambda row: -abs(row.new - row.old)) for x, rows in found.items()
        }


def pairs(old: Report, new: Report) -> list[Pair]:
    """Programs match by name. Of several with one name, the most alike match first."""
    named: dict[str, tuple[list[Program], list[Program]]] = collections.defaultdict(
        lambda: ([], [])
    )
    for side, report in ((1, new), (0, old)):
        for program in report.programs:
            named[program.name][side].append(program)
    found = []
    for before, after in named.values():
        for program in after:
            twin = min(before, key=lambda each: _distance(each, program), default=None)
            is_claimed = (
                twin and _distance(twin, program) and any(not _distance(twin, x) for x in after)
            )
            found.append(Pair(None if is_claimed else twin, program))
            before[:] = [each for each in before if each is not found[-1].old]
        found += [Pair(program, None) for program in before]
    return found


def totals(found: list[Pair]) -> tuple[float, float]:
    """Of modelled time, with each program run as often on both sides, since scripts may differ."""
    runs = [(pair, max(pair.either.executions, 1)) for pair in found]
    old = sum(count * pair.old.seconds for pair, count in runs if pair.old)
    return old, sum(count * pair.new.seconds for pair, count in runs if pair.new)


def peaks(found: list[Pair]) -> tuple[int, int]:
    old = max((_taken(pair.old) for pair in found if pair.old), default=0)
    return old, max((_taken(pair.new) for pair in found if pair.new), default=0)


def past_limits(found: list[Pair], slowdown: float | None, growth: float | None) -> Iterator[str]:
    """The limits are in percent. They hold for the whole, and for each program that matters."""
    (old_total, total), (old_peak, peak) = totals(found), peaks(found)
    times, sizes = [("all programs together", old_total, total)], [("the peak", old_peak, peak)]
    for old, new in ((pair.old, pair.new) for pair in found if pair.old and pair.new):
        if new.seconds * max(new.executions, 1) >= _LEAST_SHARE * total:
            times.append((new.name, old.seconds, new.seconds))
            sizes.append((new.name, old.peak_hbm_bytes, new.peak_hbm_bytes))
    for pair in found if (slowdown, growth) != (None, None) else ():
        if pair.new and not pair.new.fits and (not pair.old or pair.old.fits):
            yield f"{pair.new.name} does not fit, and that is new."
    checks = (
        ("--max-slowdown", slowdown, times, format_time),
        ("--max-memory-growth", growth, sizes, format_bytes),
    )
    for option, limit, figures, show in checks:
        for name, before, after in figures if limit is not None else ():
            if after > before * (1 + (limit or 0) / 100) * (1 + 1e-9):
                yield f"{name} went from {show(before)} to {show(after)}, past {option} {limit:g}."


def _taken(program: Program) -> int:
    return program.peak_hbm_bytes + program.resident_bytes


def _distance(old: Program, new: Program) -> float:
    figures = (old.flops, new.flops), (old.argument_bytes, new.argument_bytes)
    return sum(abs(x - y) / max(x, y, 1) for x, y in figures)


def _entries(program: Program | None) -> Iterator[tuple[str, str, str, float]]:
    """The list, the source, what it is, and its seconds or bytes."""
    if program:
        yield from (("kernels", x.source, x.name, x.seconds) for x in program.kernels)
        for x in sorted(program.collectives, key=lambda each: -each.seconds):
            yield "collectives", x.source, f"{x.op} over {x.group_size} devices", x.seconds
        yield from (("memory", x.source, x.shape, x.bytes) for x in program.peak_arrays)


def _contents(entries: list[tuple[str, str, str, float]]) -> sources.Contents:
    by_source = collections.defaultdict(list)
    for title, source, what, amount in entries:
        by_source[source].append(("" if title == "memory" else what, amount))
    return {
        source: (
            tuple(sorted({what for what, _ in rows if what})),
            tuple(sorted(x for _, x in rows)),
        )
        for source, rows in by_source.items()
    }
