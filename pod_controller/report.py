"""The report: what each program that a pod has seen would cost on the real slice."""

import asyncio
import collections
import contextlib
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from chip_worker import encoding
from chip_worker.errors import PodError
from chip_worker.hardware import Faults, Slice
from chip_worker.hbm import Hbm, Resident
from pod_controller import findings
from pod_controller.compiler.cost import mxu
from pod_controller.runtime import shards
from pod_proto.compiler_pb2 import Compiled, Finding, Part
from pod_proto.trace_pb2 import Trace


class ProgramRecord:
    def __init__(self, compiled: Compiled) -> None:
        self.compiled = Compiled()
        self.compiled.CopyFrom(compiled)
        self.compiled.ClearField("program")
        self._executions = 0
        self._needed_bytes = 0
        self._observed = 0  # Executions whose chips have said what they did,
        # and how often each part ran in all of those, under each state of the links.
        self._counts: collections.Counter[tuple[Faults, int]] = collections.Counter()
        self.latest: dict[tuple[Faults, int], int] = {}  # The same, of the last one.
        self._timings: dict[Faults, Sequence[Part]] = {}
        self._awaited: dict[Faults, asyncio.Future[None]] = {}

    def has_timing(self, faults: Faults) -> bool:
        return faults in self._awaited

    def add_timing(self, faults: Faults, retimed: Awaitable[Compiled]) -> None:
        async def receive() -> None:
            with contextlib.suppress(PodError):  # On a partitioned torus, it never runs either.
                self._timings[faults] = [_copy(part) for part in (await retimed).parts]

        self._awaited[faults] = asyncio.create_task(receive())

    async def settle(self) -> None:
        """Waits until the cost of every fault is known."""
        if pending := [each for each in self._awaited.values() if not each.done()]:
            await asyncio.wait(pending)

    @property
    def is_settled(self) -> bool:
        return all(each.done() for each in self._awaited.values())

    def part(self, faults: Faults, at: int) -> Part:
        return self._timings.get(faults, self.compiled.parts)[at]

    def latest_total(self, field: str) -> float:
        return float(sum(getattr(self.part(*key), field) * n for key, n in self.latest.items()))

    def note_need(self, hbm_bytes: int) -> None:
        self._needed_bytes = max(self._needed_bytes, hbm_bytes)

    def note_execution(self) -> None:
        self._executions += 1

    def note_what_ran(self, faults: Faults, devices: Sequence[Mapping[int, int]]) -> None:
        """The device that had the most to do sets the time."""
        parts = self.compiled.parts
        slowest = max(devices, key=lambda ran: sum(parts[at].seconds * ran[at] for at in ran))
        self._observed += 1
        self.latest = {(faults, at): count for at, count in {0: 1, **slowest}.items() if count}
        self._counts.update(self.latest)

    def to_dict(self, limit: int) -> dict[str, Any]:
        compiled, memory = self.compiled, self.compiled.memory
        counts = {key: total / self._observed for key, total in sorted(self._counts.items())} or {
            ((), at): part.assumed_count for at, part in enumerate(compiled.parts)
        }
        weighted = [(self.part(*key), count) for key, count in counts.items() if count]

        def total(field: str) -> float:
            return float(sum(getattr(part, field) * count for part, count in weighted))

        links: dict[tuple[int, int], float] = collections.defaultdict(float)
        for part, count in weighted:
            for link in part.links:
                links[link.chip, link.neighbour] += link.bytes * count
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
            "collectives": self._collectives(counts),
            "links": [
                {"chip": chip, "neighbour": neighbour, "bytes": round(size)}
                for (chip, neighbour), size in sorted(links.items())
            ],
            "assumptions": [] if self._observed else list(compiled.assumptions),
        }

    def to_trace(self) -> Trace.Program:
        """With the links as they were at its last execution."""
        compiled, faults = self.compiled, next(iter(self.latest), ((), 0))[0]
        program = Trace.Program(
            name=compiled.name, executions=self._executions, devices=compiled.devices
        )
        for at, part in enumerate(compiled.parts):
            ran = sum(count for (_, which), count in self._counts.items() if which == at)
            times = ran / self._observed if self._observed else part.assumed_count
            program.parts.add(times=times, timeline=self.part(faults, at).timeline)
        return program

    def _collectives(self, counts: Mapping[tuple[Faults, int], float]) -> list[dict[str, Any]]:
        found: dict[tuple[int, int], dict[str, Any]] = {}
        for (faults, at), count in counts.items():
            for place, each in enumerate(self.part(faults, at).collectives):
                new = {
                    name: getattr(each, name) for name in ("op", "bytes", "group_size", "source")
                }
                entry = found.setdefault((at, place), new | {"count": 0, "seconds": 0})
                entry["count"] += each.count * count
                entry["seconds"] += each.seconds * count
        return [x | {"count": _whole_if_possible(x["count"])} for x in found.values() if x["count"]]


