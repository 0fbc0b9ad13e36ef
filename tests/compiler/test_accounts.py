"""A report's kernels and peak arrays: that they add up, and what they say."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import podsim
from chip_worker.hardware import format_time, parse_slice
from chip_worker.ir import text
from compiling import MIB, array, mesh_of, plan, request_of, slice_with, target_of
from pod_controller.compiler import accounts, worker
from pod_controller.compiler.analysis import vmem
from pod_controller.compiler.analysis.memory import Memory
from pod_controller.compiler.timing.timing import Timer
from pod_controller.reporting import breakdown, findings
from pod_controller.reporting.programs import ProgramRecord
from pod_controller.runtime.shards import Executable
from pod_controller.runtime.timing import Timing
from pod_proto import report
from pod_proto.compiler_pb2 import Compiled, Port
from pod_proto.trace_pb2 import Trace
from podsim import models
from podsim._render import html

SLICES = ["v4-16", "v5e-8", "v5p-16", "v6e-8+wrap", "tpu7x-8"]
SIDE = 4096


def program_of(compiled):
    return ProgramRecord(compiled).to_report(slice_with("v5e-4", hbm_gib=1024))


def reported(function, *arguments, **options):
    return program_of(plan(function, *arguments, **options).compiled)


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def assert_adds_up(program):
    kernels, arrays = program.kernels, program.peak_arrays
    seconds = [kernel.seconds for kernel in kernels]
    assert sum(seconds) + program.exposed_comm_seconds == pytest.approx(program.seconds, rel=1e-8)
    assert seconds == sorted(seconds, reverse=True)
    assert min(seconds, default=0) >= 0
    assert sum(x.flops for x in kernels) == pytest.approx(program.flops, abs=len(kernels))
    assert sum(x.hbm_bytes for x in kernels) == pytest.approx(
        program.hbm_traffic_bytes, abs=len(kernels)
    )
    assert len({(x.source, x.name, x.unit, x.recomputed) for x in kernels}) == len(kernels)
    assert sum(x.bytes for x in arrays) == program.peak_hbm_bytes
    assert all(x.bytes > 0 and x.count > 0 for x in arrays)


def random_program(seed):
    """Nested loops and branches, some decided by data, over sharded and donated arguments."""
    random = np.random.default_rng(seed)
    mesh, side = mesh_of(a=4, b=2), 8 * int(2 ** random.uniform(2, 10))
    specs = [(), ("a",), (None, "b"), ("a", "b"), ("b", "a")]
    table = random.normal(size=side).astype("f4")

    def step(depth):
        choice = random.integers(10 if depth else 5)
        f, g = (step(depth - 1), step(depth - 1)) if choice >= 5 else (None, None)
        return [
            lambda x, w: jnp.tanh(x @ w),
            lambda x, w: jax.nn.softmax(x) + table,
            lambda x, w: jnp.sort(x, 0)[::-1] * w,
            lambda x, w: x.reshape(-1, 8).cumsum(0).reshape(x.shape).T,
            lambda x, w: jax.grad(lambda w: jnp.sin(x @ w).sum())(w),
            lambda x, w: g(f(x, w), x),
            lambda x, w: lax.scan(lambda y, _: (f(y, w), g(y, w)), x, length=3)[1].sum(0),
            lambda x, w: lax.cond(x[0, 0] > 0, f, g, x, w),
            lambda x, w: lax.while_loop(lambda y: y.sum() > 0, lambda y: g(f(y, w), w), x),
            lambda x, w: lax.fori_loop(0, 4, lambda at, y: lax.cond(at < 1, f, g, y, w), x),
        ][choice]

    first, second = step(2), step(2)
    donated = [at for at in range(2) if random.random() < 0.6]
    arguments = [
        array(side, side, dtype="f4", mesh=mesh, spec=specs[random.integers(len(specs))])
        for _ in range(2)
    ]
    function = jax.jit(lambda x, w: (second(first(x, w), w), w + 1), donate_argnums=donated)
    return plan(function, *arguments, slice=SLICES[seed % len(SLICES)]).compiled


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("seed", range(20))
def test_the_lists_of_any_program_add_up_however_often_its_parts_run(seed):
    compiled = random_program(seed)
    record = ProgramRecord(compiled)
    assert_adds_up(record.to_report(slice_with("v5e-4")))
    random = np.random.default_rng(seed)
    for _ in range(3):
        counts = {at: int(random.integers(5)) for at in range(1, len(compiled.parts))}
        record.note_success(Timing(compiled), {0: 1, **counts}, {})
    assert_adds_up(record.to_report(slice_with("v5e-4")))
    chip = parse_slice(SLICES[seed % len(SLICES)]).chip
    memory = compiled.memory
    assert memory.vmem_bytes <= memory.vmem_peak_bytes <= chip.vmem_bytes + chip.cmem_mib * MIB


@pytest.mark.slow
def test_the_lists_of_the_built_in_model_add_up():
    config = models.load_config("llama3-8b")
    trainer = models.Trainer(config, {"fsdp": 8, "tensor": 2}, remat="minimal", abstract=True)
    program = reported(trainer.step, *trainer.shapes(16, 2048), slice="v5p-32")
    assert_adds_up(program)
    assert (program.kernels[0].name, program.kernels[0].unit) == ("dot_general", "mxu")
    assert all("podsim/models/" in kernel.source for kernel in program.kernels)
    assert "state['weights']['stages'][0][0]['up']" in {x.source for x in program.peak_arrays}


def test_kernels_add_up_over_executions_with_and_without_faults():
    x = array(SIDE, SIDE, mesh=mesh_of(a=8), spec=("a",))
    request = request_of(lambda x: x.T @ x, x, slice="v5e-8")
    compiled = worker.compile_program(request)
    slow = Timing(compiled)
    slow.faults = ((0, 1, 10.0),)
    request.slice = dataclasses.replace(parse_slice("v5e-8"), faults=slow.faults).to_json()
    slow.parts = worker.compile_program(request).parts
    record = ProgramRecord(compiled)
    for timing in (Timing(compiled), slow):
        record.note_success(timing, {0: 1}, {})
    program = record.to_report(slice_with("v5e-4"))
    assert program.seconds > program_of(compiled).seconds
    assert {kernel.name: kernel.count for kernel in program.kernels}["all_reduce"] == 1
    assert_adds_up(program)


def mixed(x, w):
    for _ in range(3):
        x = x @ w
    x = jnp.sort(x, 1)
    return jnp.tanh(2 * x + 1).astype("f4")


def test_a_kernel_is_named_for_its_main_op_and_alike_ones_are_merged():
    program = reported(mixed, array(SIDE, SIDE), array(SIDE, SIDE))
    kernels = {kernel.name: kernel for kernel in program.kernels}
    product = kernels["dot_general"]
    assert (product.source, product.unit, product.count) == (line_of(mixed, 2), "mxu", 3)
    assert product.flops == 3 * 2 * SIDE**3
    assert (kernels["sort"].source, kernels["sort"].unit) == (line_of(mixed, 3), "vector")
    assert kernels["tanh"].source == line_of(mixed, 4)


def test_the_peak_has_arguments_by_name_and_constants():
    table = np.arange(SIDE, dtype="f4")

    def scaled(state):
        return state["x"] * table

    program = reported(scaled, {"x": array(SIDE, SIDE, dtype="f4")})
    *large, constant = program.peak_arrays
    assert {(x.source, x.shape, x.count, x.bytes) for x in large} == {
        ("state['x']", "float32[4096,4096]", 1, 64 * MIB),
        (line_of(scaled, 1), "float32[4096,4096]", 1, 64 * MIB),
    }
    assert constant.bytes >= table.nbytes
    assert_adds_up(program)


def test_an_argument_that_is_overwritten_is_not_listed_beside_its_successor():
    def update(kept, state):
        return state + 1, kept * 2

    x = array(SIDE, SIDE)
    program = reported(jax.jit(update, donate_argnums=1), x, x)
    assert_adds_up(program)
    assert sum(x.count for x in program.peak_arrays) == 3
    assert "kept" in {x.source for x in program.peak_arrays}


def alive(program, *names):
    main = text.parse(program)
    memory = accounts.describe_memory(main, Memory(main), [Port(name=name) for name in names])
    assert sum(x.count * x.bytes for x in memory.arrays) == memory.peak_bytes
    return {x.source: x.count for x in memory.arrays}


def test_outputs_may_decide_the_peak():
    program = """(%0: float32[8,128] borrowed, %1: float32[8,128]) {
      %2: float32[8,128] = reshape(%0) # a.py:1
      return %2, %2
    }"""
    assert alive(program, "kept", "donated") == {"kept": 1, "a.py:1": 2}


def test_an_array_that_dies_under_another_name_is_not_listed():
    program = """(%0: float32[16,128], %1: int32[] borrowed) {
      %2: float32[2,8,128] = reshape(%0)
      %3: float32[8,128] = case(%1, %2) # a.py:1
        (%4: float32[2,8,128]) {
          %5: float32[8,128] = concatenate(%4) # a.py:2
          %6: float32[64,128] = concatenate(%5) # a.py:3
          %7: float32[8,128] = concatenate(%6) # a.py:4
          return %7
        }
      return %3
    }"""
    assert alive(program, "donated", "index") == {"index": 1, "a.py:2": 1, "a.py:3": 1}


def test_running_out_of_hbm_lists_arrays_of_the_same_account():
    def sorts(x):
        return [jnp.sort(x + at) for at in range(8)]

    request = request_of(sorts, array(SIDE, SIDE))
    compiled = worker.compile_program(request)
    listed, largest = Executable(request, compiled).temporaries, program_of(compiled).peak_arrays[0]
    assert listed.count(listed[0]) == largest.count >= 7
    assert (listed[0].source, listed[0].type) == (largest.source, largest.shape)
    assert "x" not in {each.source for each in listed}


def test_long_lists_end_in_sums_of_the_rest(monkeypatch):
    monkeypatch.setattr(breakdown, "MOST_ROWS", 1)
    program = reported(mixed, array(SIDE, SIDE), array(SIDE, SIDE))
    assert_adds_up(program)
    for rows in (program.kernels, program.peak_arrays):
        assert sum(bool(row.source) for row in rows) == 1 < len(rows)


VMEM_PROGRAM = """(%0: float32[8,128], %1: int32[]) {
  %2: float32[8,128]@vmem = negate(%0) vmem_bytes=100
  %3: float32[16,128]@vmem = concatenate(%2, %2) dimension=0 vmem_bytes=10
  %4: float32[16,128] = case(%1, %3)
    (%5: float32[16,128]@vmem) {
      %6: float32[16,128] = negate(%5) vmem_bytes=TILES
      return %6
    }
  return %4
}"""


@pytest.mark.parametrize(("tiles", "expected"), [(1, 4096 + 8192 + 10), (9000, 8192 + 9000)])
def test_the_peak_of_vmem_is_a_kernels_tiles_and_what_is_kept_there_meanwhile(tiles, expected):
    assert vmem.peak_bytes(text.parse(VMEM_PROGRAM.replace("TILES", str(tiles)))) == expected


RECOMPUTING = """(%0: float32[4096,4096] borrowed) {
  %1: float32[4096,4096] = concatenate(%0) dimension=0 # <b>.py:1
  %2: float32[4096,4096] = concatenate(%1) dimension=0 # <b>.py:2
  %3: float32[4096,4096] = concatenate(%0) dimension=0 recomputed=1 # <b>.py:1
  return %2, %3
}"""


def recomputing_report(limit=1 << 40):
    main, target, slice_ = text.parse(RECOMPUTING), target_of(), parse_slice("v5e-1")
    memory, (part,) = Memory(main), Timer(target).parts(main)
    compiled = Compiled(
        name="jit_step",
        memory=accounts.describe_memory(main, memory, [Port(name="x['<i>']")]),
        parts=[accounts.describe_part(part, memory.levels(main), target)],
    )
    programs = [ProgramRecord(compiled).to_report(slice_with("v5e-1", hbm_gib=limit / 2**30))]
    description = report.SliceDescription(**slice_.to_dict())
    return podsim.Report(description, programs, findings.rank([compiled], programs, [], slice_))


def test_what_is_recomputed_is_listed_apart_with_its_cost(monkeypatch):
    monkeypatch.setattr(findings, "_LEAST_SHARE", 1)  # It is told however little it costs.
    made = recomputing_report()
    (program,), (finding,) = made.programs, made.findings
    first, again = sorted(
        (x for x in program.kernels if x.source == "<b>.py:1"), key=lambda x: x.recomputed
    )
    assert again == dataclasses.replace(first, recomputed=True) != first
    assert (finding.code, finding.source) == ("recomputed", "<b>.py:1")
    assert finding.share == pytest.approx(again.seconds / program.seconds)
    assert "fits only because" in finding.message
    assert f"takes {format_time(again.seconds)}" in finding.message
    assert f"recomputed to save HBM, {format_time(again.seconds)}, most at <b>.py:1" in str(made)
    assert "does not fit, although" in recomputing_report(limit=1).findings[0].message


def page_of(made):
    return html.render(made, Trace().SerializeToString())


def test_the_summary_and_the_page_show_the_top_lines_as_text():
    made = recomputing_report()
    assert str(made).splitlines()[4].endswith("and others  <b>.py:1")
    assert "64.00 MiB  float32[4096,4096]  x['<i>']" in str(made)
    page = page_of(made)
    assert "<td>&lt;b&gt;.py:1</td>" in page
    assert "<td>x[&#x27;&lt;i&gt;&#x27;]</td>" in page
    assert "<b>.py" not in page


def test_a_report_stored_without_the_lists_still_opens():
    stored = json.loads(report.to_json(recomputing_report()))
    assert podsim.Report._from_dict(stored) == recomputing_report()
    for field in ("kernels", "peak_arrays", "vmem_peak_bytes"):
        del stored["programs"][0][field]
    old = podsim.Report._from_dict(stored)
    assert (old.programs[0].kernels, old.programs[0].peak_arrays) == ([], [])
    assert "at its peak" in str(old)
    assert "<table>" not in page_of(old)
