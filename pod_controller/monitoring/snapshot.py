"""The pod at one moment, as tables of plain values."""

import asyncio
import secrets
from collections.abc import Iterable
from typing import Any

from chip_worker.hardware import CUT
from chip_worker.ops import collectives
from pod_controller.containment import contained
from pod_controller.fleet.fleet import Fleet
from pod_controller.jobs.job import Progress
from pod_controller.jobs.queue import Queue
from pod_controller.monitoring import switches
from pod_controller.monitoring.meter import Meter, Usage
from pod_controller.runtime.runtime import Runtime

Row = dict[str, Any]

_TICK_SECONDS = 0.5


class Monitor:
    def __init__(self, runtime: Runtime, meter: Meter, fleet: Fleet, queue: Queue) -> None:
        self.slice = runtime.slice
        self.serial_number = secrets.randbits(63)
        self._runtime = runtime
        self._meter = meter
        self._fleet = fleet
        self._queue = queue

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            with contained("to add up the metrics"):
                self._advance()

    def _advance(self) -> None:
        # Between two of its steps, a training job has nothing on the chips.
        statuses = [each.status for each in self._queue.recent]
        is_training = any((each.kind, each.state) == ("training", "running") for each in statuses)
        is_busy = self._runtime.engine.is_busy or is_training
        self._meter.advance(is_busy=is_busy and self._fleet.is_whole.is_set())

    def snapshot(self) -> dict[str, Any]:
        """Shares are of the modelled time of the slice's busiest device, or 0 if it has none."""
        self._advance()
        slice_, compiler = self.slice, self._runtime.compiler
        total, recent = self._meter.total, self._meter.recent()
        lifetime, seconds = self._busiest(total, range(slice_.chips)), self._recent_seconds(recent)
        running = [job.status for job in self._queue.jobs.values() if job.status.state == "running"]
        owners = {chip: status.id for status in running for chip in status.chips}
        states = [job.status.state for job in self._queue.jobs.values()]
        devices = [
            self._device(at, total, recent, seconds[slice_.chip_of(at)])
            for at in range(slice_.devices)
        ]
        summary = {
            "slice": slice_.name,
            "generation": slice_.chip.generation,
            "topology": "x".join(map(str, slice_.topology)),
            "power": slice_.chip.power,
            "modelled_seconds": lifetime,
            "queued": states.count("queued"),
            "running": states.count("running"),
            "compilations": compiler.compilations,
            "recompilations": compiler.recompilations,
            "compile_seconds": compiler.wall_seconds,
            **switches.summary(self._fleet),
        }
        return {
            "pod": [summary],
            "devices": devices,
            "chips": [
                self._chip(chip, devices, owners.get(chip, "")) for chip in range(slice_.chips)
            ],
            "links": [self._link(ends, total, recent, seconds[ends[0]]) for ends in self._links()],
            "cubes": switches.cubes(self._fleet),
            "circuits": switches.circuits(self._fleet),
            "collectives": [_collective(kind, total) for kind in collectives.OPS],
            "jobs": list(map(_job, self._queue.recent)),
        }

    def _busiest(self, usage: Usage, chips: Iterable[int]) -> float:
        return max(usage.sums["seconds", x] for chip in chips for x in self.slice.devices_of(chip))

    def _recent_seconds(self, recent: Usage) -> list[float]:
        """For each chip. A job on a part of the pod has a clock of its own."""
        seconds = [self._busiest(recent, range(self.slice.chips))] * self.slice.chips
        for part in self._fleet.parts:
            own = self._busiest(recent, part.members)
            for chip in part.members:
                seconds[chip] = own
        return seconds

    def _links(self) -> list[tuple[int, int]]:
        """The pod's own, and those that the switches have made for jobs."""
        links = {
            (wired.in_pod(chip), wired.in_pod(other))
            for wired in (self._fleet, *self._fleet.parts)
            for chip in range(wired.slice.chips)
            for other in wired.slice.fabric.neighbours(chip)
        }
        return sorted(links)

    def _device(self, device: int, total: Usage, recent: Usage, seconds: float) -> Row:
        hbm, chip = self._runtime.hbm[device], self.slice.chip
        if not self._fleet.chips[self.slice.chip_of(device)].address:
            seconds = 0  # A chip that is down has no shares.
        hbm_seconds = recent.sums["hbm_bytes", device] / (chip.hbm_gbps * 1e9 / chip.devices)
        return {
            **{
                name: _share(recent.sums[name, device], seconds)
                for name in ("busy", "mxu", "vector")
            },
            "watts": _share(recent.sums["joules", device], seconds),
            "hbm_bandwidth": _share(hbm_seconds, seconds),
            "hbm_used": hbm.used,
            "hbm_total": hbm.capacity,
            "hbm_peak": max(hbm.used, recent.peaks["hbm", device]) / max(hbm.capacity, 1),
            "vmem_peak": recent.peaks["vmem", device],
            "hbm_bytes": total.sums["hbm_bytes", device],
            "flops": total.sums["flops", device],
        }

    def _chip(self, chip: int, devices: list[Row], job: str) -> Row:
        own = [devices[device] for device in self.slice.devices_of(chip)]
        *position, slice_index = self.slice.chip_position(chip)
        row: Row = dict(zip("xyz", [*position, 0], strict=False), slice_index=slice_index)
        for name in ("busy", "mxu", "vector", "hbm_bandwidth"):
            row[name] = sum(each[name] for each in own) / len(own)
        for name in ("hbm_used", "hbm_total", "hbm_bytes", "flops"):
            row[name] = sum(each[name] for each in own)
        for name in ("hbm_peak", "vmem_peak"):
            row[name] = max(each[name] for each in own)
        is_up, replacements = bool(self._fleet.chips[chip].address), self._fleet.replacements[chip]
        row["watts"] = self.slice.chip.idle_watts + sum(x["watts"] for x in own) if is_up else 0
        return row | {"chip": chip, "up": is_up, "replacements": replacements, "job_id": job}

    def _link(self, ends: tuple[int, int], total: Usage, recent: Usage, seconds: float) -> Row:
        slowness = self._fleet.slice.slowness(*ends)
        return {
            "chip": ends[0],
            "neighbour": ends[1],
            "up": slowness != CUT,
            "health": 1 / slowness,
            "bytes": total.sums["link_bytes", ends],
            "busy": _share(recent.sums["link_busy", ends], seconds),
        }


def _share(part: float, whole: float) -> float:
    """Rounded, so that a steady job reads the same whatever number of its steps was added up."""
    return round(part / whole, 12) if whole else 0.0


def _collective(kind: str, total: Usage) -> Row:
    return {
        "kind": kind,
        "count": total.sums["collectives", kind],
        "bytes": total.sums["collective_bytes", kind],
        "seconds": total.sums["collective_seconds", kind],
    }


def _job(progress: Progress) -> Row:
    status, is_training = progress.status, progress.status.kind == "training"
    training = {
        "step": status.step,
        "steps": status.steps,
        "restarts": status.restarts,
        "checkpoints": progress.checkpoints,
        "progressed_at": progress.at,
        "modelled_seconds": progress.modelled_seconds,
        "wall_seconds": progress.wall_seconds,
        "mxu": progress.mxu_utilization,
        "goodput": progress.goodput,
    }
    return {
        "job_id": status.id,
        "job_name": status.name,
        "kind": status.kind,
        "state": status.state,
        "running": status.state == "running",
        "slice": status.slice,
        "chips": list(status.chips),
        "chip_count": len(status.chips) if status.state == "running" else 0,
        "metrics": progress.metrics,
        **(training if is_training else dict.fromkeys(training)),
    }
