"""Folders that earlier releases wrote, and the queue on them, on an engine that computes nothing.

state-folder-0.1.0.tar.gz has six jobs for v5e:2x1 with `hbm_gib = 1`, and one for a plain v5e-1.
"""

import asyncio
import contextlib
import dataclasses
import json
import sqlite3
import tarfile
from pathlib import Path

import pytest

from chip_worker.errors import Code, PodError
from chip_worker.hardware import parse_slice
from pod_controller.jobs import hardware
from pod_controller.jobs.files import JobFiles
from pod_controller.jobs.job import has_ended
from pod_controller.jobs.queue import Queue
from pod_controller.jobs.slices import Carver
from pod_controller.jobs.store import Store
from pod_controller.monitoring import snapshot
from pod_controller.reporting.recorder import Recorder
from pod_controller.runtime.engine import Engine
from pod_controller.runtime.runtime import Runtime
from pod_proto import checkpoints
from pod_proto.job_pb2 import JobRecord
from podsim._jax import trees
from podsim._render import html, xprof
from podsim._report import Report

RELEASED = "state-folder-0.1.0.tar.gz"


def unpack(name, folder):
    with tarfile.open(Path(__file__).parent / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


def slice_of(name, **changes):
    slice_ = parse_slice(name)
    return dataclasses.replace(slice_, chip=dataclasses.replace(slice_.chip, **changes))


class RefusingCompiler:
    async def compile(self, request):
        raise PodError(Code.INTERNAL, "The partitioner crashed.")


def queue_on(folder, slice_):
    carver = Carver(None, Runtime(Engine(slice_), RefusingCompiler()), None)
    return Queue(Store(folder), carver, None)


def end(queue):
    """As the end of its process would."""
    queue.store._database.close()
    queue.store._lock.close()


def named(queue):
    return {each.name: queue.explained(each) for each in queue.store.statuses()}


def serve_until(queue, condition):
    async def serve():
        serving = asyncio.create_task(queue.serve())
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.01)
        assert not serving.done()

    asyncio.run(serve())


@pytest.mark.parametrize(("archive", "count"), [("state-folder-1.tar.gz", 6), (RELEASED, 18)])
def test_every_stored_file_opens(tmp_path, archive, count):
    store, opened = Store(unpack(archive, tmp_path / "state")), set()
    for status in store.statuses():
        record, files = store.record(status.id), JobFiles(store.folder, status.id)
        assert record.status == status
        report = Report._from_dict(json.loads(record.report))
        assert (report.slice.name, bool(report.programs)) == (status.slice, True)
        assert status.slice in str(report)
        losses = [
            update.metrics[list(record.spec.metrics).index("loss")]
            for update in store.updates(status.id, 0)
        ]
        assert losses == list(range(status.step))
        for file in files.checkpoints():
            stored = checkpoints.load(file.read_bytes())
            arrays = trees.with_keys(stored)
            assert list(arrays) == [each.path for each in record.spec.state]
            assert arrays.get("n", arrays.get("state")) == stored.step
            opened.add(file)
        if has_ended(status):
            assert xprof.write(files.trace(), tmp_path / "profiles").stat().st_size
            assert report.programs[0].name in html.render(report, files.trace())
            opened.add(files.folder / "trace")
        else:
            _, initial, data = files.inputs(record.spec, record.inputs_checksum)
            assert (len(initial), len(data)) == (len(record.spec.state), 1)
            opened.update(files.folder.glob("inputs/*"))
    assert opened == {file for file in store.folder.glob("jobs/**/*") if file.is_file()}
    assert len(opened) == count


def test_a_report_opens_with_fields_that_are_missing_or_unknown(tmp_path):
    store = Store(unpack(RELEASED, tmp_path))
    text = store.record(store.statuses()[0].id).report
    whole = Report._from_dict(json.loads(text))
    later = json.loads(text, object_hook=lambda x: x if "fsdp" in x else x | {"novelty": [{}]})
    assert Report._from_dict(later) == whole
    lacking = {"host_traffic_bytes", "links", "findings", "notes", "device_kind"}
    earlier = Report._from_dict(
        json.loads(text, object_hook=lambda x: {k: v for k, v in x.items() if k not in lacking})
    )
    program = dataclasses.replace(whole.programs[0], host_traffic_bytes=0, links=[])
    assert (earlier.programs, earlier.findings, earlier.sharding.notes) == ([program], [], [])
    assert earlier.slice == dataclasses.replace(whole.slice, device_kind="")