def _copy(part: Part) -> Part:
    """A view would keep the whole program alive."""
    return Part.FromString(part.SerializeToString())


def _whole_if_possible(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-6 else number


class Recorder:
    def __init__(self, pod: Slice) -> None:
        self._pod = pod
        self._records: dict[bytes, ProgramRecord] = {}
        self._overflows: dict[str, Finding] = {}
        self._lone_arrays: dict[int, Finding] = {}  # By buffer.

    def record(self, fingerprint: bytes, compiled: Compiled) -> ProgramRecord:
        if fingerprint not in self._records:
            self._records[fingerprint] = ProgramRecord(compiled)
        return self._records[fingerprint]

    def note_overflow(self, purpose: str, message: str, arrays: Sequence[Resident]) -> None:
        source = next((array.source for array in arrays if ":" in array.source), "")
        self._overflows.setdefault(
            purpose, Finding(code="hbm-overflow", message=message, source=source)
        )

    def note_array(self, array: Sequence[shards.Shard]) -> None:
        """It came from the host. What seemed an array of its own may turn out to be a shard."""
        for shard in array:
            self._lone_arrays.pop(shard.buffer, None)
        if len(array) == 1 and (finding := findings.lone_array(array[0], self._pod)):
            self._lone_arrays[array[0].buffer] = finding

    async def settle(self) -> None:
        for record in list(self._records.values()):
            await record.settle()

    def to_trace(self) -> bytes:
        programs = (record.to_trace() for record in self._records.values())
        return Trace(
            slice=self._pod.to_json(),
            peak_flops=mxu.peak_flops(self._pod.chip),
            programs=[program for program in programs if program.executions],
        ).SerializeToString()

    def to_dict(self) -> dict[str, Any]:
        records = list(self._records.values())
        programs = [record.to_dict(self._pod.chip.hbm_bytes) for record in records]
        others = [*self._overflows.values(), *self._lone_arrays.values()]
        ranked = findings.rank([x.compiled for x in records], programs, others, self._pod)
        programs.sort(key=lambda program: -program["seconds"] * max(program["executions"], 1))
        return {"slice": self._pod.to_dict(), "programs": programs, "findings": ranked}


def alone(executable: shards.Executable, pod: Slice) -> Recorder:
    """The account of one execution, on devices that hold nothing but its arguments."""
    compiled, recorder = executable.compiled, Recorder(pod)
    hbm = Hbm(executable.devices[0], pod.chip.hbm_bytes)
    for port in compiled.parameters:
        value = encoding.decode_type(port.shard)
        hbm.allocate(shards.resident(value, port.memory_kind, port.name))
    record = recorder.record(executable.fingerprint, compiled)
    record.note_need(compiled.memory.peak_bytes)
    record.note_execution()
    purpose, growth = f"the program {compiled.name}", compiled.memory.peak_bytes - hbm.used
    if error := hbm.overflow(growth, purpose, executable.temporaries):
        recorder.note_overflow(purpose, error.message, executable.temporaries)
    return recorder
