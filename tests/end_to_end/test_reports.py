"""Reports from real runs and from estimates, and that they agree."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import make_mesh, normal, podsim_command, put, reported, write_script

TRAINING = """
import sys
import jax, jax.numpy as jnp, numpy as np
mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
spread = jax.NamedSharding(mesh, jax.P(None, "data", "model"))

@jax.jit(out_shardings=(spread, None), donate_argnums=0)
def step(weights, x):
    def loss(weights):
        return jax.lax.scan(lambda y, w: (jnp.tanh(y @ w), None), x, weights)[0].mean()
    value, gradient = jax.value_and_grad(loss)(weights)
    return weights - gradient, value

weights = jax.device_put(np.ones((3, 256, 256), "f4"), spread)
x = jax.device_put(np.ones((512, 256), "f4"), jax.NamedSharding(mesh, jax.P("data")))
for _ in range(int(sys.argv[1])):
    weights, loss = step(weights, x)
    print(float(loss))
"""


def report_of(tmp_path, command, *arguments, status=0):
    result = podsim_command(command, "--report", tmp_path / "report.json", *arguments)
    assert result.returncode == status, result.stderr
    return result, json.loads((tmp_path / "report.json").read_text())


@pytest.mark.slow
def test_a_run_reports_what_its_estimate_does(tmp_path):
    arguments = "--slice", "v5e-4", write_script(tmp_path, TRAINING), 3
    ran, real = report_of(tmp_path, "run", *arguments)
    estimated, predicted = report_of(tmp_path, "estimate", *arguments)
    assert real == predicted
    assert (real["programs"][0]["name"], real["programs"][0]["executions"]) == ("jit_step", 3)
    assert (ran.stdout.split()[0], estimated.stdout) == ("1.0", "0.0\n" * 3)
    assert estimated.stderr.count("reads it as zero") == 2  # At once, and under the summary.
    assert all("jit_step" in each.stderr and "modelled" in each.stderr for each in (ran, estimated))


@pytest.mark.parametrize("steps", [1, 4])
def test_max_steps_stops_an_endless_script(tmp_path, steps):
    arguments = "--slice", "v5p-8", "--max-steps", steps, write_script(tmp_path, TRAINING), 10**9
    result, report = report_of(tmp_path, "estimate", *arguments)
    assert (result.stdout, report["programs"][0]["executions"]) == ("0.0\n" * steps, steps)


@pytest.mark.slow
def test_max_steps_follows_state_through_copies_and_other_programs(tmp_path):
    script = """
        import jax, jax.numpy as jnp
        weights, gradient = jnp.ones((8, 8)), jax.jit(jax.grad(lambda w: (w @ w).sum()))
        for layer in range(6):  # As in a model's `init`. These are no steps.
            weights = jnp.linalg.matrix_power(jnp.einsum("ij,jk", weights @ weights, weights), 2)
        for step in range(20):
            weights = jax.device_put(weights - gradient(weights), jax.devices()[0], may_alias=False)
            print(step)
        """
    arguments = "--slice", "v5e-4", "--max-steps", 3, write_script(tmp_path, script)
    assert report_of(tmp_path, "estimate", *arguments)[0].stdout.split() == ["0", "1", "2"]


@pytest.mark.slow
def test_an_array_made_whole_and_sharded_later_does_not_fit(tmp_path):
    script = """
        import sys, jax, jax.numpy as jnp
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P("a"))
        if sys.argv[1] == "late":
            x = jax.device_put(jnp.zeros((1 << 16, 1 << 17)), rows)
        else:
            x = jax.jit(lambda: jnp.zeros((1 << 16, 1 << 17)), out_shardings=rows)()
        print(x.sharding == rows)
        """
    arguments = "estimate", "--slice", "v5e-8", write_script(tmp_path, script)
    result, report = report_of(tmp_path, *arguments, "late", status=3)
    assert result.stdout == "True\n"
    assert "DOES NOT FIT, by 16.25 GiB" in result.stderr
    assert "create arrays sharded" in report["findings"][0]["message"]
    assert all(
        program["fits"] for program in report_of(tmp_path, *arguments, "early")[1]["programs"]
    )


def test_a_script_that_only_compiles_learns_whether_its_program_fits(tmp_path):
    script = """
        import jax
        jax.jit(lambda x: x @ x).lower(jax.ShapeDtypeStruct((1 << 17, 1 << 17), "f4")).compile()
        """
    page = tmp_path / "report.html"
    arguments = "--slice", "v5e-1", "--report", page, write_script(tmp_path, script)
    result, report = report_of(tmp_path, "estimate", *arguments, status=3)
    assert [(x["executions"], x["fits"]) for x in report["programs"]] == [(0, False)]
    assert "DOES NOT FIT" in result.stderr
    assert "hbm-overflow" in page.read_text()


SMALL_AND_LARGE = """
import json, jax, jax.numpy as jnp, numpy as np
from jax import lax
weights = [jax.random.normal(jax.random.key(seed), (1024, 1024)) for seed in range(4)]
x, turns, rate, noise = jnp.ones((8, 1024)), jnp.array(50), jnp.array(0.1), weights[0].mean()
product = lambda x: x @ weights[0]

@jax.jit
def frozen(x, count):
    for each in weights:
        x = x @ each
    return x, count + 1

def by_constants(x):
    return lax.cond(rate > 0, lambda: by_argument(x, turns), lambda: x)

def by_argument(x, count):
    return lax.fori_loop(0, count, lambda _, x: product(x), x)

def by_noise(x):
    return lax.cond(noise > 0, lambda: product(x), lambda: x)

count = jnp.int32(0)
for _ in range(3):
    x, count = frozen(x, count)