def test_a_released_store_takes_a_log_once_its_reader_has_left(tmp_path):
    file = unpack(RELEASED, tmp_path) / "jobs.sqlite"
    with contextlib.closing(sqlite3.connect(file)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM jobs;")
        store = Store(tmp_path)
        store.note(record := store.record(store.statuses()[0].id))
        with pytest.raises(OSError, match="another program must first unlock"):
            store.flush()
        reader.execute("COMMIT")
        store.flush()
        reader.executescript("BEGIN; SELECT count(*) FROM jobs;")
        store.delete(record.status.id)
        assert reader.execute("PRAGMA user_version").fetchone() == (1,)
    assert len(store.statuses()) == 6


def test_a_released_store_shrinks_when_a_job_is_deleted(tmp_path):
    file = unpack(RELEASED, tmp_path) / "jobs.sqlite"
    store, before = Store(tmp_path), file.stat().st_size
    for status in store.statuses()[1:]:
        store.delete(status.id)
    assert file.stat().st_size < before
    assert [each.name for each in store.statuses()] == ["succeeded"]


@pytest.mark.parametrize(
    ("name", "changes", "job", "why"),
    [
        ("v5e-1", {}, "built-in chip", None),
        ("v5e:1x1", {"hbm_gib": 16}, "built-in chip", None),
        ("v5e-1", {"hbm_gib": 8}, "built-in chip", "hbm_gib = 16, and this pod's has hbm_gib = 8"),
        ("v5e:2x1", {"hbm_gib": 1}, "running", None),
        ("v5e:2x1", {}, "running", "is for a chip with hbm_gib = 1,"),
        ("v5e-1", {"hbm_gib": 1}, "queued", "is for v5e:2x1, and this pod is v5e-1"),
    ],
)
def test_a_released_job_waits_for_its_own_hardware(tmp_path, name, changes, job, why):
    queue = queue_on(unpack(RELEASED, tmp_path), slice_of(name, **changes))
    status = named(queue)[job]
    assert (status.state, status.waits) == ("queued", bool(why))
    assert len(list(tmp_path.glob("jobs/*/inputs/*"))) == 6
    if why:
        assert why in status.notes[-1]
        with pytest.raises(PodError, match=why):
            asyncio.run(anext(queue.watch(status.id, 10**9)))


def test_only_the_figures_that_a_chip_file_changed_are_compared():
    slice_ = slice_of("v5e-1", vmem_mib=1)
    record = JobRecord(
        chip=hardware.describe(slice_.chip), report=json.dumps({"slice": slice_.to_dict()})
    )
    record.chip.figures["hbm_gib"] = 17  # As if another release had had that built in.

    def mismatch(pod):
        return hardware.mismatch(record, pod, pod)

    assert mismatch(slice_) is None
    assert mismatch(slice_of("v5e-1", vmem_mib=1, hbm_gib=17)) is None
    assert "with vmem_mib = 1," in mismatch(slice_of("v5e-1"))
    assert "has mxu_side = 64" in mismatch(slice_of("v5e-1", vmem_mib=1, mxu_side=64))


def test_a_job_that_a_pod_cannot_take_up_loses_nothing(tmp_path):
    queue = queue_on(unpack(RELEASED, tmp_path), slice_of("v5e:2x1", hbm_gib=1))
    before = {file: file.read_bytes() for file in tmp_path.glob("jobs/**/*") if file.is_file()}
    serve_until(queue, lambda: named(queue)["queued"].waits)
    for status in (named(queue)[name] for name in ("running", "queued")):
        assert status.state == "queued"
        assert "The partitioner crashed" in status.notes[-1]
    assert {file: file.read_bytes() for file in before} == before


def fail(*arguments, **options):
    raise ZeroDivisionError("injected")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Recorder, "to_report"),
        (Recorder, "to_trace"),
        (JobFiles, "delete_inputs"),
        (Store, "flush"),
    ],
)
def test_no_exception_ends_the_queue(tmp_path, monkeypatch, owner, name):
    queue = queue_on(tmp_path, slice_of("v5e-1"))
    works = fail, lambda job: asyncio.to_thread(fail), lambda job: asyncio.sleep(0)
    jobs = [queue.add_script("script", "", work) for work in (*works, works[-1])]
    jobs[-1].status.kind = "training"
    monkeypatch.setattr(owner, name, fail)
    serve_until(queue, lambda: not queue.jobs)
    reported = "failed" if owner is Recorder else "succeeded"
    assert [job.status.state for job in jobs] == ["failed", "failed", reported, "succeeded"]
    assert all("ZeroDivisionError: injected" in job.status.error for job in jobs[:2])
    assert ("injected" in str(jobs[-1].status.notes)) == (owner is Recorder)


def test_no_exception_ends_the_monitor(monkeypatch):
    monkeypatch.setattr(snapshot, "_TICK_SECONDS", 0)
    monitor, ticks = (
        snapshot.Monitor(Runtime(Engine(slice_of("v5e-1")), None), None, None, None),
        [],
    )

    def advance():
        ticks.append(None)
        raise ZeroDivisionError if len(ticks) < 3 else asyncio.CancelledError

    monkeypatch.setattr(monitor, "_advance", advance)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(monitor.run())


def test_a_damaged_record_fails_only_its_own_job(tmp_path):
    with contextlib.closing(
        sqlite3.connect(unpack(RELEASED, tmp_path) / "jobs.sqlite")
    ) as database:
        database.executescript(
            "UPDATE jobs SET record = x'ff' WHERE number = 5;"
            "UPDATE jobs SET status = x'ff' WHERE number = 6;"
        )
    damaged, *others = queue_on(tmp_path, slice_of("v5e-1")).store.statuses()[4:]
    assert (damaged.state, "is damaged" in damaged.error) == ("failed", True)
    assert [each.state for each in others] == ["queued"] * 2


def test_a_job_cancelled_on_a_full_disk_stays_cancelled(tmp_path, monkeypatch):
    def full():
        raise OSError("database or disk is full")

    queue = queue_on(unpack(RELEASED, tmp_path), slice_of("v5e-1"))
    monkeypatch.setattr(queue.store, "flush", full)
    job = queue.jobs[named(queue)["queued"].id]
    queue.cancel(job)
    assert not [file for file in job.files.folder.rglob("*") if file.is_file()]
    end(queue)
    assert named(queue_on(tmp_path, slice_of("v5e-1")))["queued"].state == "cancelled"
    assert not list(job.files.folder.iterdir())
