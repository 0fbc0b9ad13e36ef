"""Kernels as users meet them: through JAX's client, on a pod's own processes, and in estimates."""

import functools
import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.errors import JaxRuntimeError
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import all_gather, splash_attention
from jax.sharding import AbstractMesh, NamedSharding

import library_kernels
import podsim
from helpers import (
    ROOT,
    assert_close,
    make_mesh,
    normal,
    per_device,
    podsim_command,
    put,
    reported,
    run_on,
    traffic_of,
    write_script,
)
from running_kernels import line_of


@pytest.mark.parametrize("make", library_kernels.CASES)
def test_a_librarys_kernel_matches_jax_numpy(pod, make):
    case = make()
    results = run_on("tpu", case.kernel, *case.arguments)
    library_kernels.assert_near(results, run_on("cpu", case.reference, *case.arguments))


def test_jaxs_ring_all_gather_crosses_the_links_that_the_report_counts(pod):
    mesh, x = make_mesh(x=8), normal(8 * 16, 128)
    rows = put(x, mesh, "x")

    @jax.jit
    def ring_gather(rows):
        return all_gather.all_gather(rows, mesh=mesh, axis_name="x")

    sent = traffic_of(pod, lambda: ring_gather(rows))
    assert_close(ring_gather(rows), x, 0)
    links = reported(pod, "ring_gather").links
    modelled = {(link.chip, link.neighbour): link.bytes for link in links}
    assert {link: size for link, size in sent.items() if size} == modelled
    assert sum(modelled.values()) >= 8 * 7 * x.nbytes // 8


def copy(x, **options):
    def kernel(x, result):
        result[...] = x[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)


@pytest.mark.parametrize("interpret", [True, pltpu.InterpretParams()], ids=["plain", "tpu"])
def test_a_kernel_may_still_be_interpreted_by_jax(pod, interpret):
    x = normal(8, 128)
    assert_close(jax.jit(functools.partial(copy, interpret=interpret))(x), x, 0)


def test_devices_that_all_wait_for_a_signal_are_told_where(pod):
    def kernel(x, result, never):
        pl.semaphore_wait(never)  # stuck
        pl.semaphore_signal(never, device_id={"x": (lax.axis_index("x") + 1) % 8})

    def stuck(x):
        return pl.pallas_call(kernel, x, scratch_shapes=[pltpu.SemaphoreType.REGULAR])(x)

    with pytest.raises(JaxRuntimeError, match=line_of(kernel, "stuck")):
        per_device(stuck, make_mesh(x=8))(normal(64, 128)).block_until_ready()
    assert float(jnp.ones(3).sum()) == 3


@pytest.mark.slow
def test_a_run_is_timed_by_its_data_and_an_estimate_says_what_it_assumed(pod):
    case = library_kernels.paged()
    *others, lengths, tables = case.arguments

    def run(length):
        def attend(*arguments):
            return case.kernel(*arguments)

        attend.__name__ = f"attend_to_{length}"
        jax.jit(attend)(*others, np.full_like(lengths, length), tables).block_until_ready()
        return reported(pod, attend.__name__)

    short, full = run(32), run(128)
    assert full.flops == pytest.approx(4 * short.flops, rel=0.01)
    assert full.seconds > 2 * short.seconds
    assert short.assumptions == []

    def estimate(lengths):
        return podsim.estimate(case.kernel, *others, lengths, tables, slice="v5e-8").programs[0]

    known = estimate(np.full_like(lengths, 32))
    assert (known.seconds, known.assumptions) == (pytest.approx(short.seconds), [])
    unknown = estimate(jax.ShapeDtypeStruct(lengths.shape, lengths.dtype))
    assert unknown.seconds == pytest.approx(full.seconds)
    assert "paged_attention" in unknown.assumptions[0]


LARGE = jax.ShapeDtypeStruct((2560, 1024), np.float32)  # 10 MiB, of v5e's 16.


