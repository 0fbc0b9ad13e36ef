"""The report: what each program that a pod has seen would cost on the real slice."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from chip_worker.hardware import Slice
from chip_worker.hbm import Resident
from pod_proto.compiler_pb2 import Compiled


class ProgramRecord:
    def __init__(self, compiled: Compiled) -> None:
        self.compiled = Compiled()
        self.compiled.CopyFrom(compiled)
        self.compiled.ClearField("program")
        self._executions = 0
        self._needed_bytes = 0
        self._observed = 0  # Executions whose chips have said what they did,
        self._counts = [0.0] * len(compiled.parts)  # and how often each part ran in all of those.

    def note_need(self, hbm_bytes: int) -> None:
        self._needed_bytes = max(self._needed_bytes, hbm_bytes)

    def note_execution(self) -> None:
        self._executions += 1

    def note_what_ran(self, devices: Sequence[Mapping[int, int]]) -> None:
        """The device that had the most to do sets the time."""
        parts = self.compiled.parts
        slowest = max(devices, key=lambda ran: sum(parts[at].seconds * ran[at] for at in ran))
        self._observed += 1
        for at, count in {0: 1, **slowest}.items():
            self._counts[at] += count

    def to_dict(self, limit: int) -> dict[str, Any]:
        compiled, memory = self.compiled, self.compiled.memory
        counts = [part.assumed_count for part in compiled.parts]
        if self._observed:
            counts = [total / self._observed for total in self._counts]
        weighted = [
            (part, count) for part, count in zip(compiled.parts, counts, strict=True) if count
        ]

        def total(field: str) -> float:
            return float(sum(getattr(part, field) * count for part, count in weighted))

        links: dict[tuple[int, int], float] = collections.defaultdict(float)
        for part, count in weighted:
            for link in part.links:
                links[link.chip, link.neighbour] += link.bytes * count
        collectives = [
            {
                "op": each.op,
                "bytes": each.bytes,
                "group_size": each.group_size,
                "count": _whole_if_possible(each.count * count),
                "seconds": each.seconds * count,
                "source": each.source,
            }
            for part, count in weighted
            for each in part.collectives
            if each.count
        ]
        seconds = total("seconds")
        return {
            "name": compiled.name,
            "executions": self._executions,
            "seconds": seconds,
            "exposed_comm_seconds": total("exposed_seconds"),
            "flops": round(total("flops")),
            "mxu_utilization": total("mxu_seconds") / seconds if seconds else 0.0,
            "hbm_traffic_bytes": round(total("hbm_bytes")),
            "host_traffic_bytes": round(total("host_bytes")),
            "argument_bytes": memory.argument_bytes,
            "peak_hbm_bytes": memory.peak_bytes,
            "resident_bytes": max(0, self._needed_bytes - memory.peak_bytes),
            "hbm_limit_bytes": limit,
            "fits": self._needed_bytes <= limit,
            "overflow_bytes": max(0, self._needed_bytes - limit),
            "collectives": collectives,
            "links": [
                {"chip": chip, "neighbour": neighbour, "bytes": round(size)}
                for (chip, neighbour), size in sorted(links.items())
            ],
            "assumptions": [] if self._observed else list(compiled.assumptions),
        }


def _whole_if_possible(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-6 else number


class Recorder:
    def __init__(self, pod: Slice) -> None:
        self._pod = pod
        self._records: dict[bytes, ProgramRecord] = {}
        self._overflows: dict[str, dict[str, str]] = {}

    def record(self, fingerprint: bytes, compiled: Compiled) -> ProgramRecord:
        if fingerprint not in self._records:
            self._records[fingerprint] = ProgramRecord(compiled)
        return self._records[fingerprint]

    def note_overflow(self, purpose: str, message: str, arrays: Sequence[Resident]) -> None:
        source = next((array.source for array in arrays if ":" in array.source), "")
        finding = {"code": "hbm-overflow", "message": message, "source": source}
        self._overflows.setdefault(purpose, finding)

    def to_dict(self) -> dict[str, Any]:
        programs = [record.to_dict(self._pod.chip.hbm_bytes) for record in self._records.values()]
        programs.sort(key=lambda program: -program["seconds"] * max(program["executions"], 1))
        findings = list(self._overflows.values())
        return {"slice": self._pod.to_dict(), "programs": programs, "findings": findings}
