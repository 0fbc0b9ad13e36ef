"""A snapshot as Prometheus metrics. docs/monitoring.md lists them."""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chip_worker.hardware import generations
from pod_controller.monitoring.snapshot import Monitor

_DEADLINE_SECONDS = 30
_HEADER = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
    b"Content-Length: %d\r\nConnection: close\r\n\r\n"
)

_JOB = ("job_id", "job_name")  # Prometheus keeps `job` for the target.
_POSITION = ("x", "y", "z", "slice_index")

# For each table of a snapshot, its labels, and each column's name after `podsim_` and its help.
_METRICS: dict[str, tuple[tuple[str, ...], dict[str, tuple[str, str]]]] = {
    "pod": (
        (),
        {
            "modelled_seconds": ("modelled_seconds_total", "Modelled time of the busiest device."),
            "queued": ("jobs_queued", "Jobs that wait for their turn."),
            "running": ("jobs_running", "Jobs that have their chips."),
            "compilations": ("compilations_total", "Programs compiled."),
            "recompilations": ("recompilations_total", "Matmul programs compiled again by name."),
            "compile_seconds": ("compilation_seconds_total", "Wall-clock time of compiling."),
            "switches": ("optical_switches", "Switches that join the pod's cubes."),
            "rewirings": ("rewirings_total", "Times that they made a slice or took in a spare."),
            "spare_cubes": ("spare_cubes", "Cubes that are ready to take a lost one's place."),
            "broken_cubes": ("broken_cubes", "Cubes that were lost, and wait for repair."),
        },
    ),
    "chips": (
        ("chip",),
        {
            "up": ("chip_up", "1, or 0 from when the chip is lost until it is replaced."),
            "replacements": ("chip_replacements_total", "Times the chip was replaced."),
            "busy": ("chip_duty_cycle_ratio", "Share of modelled time in kernels, not in waits."),
            "mxu": ("chip_mxu_utilization_ratio", "Share of modelled time at the MXUs' peak."),
            "vector": ("chip_vector_utilization_ratio", "Share of modelled time in vector ops."),
            "flops": ("chip_flops_total", "Operations of matmuls and convolutions."),
            "watts": ("chip_power_watts", "Modelled power, without the host's."),
            "hbm_used": ("chip_hbm_used_bytes", "Padded bytes of the arrays in HBM."),
            "hbm_total": ("chip_hbm_total_bytes", "The size of the HBM."),
            "hbm_peak": ("chip_hbm_peak_ratio", "Recent peak of the fuller device's HBM."),
            "hbm_bandwidth": ("chip_hbm_bandwidth_utilization_ratio", "Share of HBM's bandwidth."),
            "hbm_bytes": ("chip_hbm_traffic_bytes_total", "Bytes that kernels read and wrote."),
            "vmem_peak": ("chip_vmem_peak_bytes", "The tiles of the largest recent kernel."),
        },
    ),
    "links": (
        ("chip", "neighbour"),
        {
            "up": ("link_up", "1, or 0 if the link is cut."),
            "health": ("link_health_ratio", "Share of its bandwidth that the link has left."),
            "bytes": ("link_sent_bytes_total", "Bytes of collectives sent to the neighbour."),
            "busy": ("link_utilization_ratio", "Share of modelled time spent sending."),
        },
    ),
    "collectives": (
        ("kind",),
        {
            "count": ("collectives_total", "Collectives, before they are combined."),
            "bytes": ("collective_bytes_total", "The larger of one device's input and output."),
            "seconds": ("collective_seconds_total", "Modelled time, hidden or not."),
        },
    ),
    "jobs": (
        _JOB,
        {
            "running": ("job_running", "1 while the job has its chips."),
            "step": ("job_step", "The furthest step made."),
            "steps": ("job_steps", "The number of the job's last step."),
            "modelled_seconds": ("job_step_modelled_seconds", "Modelled time of its latest step."),
            "wall_seconds": ("job_step_wall_seconds", "Wall-clock time of its latest step."),
            "mxu": ("job_mxu_utilization_ratio", "MXU utilisation of its latest step."),
            "progressed_at": ("job_progress_timestamp_seconds", "When it began or last stepped."),
            "checkpoints": ("job_checkpoints_total", "Checkpoints written."),
            "restarts": ("job_restarts_total", "Times it went back to a checkpoint."),
            "goodput": ("job_goodput_ratio", "Share of its modelled time that faults have left."),
            "chip_count": ("job_chips", "Chips that it has now."),
        },
    ),
}

