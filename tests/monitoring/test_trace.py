"""The real XProf reads the modelled timeline, and finds the report's figures in it."""

import collections
import itertools
import json
import re

import jax
import jax.numpy as jnp
import pytest
from jax.profiler import ProfileData
from xprof.convert import raw_to_tool_data

import podsim
import training
from chip_worker.hardware import parse_slice
from helpers import normal, podsim_command, write_script
from pod_controller.compiler import worker
from pod_controller.reporting.programs import ProgramRecord
from podsim._render import timeline
from podsim._sdk import estimates


def lines_of(file):
    plane = next(iter(ProfileData.from_file(str(file)).planes))
    assert plane.name == "/device:TPU:0"
    return {line.name: list(line.events) for line in plane.lines}


def tool(file, name, **options):
    return json.loads(raw_to_tool_data.xspace_to_tool_data([str(file)], name, options)[0])


def leaves(node):
    yield node
    for child in node.get("children", ()):
        yield from leaves(child)


@pytest.mark.slow
def test_xprof_shows_a_jobs_trace_and_op_profile(service, tmp_path):
    job = training.transformer(scanned=True).submit(service, strategy={"fsdp": 4, "tensor": 2})
    early = job.trace(tmp_path)  # It waits for the first step.
    job.result()
    file, program = service.job(job.id).trace(tmp_path), job.report().programs[0]
    assert {early, file} == set(tmp_path.glob("plugins/profile/*/*.xplane.pb"))

    lines = lines_of(file)
    assert [x.duration_ns for x in lines["Steps"]] == pytest.approx(
        [program.seconds * 1e9] * 3, 1e-4
    )
    assert {"XLA Ops", "HBM DMA", "Links along x", "Links along y"} <= set(lines)
    root = tool(file, "op_profile")["byProgram"]
    assert root["metrics"]["rawFlops"] == pytest.approx(8 * 3 * program.flops)
    assert root["metrics"]["flops"] == pytest.approx(program.mxu_utilization, rel=0.01)
    traffic = root["metrics"]["rawBytesAccessedArray"][0]  # XProf works it out in floats.
    assert round(traffic) == 8 * 3 * program.hbm_traffic_bytes
    waits = sum(x.duration_ns for x in lines["XLA Ops"] if re.search(r"(?<!prefetch)-done", x.name))
    assert waits == pytest.approx(3e9 * program.exposed_comm_seconds, rel=0.1)
    nodes = list(leaves(root))
    assert {"convolution fusion", "all-reduce"} <= {node["name"] for node in nodes}
    assert any("training.py" in str(node.get("xla", {}).get("sourceInfo")) for node in nodes)


@pytest.mark.slow
def test_run_and_estimate_write_the_same_timeline(service, tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax
        step = jax.pmap(lambda x: jax.lax.pmean(x @ x, "i"), "i")
        step(step(jax.numpy.ones((8, 64, 64)))).block_until_ready()
        """,
    )
    podsim_command("run", "--address", service.address, "--trace", tmp_path / "run", script)
    podsim_command("estimate", "--slice", "v5e-8+wrap", "--trace", tmp_path / "new/folder", script)
    ran, estimated = (next(tmp_path.glob(f"{x}/**/*.xplane.pb")) for x in ("run", "new"))
    names = [[(x.name, x.duration_ns) for x in lines_of(f)["XLA Ops"]] for f in (ran, estimated)]
    assert names[0] == names[1]
    assert sum("all-reduce" in name for name, _ in names[0]) == 2 * 2  # A start and a wait.


def test_a_job_that_never_ran_has_no_trace(service, tmp_path):
    running, queued = (training.counter().submit(service, steps=10**6) for _ in range(2))
    queued.cancel()
    running.cancel()
    with pytest.raises(podsim.PodsimError, match="no program has run"):
        queued.trace(tmp_path)


def nested(x):
    def turn(at, x):
        x = jax.lax.cond(at % 3 == 0, lambda: jnp.tanh(x @ x), lambda: x + 1)
        return jax.lax.fori_loop(0, 4, lambda _, y: jnp.sin(y @ x), x)

    return jax.lax.while_loop(
        lambda y: y.sum() > 0, lambda y: y @ y, jax.lax.fori_loop(0, 7, turn, x)
    )


@pytest.mark.parametrize("most", [10_000, 20])
def test_loops_keep_their_sums_whether_unrolled_or_stretched(most):
    module, _ = estimates.lower(nested, [normal(256, 256)])
    record = ProgramRecord(
        worker.compile_program(estimates.request_for(module, parse_slice("v5e-1"), [0]))
    )
    events, length = timeline.events_of(record.to_trace(), most)
    lanes = collections.defaultdict(list)
    for event in events:
        lanes[event.lane].append(event)
    core, figures = lanes[timeline.CORE], record.to_report(parse_slice("v5e-4"))
    assert length == pytest.approx(figures.seconds)
    assert sum(x.seconds for x in core) == pytest.approx(length, rel=0.02)
    assert sum(x.span.flops * x.iterations for x in core) == pytest.approx(figures.flops)
    assert (len(core) > 28) == (most > 20)
    for lane in lanes.values():
        assert all(x.start + x.seconds <= y.start + 1e-12 for x, y in itertools.pairwise(lane))