jax.jit(by_constants)(x), jax.jit(by_argument)(x, count), jax.jit(by_noise)(x)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P("a"))
print(json.dumps({
    "count": int(count),
    "sharded": jnp.cumsum(jax.device_put(np.arange(16), rows)).tolist(),
    "key": jax.random.key_data(jax.random.split(jax.random.key(7))).tolist(),
    "unknown": "large" if x.sum() > 0 else "zero",
    "devices": [device.id for device in jax.devices()],
}))
"""


@pytest.mark.slow
def test_an_estimate_knows_small_values_and_says_where_it_lacks_one(tmp_path):
    script = write_script(tmp_path, SMALL_AND_LARGE)
    result, report = report_of(tmp_path, "estimate", "--slice", "v5e-16", script)
    with jax.default_device(jax.devices("cpu")[0]):
        key = jax.random.key_data(jax.random.split(jax.random.key(7))).tolist()
    assert json.loads(result.stdout) == {
        "count": 3,
        "sharded": np.arange(16).cumsum().tolist(),
        "key": key,
        "unknown": "zero",
        "devices": [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15],
    }
    programs = {each["name"].removeprefix("jit_"): each for each in report["programs"]}
    assert not any("podsim" in name for name in programs)
    for name, products, assumed in (("constants", 50, 0), ("argument", 3, 0), ("noise", 1, 1)):
        program = programs[f"by_{name}"]
        assert program["flops"] == products * 2 * 8 * 1024**2
        assert len(program["assumptions"]) == assumed
    assert min(programs["frozen"][x] for x in ("peak_hbm_bytes", "hbm_traffic_bytes")) > 16 << 20
    assert f"The branch at {script}:21 depends on unknown data" in result.stderr
    assert f"reads back bool[] at {script}:32, which is unknown" in result.stderr


UNKNOWN_BOUNDS = """
import jax, jax.numpy as jnp, numpy as np
x = jnp.ones((1024, 1024))
bounds, mask = x[0, :2].astype(int), x[0, :2] > 0
repeat = lambda x, turns: jax.lax.fori_loop(0, turns, lambda _, x: x @ x, x)

def by_bounds(x):
    return repeat(x, bounds[0])

def by_mask(x):
    return repeat(x, mask.sum())

jax.jit(by_bounds)(x), jax.jit(by_mask)(x)
while float(x.sum()) > 0.1:
    x = x / 2
for _ in range(np.asarray(bounds)[0]):
    x = x @ x
"""


def test_unknown_integers_are_never_taken_for_zeros_without_a_word(tmp_path):
    script = write_script(tmp_path, UNKNOWN_BOUNDS)
    result, report = report_of(tmp_path, "estimate", "--slice", "v5e-1", script)
    loops = [each for each in report["programs"] if each["name"].startswith("jit_by_")]
    assert [(x["flops"], len(x["assumptions"])) for x in loops] == [(2 * 1024**3, 1)] * 2
    summary = result.stderr.partition("On a real")[2]
    assert f"[2] at {script}:4, which is unknown" in summary
    assert "assumed in any loop or branch of its own" in summary


def test_a_report_that_cannot_be_written_is_refused_first(tmp_path):
    for name in ("missing/report.json", "report.txt"):
        result = podsim_command(
            "estimate", "--slice", "v5e-1", "--report", tmp_path / name, __file__
        )
        assert (result.returncode, name in result.stderr) == (2, True)


def test_a_run_costs_the_branches_and_turns_that_it_took(pod):
    @jax.jit
    def until_large(x):
        grow = lambda y: lax.cond(y[0, 0] < 4, lambda: 2 * y, lambda: y @ (2 * jnp.eye(8)))  # noqa: E731
        return lax.while_loop(lambda y: y[0, 0] < 100, grow, x)

    assert float(until_large(np.ones((8, 8), np.float32))[0, 0]) == 128
    program = reported(pod, "until_large")
    assert (program.flops, program.assumptions) == (5 * 2 * 8**3, [])


def test_jax_s_own_analyses_answer_from_the_report(pod):
    @jax.jit
    def gram(x):
        return x.T @ x

    x = put(normal(1024, 256), make_mesh(a=8), "a")
    compiled = gram.lower(x).compile()
    compiled(x).block_until_ready()
    program, cost, memory = (
        reported(pod, "gram"),
        compiled.cost_analysis(),
        compiled.memory_analysis(),
    )
    assert (cost["flops"], cost["bytes accessed"]) == (program.flops, program.hbm_traffic_bytes)
    assert cost["optimal_seconds"] == pytest.approx(program.seconds)
    assert memory.argument_size_in_bytes == program.argument_bytes == 128 * 256 * 4
    assert memory.peak_memory_in_bytes == program.peak_hbm_bytes


def test_the_memory_analysis_has_what_is_offloaded(pod):
    def round_trip(x):
        kept = jax.device_put(jnp.sin(x), jax.memory.Space.Host)
        return jax.device_put(kept, jax.memory.Space.Device) @ (x @ x)

    memory = jax.jit(round_trip).lower(normal(256, 256)).compile().memory_analysis()
    assert (memory.host_temp_size_in_bytes, memory.host_output_size_in_bytes) == (256 * 256 * 4, 0)


def test_running_out_of_hbm_lists_the_largest_arrays(small_pod):
    resident = jax.jit(lambda: jnp.ones((2048, 4096)))()
    with pytest.raises(jax.errors.JaxRuntimeError) as error:
        jax.jit(lambda x: jnp.outer(x, x))(np.ones(3000, np.float32))
    lines = str(error.value).splitlines()
    assert lines[1].startswith(f"  35.16 MiB  float32[3000,3000]  from {__file__}:")
    assert lines[2].startswith(f"  32.00 MiB  float32[2048,4096]  from {__file__}:")
    assert resident.shape == (2048, 4096)
