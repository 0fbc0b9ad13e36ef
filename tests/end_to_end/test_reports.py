"""Reports from real runs and from estimates, and that they agree."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import make_mesh, normal, podsim_command, put, write_script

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
    assert estimated.stderr.count("is zero") == 1
    assert all("jit_step" in each.stderr and "modelled" in each.stderr for each in (ran, estimated))


@pytest.mark.parametrize("steps", [1, 4])
def test_max_steps_stops_an_endless_script(tmp_path, steps):
    arguments = "--slice", "v5p-8", "--max-steps", steps, write_script(tmp_path, TRAINING), 10**9
    result, report = report_of(tmp_path, "estimate", *arguments)
    assert (result.stdout, report["programs"][0]["executions"]) == ("0.0\n" * steps, steps)


def test_max_steps_follows_state_through_copies_and_other_programs(tmp_path):
    script = """
        import jax, jax.numpy as jnp
        weights, gradient = jnp.ones((8, 8)), jax.jit(jax.grad(lambda w: (w @ w).sum()))
        for step in range(20):
            weights = jax.device_put(weights - gradient(weights), jax.devices()[0], may_alias=False)
            print(step)
        """
    arguments = "--slice", "v5e-4", "--max-steps", 3, write_script(tmp_path, script)
    assert report_of(tmp_path, "estimate", *arguments)[0].stdout.split() == ["0", "1", "2"]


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
    assert "DOES NOT FIT, by 16.00 GiB" in result.stderr
    assert "create arrays sharded" in report["findings"][0]["message"]
    assert all(
        program["fits"] for program in report_of(tmp_path, *arguments, "early")[1]["programs"]
    )


def test_a_report_that_cannot_be_written_is_refused_first(tmp_path):
    for name in ("missing/report.json", "report.txt"):
        result = podsim_command(
            "estimate", "--slice", "v5e-1", "--report", tmp_path / name, __file__
        )
        assert (result.returncode, name in result.stderr) == (2, True)


def reported(pod, name):
    return next(each for each in pod._client.report().programs if each.name == f"jit_{name}")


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


def test_running_out_of_hbm_lists_the_largest_arrays(small_pod):
    resident = jax.jit(lambda: jnp.ones((2048, 4096)))()
    with pytest.raises(jax.errors.JaxRuntimeError) as error:
        jax.jit(lambda x: jnp.outer(x, x))(np.ones(3000, np.float32))
    lines = str(error.value).splitlines()
    assert lines[1].startswith(f"  35.16 MiB  float32[3000,3000]  from {__file__}:")
    assert lines[2].startswith(f"  32.00 MiB  float32[2048,4096]  from {__file__}:")
    assert resident.shape == (2048, 4096)
