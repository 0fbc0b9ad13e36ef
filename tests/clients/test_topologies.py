"""Compiling ahead of time, for a slice that the script names."""

import json

import pytest

from helpers import podsim_command, write_script

SCRIPT = """
    import sys, jax, numpy as np
    from jax.experimental import topologies

    devices = topologies.get_topology_desc(sys.argv[1], "tpu", num_slices=int(sys.argv[2])).devices
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "x"), jax.P("x"))
    x = jax.ShapeDtypeStruct((int(sys.argv[3]), 1024), "f4", sharding=rows)
    compiled = jax.jit(lambda x: x.T @ x).lower(x).compile()
    sizes = compiled.memory_analysis()
    print(len(devices), devices[0].device_kind, sizes.argument_size_in_bytes)
"""


def compile_for(folder, *arguments, slice="v5e-16"):
    options = "--slice", slice, "--report", folder / "r.json"
    return podsim_command("estimate", *options, write_script(folder, SCRIPT), *arguments)


def test_the_estimates_own_slice_is_in_its_report(tmp_path):
    result = compile_for(tmp_path, "v5e:4x4", 1, 8192)
    assert (result.returncode, result.stdout) == (0, f"16 TPU v5 lite {512 * 4096}\n")
    (program,) = json.loads((tmp_path / "r.json").read_text())["programs"]
    assert program["executions"] == 0
    assert "this would only compile" in result.stderr


def test_a_generation_may_go_by_its_devices_kind_as_in_maxtext(tmp_path):
    result = compile_for(tmp_path, "v5:2x2x1", 1, 8192, slice="v5p-8")
    assert (result.returncode, result.stdout) == (0, f"4 TPU v5 {2048 * 4096}\n")


@pytest.mark.slow
def test_any_other_slice_gets_a_summary_and_refuses_what_does_not_fit(tmp_path):
    result = compile_for(tmp_path, "v5p:4x4x4", 2, 8192)
    assert (result.returncode, result.stdout) == (0, f"128 TPU v5 {64 * 4096}\n")
    assert "all_reduce over" in result.stderr
    assert "IFRT proxy" not in result.stderr
    result = compile_for(tmp_path, "v6e:2x2", 1, 1 << 26)
    assert (result.returncode, "RESOURCE_EXHAUSTED" in result.stderr) == (1, True)
