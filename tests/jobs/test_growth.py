"""What the controller keeps does not grow with a job's checkpoints or restarts."""

import asyncio
import dataclasses
import gc
import types
import weakref

import jax.numpy as jnp
import psutil

from chip_worker.hardware import parse_slice
from compiling import request_of
from pod_controller.compiler import worker
from pod_controller.fleet.chips import Chips
from pod_controller.fleet.cubes import Cubes
from pod_controller.fleet.fleet import Fleet
from pod_controller.jobs.job import Job
from pod_controller.jobs.store import Store
from pod_controller.reporting.recorder import Recorder
from pod_controller.runtime.runtime import Runtime
from pod_controller.runtime.shards import Executable
from pod_proto import report
from pod_proto.job_pb2 import JobRecord, JobStatus

SLICE = parse_slice("v5e-1")


def test_a_job_keeps_only_its_last_report(tmp_path):
    sharding = report.Sharding("data", {}, [], [], notes=["x" * (1 << 20)])
    text = report.to_json(dataclasses.replace(Recorder(SLICE).to_report(), sharding=sharding))
    record = JobRecord(status=JobStatus(id="job", kind="script"), report=text)
    job = Job(record, Store(tmp_path), SLICE, None)
    before = psutil.Process().memory_info().rss
    for step in range(200):
        asyncio.run(job.update_report())
        job.status.step = step
    assert psutil.Process().memory_info().rss - before < 50 << 20
    assert job.progress.status.step == job.store.record("job").status.step == 199
    assert job.record.report == text


def test_a_program_lets_go_of_the_chips_that_it_has_lost():
    request = request_of(lambda: jnp.arange(8), slice=SLICE.name)
    executable = Executable(request, worker.compile_program(request))

    async def lose_chips(count):
        site = types.SimpleNamespace(is_this_host=True)
        fleet = Fleet(SLICE, types.SimpleNamespace(secrets=None, sites=[site]), Cubes(SLICE, 0))
        runtime, lost = Runtime(Chips(fleet), None), []
        for _ in range(count):
            _, outcome = runtime.execute("owner", executable, [], kept=())
            while fleet.chips[0] not in executable.sent_to:
                await asyncio.sleep(0)
            lost.append(weakref.ref(fleet.chips[0]))
            fleet.chips[0].lose("it was killed")
            assert "it was killed" in (await outcome).message
        return lost

    lost = asyncio.run(lose_chips(4))
    gc.collect()
    assert [each() for each in lost[:-1]] == [None] * 3
