"""Energy in reports and in plans."""

import json
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import podsim
from chip_worker.hardware import parse_slice
from compiling import array, mesh_of
from helpers import ROOT, podsim_command
from podsim._plan import maxtext

PLAN = ["plan", "--model=gpt2", "--batch=64", "--seq-len=512", "--tokens=1T"]


def watts(report):
    return report.programs[0].joules / report.programs[0].seconds / report.slice.chips


@pytest.mark.parametrize(("name", "mean"), [("v3-2", 220), ("v4:1x1x1", 170)])
def test_a_busy_chip_draws_about_its_published_mean(name, mean):
    mesh = mesh_of(all=2 if name == "v3-2" else 1)
    x, y = array(8192, 4096, mesh=mesh, spec=["all"]), array(4096, 4096, mesh=mesh)
    report = podsim.estimate(jnp.dot, x, y, slice=name)
    assert watts(report) == pytest.approx(mean, rel=0.15)
    assert (report.slice.power, "assumed" in str(report)) == ("published", False)


def test_each_part_of_the_energy_follows_its_own_figure(tmp_path):
    mesh = mesh_of(all=4)
    x, y = (
        array(4096, 4096, mesh=mesh, spec=[None, "all"]),
        array(4096, 512, mesh=mesh, spec=["all"]),
    )
    names = ["idle_watts", "core_watts", "flop_picojoules", "vector_picojoules"]
    names += ["hbm_picojoules", "link_picojoules"]

    def only(figure):
        (tmp_path / "chip.toml").write_text("\n".join(f"{x} = {int(x == figure)}" for x in names))
        return podsim.estimate(jnp.dot, x, y, slice="v5e-4", chip=tmp_path / "chip.toml").programs[
            0
        ]

    program = only("idle_watts")
    expected = {
        "idle_watts": 4 * program.seconds,
        "core_watts": 4 * (program.seconds - program.exposed_comm_seconds),
        "flop_picojoules": 2 * 4096 * 4096 * 512e-12,
        "hbm_picojoules": 4 * program.hbm_traffic_bytes * 1e-12,
        "link_picojoules": sum(link.bytes for link in program.links) * 1e-12,
    }
    assert {name: only(name).joules for name in expected} == pytest.approx(expected)


def test_chips_that_a_program_leaves_out_still_idle():
    alone, among_eight = (
        podsim.estimate(jax.nn.relu, array(8192, 8192), slice=x) for x in ("v5e-1", "v5e-8")
    )
    assert 8 * watts(among_eight) == pytest.approx(watts(alone) + 7 * 35)
    assert "v5e's power is assumed" in str(alone)


@pytest.mark.slow
def test_a_plan_adds_the_hosts_the_building_and_the_grid():
    done = podsim_command(*PLAN, "--slice=v6e-4", "--grid=us-west1", "--pue=1.5", "--json")
    row = json.loads(done.stdout)[0]
    joules = row["joules"] + 949 / 2 * row["seconds"]  # Half of a host.
    assert row["mwh"] == pytest.approx(1.5 * joules * 1e12 / (64 * 512) / 3.6e9)
    assert (row["tonnes_co2e"], row["power"]) == (pytest.approx(row["mwh"] * 0.079), "assumed")


@pytest.mark.slow
def test_one_table_ranks_tpus_and_gpus_and_says_what_it_assumes():
    slices = ["--slice=v4:1x1x1", "--slice=h100-1", "--slice=b200-1"]
    lines = podsim_command(*PLAN, *slices, "--price=h100=3.99").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["b200-1", "h100-1", "v4:1x1x1"]
    assert "b200 14.24 (AWS, 2026-09); h100 3.99 (--price); v4 3.22 (Google Cloud, 20" in lines[4]
    assert "413 g a kWh (--grid us-central1)" in lines[5]
    assert lines[5].endswith("The power of b200, h100 is assumed.")
    assert "hardware=gpu attention=cudnn_flash_te" in lines[-1]


def test_maxtext_is_given_the_domains_of_gpus_as_slices():
    mesh = {"data": 2, "fsdp": 16, "tensor": 2}
    axes = maxtext._axes(types.SimpleNamespace(mesh=mesh), parse_slice("h100-64"))
    assert axes == {"dcn_data": 2, "dcn_fsdp": 4, "ici_fsdp": 4, "ici_tensor": 2}


@pytest.mark.parametrize(
    ("option", "complaint"),
    [("--grid=mars", "us-central1"), ("--grid=-5", "grams"), ("--pue=0.9", "from 1 to 10")],
)
def test_a_bad_grid_or_overhead_is_explained(option, complaint):
    done = podsim_command(*PLAN, option)
    assert (done.returncode, complaint in done.stderr) == (2, True)


@pytest.mark.slow
def test_one_whole_run_predicts_the_others():
    output = subprocess.check_output([sys.executable, ROOT / "benchmarks/energy.py"], text=True)
    assert output.count(": met") == 9
    assert "gives 483 W a host, and chips.toml has 483" in output