def test_an_estimate_finds_a_kernel_over_its_vmem_limit():
    report = podsim.estimate(copy, LARGE, slice="v5e-1")
    (program,), (finding,) = report.programs, report.findings
    assert (program.fits, finding.code) == (False, "vmem-overflow")
    assert "test_on_a_pod.py" in finding.message
    assert max(kernel.vmem_bytes for kernel in program.kernels) == 20 * 2**20


def test_a_run_refuses_it_until_the_flag_raises_the_limit(pod, monkeypatch):
    x = normal(*LARGE.shape)
    with pytest.raises(JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*20.*16.*vmem_limit_bytes"):
        jax.jit(lambda x: copy(x))(x)
    flag = "xla_tpu_scoped_vmem_limit_kib"
    assert_close(jax.jit(lambda x: copy(x), compiler_options={flag: 32768})(x), x, 0)
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{flag}=32768")
    assert_close(jax.jit(lambda x: copy(x))(x), x, 0)


@pytest.mark.parametrize(
    ("slice", "kind", "generation"),
    [("v5e-4", "TPU v5 lite", 5), ("v6e-4", "TPU v6 lite", 6), ("tpu7x-8", "TPU7x", 7)],
)
def test_an_estimate_tells_jax_which_chip_it_lowers_for(slice, kind, generation):
    seen = []

    def ask(x):
        device = jax.extend.backend.get_default_device()
        seen.append((jax.default_backend(), device.device_kind, pltpu.get_tpu_info().generation))
        return x

    mesh = AbstractMesh((4,), ("x",))
    x = jax.ShapeDtypeStruct((8,), np.float32, sharding=NamedSharding(mesh, jax.P("x")))
    inside = jax.shard_map(ask, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    podsim.estimate(lambda x: inside(ask(x)), x, slice=slice)
    assert seen == [("tpu", kind, generation)] * 2


@pytest.mark.slow
def test_a_script_keeps_the_mask_that_it_closes_over(tmp_path):
    script = """
        import jax, jax.numpy as jnp
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        mask = splash.MultiHeadMask([splash.CausalMask((8192, 8192))] * 4)
        kernel = splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1)

        @jax.jit
        def layers(x):
            return jax.lax.fori_loop(0, 3, lambda _, x: kernel(x, x, x), x)

        layers(jnp.ones((4, 8192, 128), "bfloat16")).block_until_ready()
    """
    report = tmp_path / "report.json"
    options = "--slice", "v5e-1", "--report", report
    result = podsim_command("estimate", *options, write_script(tmp_path, script))
    assert result.returncode == 0, result.stderr
    program = json.loads(report.read_text())["programs"][0]
    blocks = 64 * 65 // 2  # The triangle.
    assert program["flops"] == 3 * 4 * blocks * 4 * 128**3
    assert program["assumptions"] == []


@pytest.mark.slow
def test_a_job_trains_through_a_kernel(service):
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((128, 128))] * 8)
    x = library_kernels.operand(1, 128, 128)

    def step(attend, weights, batch):
        def loss(weights):
            mixed = (batch @ weights).astype(jnp.bfloat16)
            return jnp.square(attend(mixed, mixed, mixed) - batch).astype(jnp.float32).mean()

        value, gradient = jax.value_and_grad(loss)(weights)
        return weights - 10 * gradient, {"loss": value}

    def through_kernel(weights, batch):
        return step(splash_attention.make_splash_mha_single_device(mask), weights, batch)

    weights = 0.1 * normal(128, 128)
    job = service.submit(through_kernel, weights, np.repeat(x, 8, 0), steps=3, batch_size=8)
    for _ in range(3):
        weights, _ = run_on("cpu", functools.partial(step, library_kernels.causal), weights, x)
    library_kernels.assert_near(job.result(), weights)


@pytest.mark.slow
def test_the_example_finds_blocks_that_fit_and_give_the_product():
    output = subprocess.check_output([sys.executable, ROOT / "examples/tune_kernel.py"], text=True)
    assert "does not fit" in output
    assert re.search(r"The best is side=1024, .* it is 0\.\d\d% off", output)