# Tables whose rows are described by labels alone.
_INFO = {
    "pod": ("pod_info", ("slice", "generation", "topology", "power"), "The emulated slice."),
    "chips": ("chip_info", ("chip", *_POSITION), "Where the chip is."),
    "placed_links": (
        "link_info",
        ("chip", "neighbour", "axis", "start", "end"),
        "The link's axis, and its two chips in the order of that axis.",
    ),
    "jobs": ("job_info", (*_JOB, "kind", "state", "slice"), "The running and the last jobs."),
    "taken_chips": ("chip_job_info", ("chip", "job_id"), "The job that has the chip."),
    "cubes": ("cube_info", ("cube", "place", "state"), "Where the cube is used, if it is."),
    "circuits": ("circuit_info", ("axis", "cube", "next_cube"), "Cubes that the switches join."),
}

# Those of GKE's TPU device plugin: a chip's column, a factor, and the help.
_GKE = {
    "duty_cycle": ("busy", 100, "Percent of modelled time in kernels."),
    "tensorcore_utilization": ("mxu", 100, "Percent of modelled time at the MXUs' peak."),
    "memory_bandwidth_utilization": ("hbm_bandwidth", 100, "Percent of HBM's bandwidth."),
    "memory_used": ("hbm_used", 1, "Bytes of HBM in use."),
    "memory_total": ("hbm_total", 1, "Bytes of HBM."),
}

Series = tuple[tuple[tuple[str, ...], float], ...]  # Label values and a value for each.


async def serve(monitor: Monitor, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    """Starts answering HTTP requests for any path.

    The library's server has threads of its own. While chips take every core, each hand-over between
    those and the event loop would wait tens of milliseconds for its turn.
    """

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        failures = OSError, EOFError, asyncio.LimitOverrunError
        with contextlib.closing(writer), contextlib.suppress(*failures):
            async with asyncio.timeout(_DEADLINE_SECONDS):
                request = await reader.readuntil(b"\r\n\r\n")
                snapshot, serial_number = monitor.snapshot(), monitor.serial_number
                body = b"".join([*_own_metrics(snapshot), *_gke_metrics(snapshot, serial_number)])
                writer.write(_HEADER % len(body) + (b"" if request.startswith(b"HEAD") else body))
                await writer.drain()

    await asyncio.start_server(answer, sock=listener, ssl=tls)


@functools.lru_cache(maxsize=128)
def _family(name: str, text: str, labels: tuple[str, ...], series: Series) -> bytes:
    """Formatting is most of a scrape's cost, and most families are as they were the last time."""
    is_counter = name.endswith("_total") and name not in _GKE
    family = (CounterMetricFamily if is_counter else GaugeMetricFamily)(name, text, labels=labels)
    for values, value in series:
        family.add_metric(values, value)
    return prometheus_client.generate_latest(_Single(family))


class _Single(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> list[Metric]:
        return [self._family]


def _placed(link: dict[str, Any], chips: list[dict[str, Any]]) -> dict[str, Any]:
    """Both directions of a link get the same start and end, so that a query can join them."""
    start, end = sorted((link["chip"], link["neighbour"]))
    axis = next(name for name in _POSITION if chips[start][name] != chips[end][name])
    if axis != "slice_index" and chips[end][axis] - chips[start][axis] > 1:
        start, end = end, start  # It closes a ring, from the last chip to the first.
    return link | {"axis": axis.removesuffix("_index"), "start": start, "end": end}


def _own_metrics(snapshot: dict[str, Any]) -> Iterator[bytes]:
    tables = snapshot | {
        "placed_links": [_placed(link, snapshot["chips"]) for link in snapshot["links"]],
        "taken_chips": [chip for chip in snapshot["chips"] if chip["job_id"]],
    }

    def labelled(table: str, labels: tuple[str, ...]) -> list[tuple[tuple[str, ...], Any]]:
        return [(tuple(str(row[label]) for label in labels), row) for row in tables[table]]

    for table, (name, labels, text) in _INFO.items():
        series = tuple((values, 1) for values, _ in labelled(table, labels))
        yield _family(f"podsim_{name}", text, labels, series)
    for table, (labels, columns) in _METRICS.items():
        rows = labelled(table, labels)
        for column, (name, text) in columns.items():
            series = tuple((values, row[column]) for values, row in rows if row[column] is not None)
            yield _family(f"podsim_{name}", text, labels, series)
    scalars = tuple(
        ((*values, key), value)
        for values, job in labelled("jobs", _JOB)
        for key, value in job["metrics"].items()
    )
    text = "The loss and the other scalars of the job's latest step."
    yield _family("podsim_job_metric", text, (*_JOB, "key"), scalars)


def _gke_metrics(snapshot: dict[str, Any], serial_number: int) -> Iterator[bytes]:
    (slice_,) = snapshot["pod"]
    model = generations()[slice_["generation"]].gke_model
    labels = ("accelerator_id", "make", "model", "tpu_topology")
    rows = [
        ((f"{serial_number}-{chip['chip']}", "cloud-tpu", model, slice_["topology"]), chip)
        for chip in snapshot["chips"]
    ]
    for name, (column, factor, text) in _GKE.items():
        yield _family(name, text, labels, tuple((x, factor * chip[column]) for x, chip in rows))
