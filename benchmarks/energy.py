"""Compares modelled power with what is published of v3 and v4, and fits the hosts' share."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import workloads
from targets import Targets

import podsim
from chip_worker.hardware import parse_slice
from podsim._plan import footprint, training
from podsim._sdk import estimates
from podsim.models import load_config

RUNS = workloads.read_rows(Path(__file__).parent / "reference/energy.csv")
FITTED = RUNS[0]

# A slice, and the mean power of its chips in production (arXiv 2304.01433, table 4).
MEANS = {"v3": ("v3-128", 220), "v4": ("v4-128", 170)}


def watts(report):
    program = report.programs[0]
    return program.joules / program.seconds / report.slice.chips


def of_training(name):
    """The runs' own programs are not at hand, so a dense transformer's step stands for each."""
    slice_, work = parse_slice(name), training.Training(load_config("llama2-7b"), 256, 2048)
    request = work.request(slice_, training.default_mesh(work.config, slice_))
    return watts(estimates.client().estimate(request))


def of_matmuls(name):
    mesh = jax.sharding.AbstractMesh((parse_slice(name).devices,), ("all",))
    rows, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("all"), jax.P()))
    x = jax.ShapeDtypeStruct((8192 * mesh.size, 8192), jnp.bfloat16, sharding=rows)
    y = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16, sharding=whole)
    return watts(podsim.estimate(jnp.dot, x, y, slice=name))


def mwh(run, chip_watts):
    slice_, seconds = parse_slice(MEANS[run["generation"]][0]), 86400 * float(run["days"])
    joules = chip_watts * slice_.chips * seconds
    own = footprint.footprint(slice_, joules, seconds, float(run["pue"]), 0).mwh
    return own * int(run["chips"]) / slice_.chips


def main():
    targets, busy = Targets(), {}
    for generation, (name, mean) in MEANS.items():
        busy[generation] = of_training(name)
        for work, drawn in (("training", busy[generation]), ("matmuls", of_matmuls(name))):
            error = 100 * abs(drawn / mean - 1)
            targets.check(f"{generation}, {work}", error, 15, "%", f"{drawn:.0f} W against {mean}")
    chip = parse_slice(MEANS[FITTED["generation"]][0]).chip
    fitted = chip.chips_per_host * (float(FITTED["watts"]) - busy[chip.generation])
    print(f"{FITTED['run']} gives {fitted:.0f} W a host, and chips.toml has {chip.host_watts}.")
    for run in RUNS[1:]:
        found = mwh(run, busy[run["generation"]])
        error = 100 * abs(found / float(run["mwh"]) - 1)
        targets.check(run["run"], error, 20, "%", f"{found:.1f} MWh against {run['mwh']}")
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
