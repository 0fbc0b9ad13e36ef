"""GPUs go through the same compiler and clock, with costs of their own."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import podsim
from chip_worker.hardware import HardwareError, Slice, generations, parse_slice
from compiling import array, mesh_of, plan
from helpers import podsim_command, write_script
from pod_controller.compiler.cost import mxu

SIZE = 9 << 29


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("a100-1", (1, 1)),
        ("H100-64", (8, 8)),
        ("b200-4096", (8, 512)),
        ("gb200-72", (72, 1)),
        ("gb200-144", (72, 2)),
        ("gb200-256", (64, 4)),
    ],
)
def test_a_count_fills_as_few_domains_as_it_can(name, topology):
    cluster = parse_slice(name)
    assert cluster.topology == topology
    assert Slice.from_json(cluster.to_json()) == cluster


@pytest.mark.parametrize("name", ["gb200-76", "gb200-8", "gb200-144", "h100-16", "v5e-8"])
def test_the_summary_tells_of_domains_that_are_not_full(name):
    summary = str(podsim.estimate(jnp.sin, array(8), slice=name))
    assert ("NVLink domains of" in summary) == (name == "gb200-76")


def test_plan_tells_of_domains_that_are_not_full():
    options = "--model", "gpt2", "--batch", 1, "--seq-len", 128, "--slice", "gb200-76"
    assert "gb200-76 is 19 NVLink domains of 4" in podsim_command("plan", *options).stderr


@pytest.mark.parametrize(
    "name", ["h100", "h100-0", "h100-12", "h100:2x4", "h100-8+wrap", "h100-80gb-8", "h100-800000"]
)
def test_a_cluster_that_nobody_builds_is_explained(name):
    with pytest.raises(HardwareError, match="GPUs go by their count, as in h100-8"):
        parse_slice(name)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [("a100", 312), ("h100", 989), ("h200", 989), ("b200", 2250), ("gb200", 2500)],
)
def test_its_geometry_gives_its_published_peak(name, teraflops):
    assert mxu.peak_flops(generations()[name]) == pytest.approx(teraflops * 1e12, rel=0.001)


@pytest.mark.parametrize(
    ("dtype", "precision", "teraflops"),
    [
        (jnp.bfloat16, None, 795),  # The best that are published.
        (jnp.float8_e4m3fn, None, 1403),
        (jnp.float32, None, 795 / 2),
        (jnp.float32, "highest", 67 * 795 / 989),
    ],
)
def test_a_large_matmul_goes_at_the_rate_of_its_type(dtype, precision, teraflops):
    x = array(4096, 4096, dtype=dtype)
    seconds = plan(lambda x, y: jnp.dot(x, y, precision=precision), x, x, slice="h100-1").seconds
    assert 2 * 4096**3 / seconds == pytest.approx(teraflops * 1e12, rel=0.12)


@pytest.mark.parametrize(("name", "speedup"), [("h100-1", 1), ("b200-1", 2)])
def test_only_blackwell_multiplies_fp4_faster_than_fp8(name, speedup):
    arrays = (array(16384, 16384, dtype=x) for x in (jnp.float8_e4m3fn, jnp.float4_e2m1fn))
    fp8, fp4 = (plan(jnp.dot, x, x, slice=name).seconds for x in arrays)
    assert fp8 / fp4 == pytest.approx(speedup, rel=0.1)


def test_its_arrays_have_no_padding_and_change_shape_for_nothing():
    def split(x):
        return jnp.tanh(x).reshape(1000, 100, 3) + 1

    on_gpu, on_tpu = (plan(split, array(1000, 300), slice=x) for x in ("h100-1", "v5e-1"))
    assert on_gpu.peak == on_gpu.traffic == 2 * 600_000 + 2  # With the 1.
    assert on_tpu.peak > on_gpu.peak


def test_a_matmul_is_a_kernel_of_its_own_but_for_a_bias():
    def layer(x, weights, bias):
        return jnp.tanh(jnp.exp(x) @ weights + bias)

    shapes = array(4096, 4096), array(4096, 4096), array(4096)
    on_gpu = plan(layer, *shapes, slice="h100-1")
    assert on_gpu.count("fusion") == 3 > plan(layer, *shapes, slice="v5e-1").count("fusion")
    assert plan(lambda x, y, z: x @ y + z, *shapes, slice="h100-1").count("fusion") == 1


def collective(function, name, **sizes):
    """Of `SIZE` bytes on each GPU, along the axis `a`."""
    mesh, spec = mesh_of(**sizes), jax.P(tuple(sizes))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return plan(mapped, array(mesh.size * SIZE // 2, mesh=mesh, spec=spec), slice=name).seconds


def total(x):
    return lax.psum(x, "a")


def exchange(x):
    return lax.all_to_all(x, "a", 0, 0, tiled=True)


def test_the_last_axis_of_a_mesh_stays_on_nvlink():
    inside, across = collective(total, "h100-64", b=8, a=8), collective(total, "h100-64", a=8, b=8)
    assert inside == collective(total, "h100-8", a=8) < across / 8


def test_collectives_beyond_a_domain_are_near_figures_that_are_not_in_the_fit():
    rates = [
        SIZE * 2 * 31 / 32 / collective(total, "b200-32", a=32),
        SIZE * 71 / 72 / collective(exchange, "gb200-72", a=72),
        SIZE * 143 / 144 / collective(exchange, "gb200-144", a=144),
    ]
    assert rates == pytest.approx([382e9, 627e9, 65e9], rel=0.2)


def test_a_tpus_flags_and_limits_do_not_hold(x64):
    flags = {"xla_tpu_scoped_vmem_limit_kib": 1}
    compiled = plan(jnp.abs, array(1 << 20, dtype="c16"), slice="h100-1", flags=flags).compiled
    assert "ignored: xla_tpu_scoped_vmem_limit_kib" in compiled.assumptions[0]


def test_no_pod_is_made_of_them():
    with pytest.raises(ValueError, match="h100-8 is of GPUs, which podsim only estimates"):
        podsim.launch("h100-8")
    with pytest.raises(ValueError, match="In place of 2 slices, give the count"):
        parse_slice("h100-8", 2)


@pytest.mark.slow
def test_a_script_is_estimated_on_them_but_not_run(tmp_path):
    script = """
        import jax, numpy as np
        mesh = jax.make_mesh((8,), ("a",))
        x = jax.device_put(np.ones((800, 3), "f4"), jax.NamedSharding(mesh, jax.P("a")))
        print(jax.devices()[0].device_kind, jax.jit(lambda x: x + 1)(x).on_device_size_in_bytes())
    """
    done = podsim_command("estimate", "--slice=h100-8", write_script(tmp_path, script))
    assert done.stdout == "NVIDIA H100 80GB HBM3 9600\n"
    for command in (["run", tmp_path / "script.py"], ["up"]):
        done = podsim_command(command[0], "--slice=h100-8", *command[1:])
        assert (done.returncode, "only estimates" in done.stderr) == (2, True)
