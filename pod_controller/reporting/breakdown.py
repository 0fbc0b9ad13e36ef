"""Where a program's time and memory go, in lists of bounded length that still add up."""

import collections
import dataclasses
from collections.abc import Iterable

from pod_proto import report
from pod_proto.compiler_pb2 import MemoryPlan, Part

MOST_ROWS = 500  # The rest are added up in rows with no source.
_OTHERS = "others"

_Key = tuple[str, str, str, bool]  # A source, a name, a unit, and whether it is recomputed.


@dataclasses.dataclass
class _Total:
    count: float = 0
    seconds: float = 0
    flops: float = 0
    hbm_bytes: float = 0
    vmem_bytes: int = 0

    def add(self, other: "_Total | Part.Kernel", times: float = 1) -> None:
        self.count += times * other.count
        self.seconds += times * other.seconds
        self.flops += times * other.flops
        self.hbm_bytes += times * other.hbm_bytes
        self.vmem_bytes = max(self.vmem_bytes, other.vmem_bytes)


def kernels(runs: Iterable[tuple[Part, float]]) -> list[report.Kernel]:
    """Of parts that each run so many times."""
    totals: dict[_Key, _Total] = collections.defaultdict(_Total)
    for part, times in runs:
        if not times:
            continue
        for each in part.kernels:
            totals[each.source, each.name, each.unit, each.recomputed].add(each, times)
    for key in sorted(totals, key=lambda key: -totals[key].seconds)[MOST_ROWS:]:
        _, _, unit, recomputed = key
        totals["", _OTHERS, unit, recomputed].add(totals.pop(key))
    rows = [
        report.Kernel(
            source=source,
            name=name,
            unit=unit,
            count=whole_if_possible(total.count),
            seconds=total.seconds,
            flops=round(total.flops),
            hbm_bytes=round(total.hbm_bytes),
            recomputed=recomputed,
            vmem_bytes=total.vmem_bytes,
        )
        for (source, name, unit, recomputed), total in totals.items()
    ]
    return sorted(rows, key=lambda row: -row.seconds)


def peak_arrays(memory: MemoryPlan) -> list[report.PeakArray]:
    rows = [report.PeakArray(x.source, x.type, x.count, x.count * x.bytes) for x in memory.arrays]
    if rest := rows[MOST_ROWS:]:
        count, size = sum(row.count for row in rest), sum(row.bytes for row in rest)
        rows[MOST_ROWS:] = [report.PeakArray("", _OTHERS, count, size)]
    return sorted(rows, key=lambda row: -row.bytes)


def whole_if_possible(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-6 else number
