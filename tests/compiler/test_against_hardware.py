"""A few predictions of each kind, against published measurements. No pod is started."""

import importlib

import pytest

from helpers import ROOT
from pod_controller.compiler import worker

# A table, what picks rows out of it, and the largest error allowed in any of them.
PINNED = [
    ("matmul", {"set": "npusim_v5e_stream"}, 0.12),
    ("matmul", {"set": "google_v6e"}, 0.2),
    ("memory", {"set": "npusim_v5e_read"}, 0.05),
    ("memory", {"shape": "2048x14336"}, 0.12),
    ("memory", {"gen": "tpu7x", "bytes_moved": str(2**30)}, 0.05),
    ("collectives", {"set": "book"}, 0.1),
    ("collectives", {"set": "google_v6e"}, 0.1),
    ("collectives", {"set": "issues_v7x"}, 0.1),
    ("collectives", {"set": "google_v7x", "topology": "2x2x1"}, 0.06),
    ("collectives", {"op": "all_to_all", "topology": "4x4x4"}, 0.1),
    ("operations", {"operation": "swap"}, 0.15),
    ("operations", {"set": "book_matmul"}, 0.2),
    ("operations", {"operation": "gather"}, 0.3),
    ("operations", {"operation": "take"}, 0.15),
    ("operations", {"operation": "segment_sum"}, 0.15),
    ("operations", {"operation": "top_k"}, 0.2),
    ("operations", {"operation": "fft2"}, 0.25),
    ("operations", {"operation": "sine"}, 0.1),
]


@pytest.fixture
def workloads(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("workloads")


def microseconds(work):
    seconds = work.host_seconds
    for weight, request in work.programs:
        parts = worker.compile_program(request).parts
        seconds += weight * sum(part.assumed_count * part.seconds for part in parts)
    return 1e6 * seconds


@pytest.mark.parametrize(
    ("table", "wanted", "error"), PINNED, ids=["-".join([x, *y.values()]) for x, y, _ in PINNED]
)
def test_a_prediction_is_near_its_measurement(workloads, table, wanted, error):
    rows = workloads.read_rows(ROOT / f"benchmarks/reference/{table}.csv")
    rows = [row for row in rows if wanted.items() <= row.items()][:6]
    assert rows
    predicted = [microseconds(workloads.workload(row)) for row in rows]
    assert predicted == pytest.approx([workloads.measured(row) for row in rows], rel=error)
