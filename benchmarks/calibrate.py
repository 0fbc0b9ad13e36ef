"""Fits the hardware's constants to the tables in `reference/`, and says how far to trust them.

A constant marked `fitted` is one generation's own, and those marked `pooled` are one value for all
that share it. One that is `assumed` follows the generation that it names. A TPU's training steps
are never in the fit. Nor are the rows of programs.csv, except those of attention, which are all
that is known of a v5p's HBM. The GPUs' fit has their collectives and their dense training steps.
"""

import argparse
import collections
import dataclasses
import multiprocessing
import re
import sys
import tomllib
from concurrent import futures
from importlib import resources

import numpy as np
import workloads
from scipy import optimize

from chip_worker.hardware import Slice
from chip_worker.ir import encoding, layouts
from pod_controller.compiler import pipeline, worker
from pod_controller.compiler.process import MOST_PROGRAMS
from pod_controller.compiler.timing.timing import Timer

CHIPS = resources.files("chip_worker.hardware") / "chips.toml"
GPUS = resources.files("chip_worker.hardware") / "gpus.toml"

# The least, typical and greatest plausible values.
PLAUSIBLE = {
    "weight_rows_per_cycle": (1, 2, 8),
    "mxu_share": (0.7, 0.9, 1),
    "mxu_microseconds": (0.02, 0.2, 2),
    "hbm_read_share": (0.6, 0.9, 0.95),  # DRAM loses some time to being refreshed.
    "hbm_write_share": (0.5, 0.85, 0.95),
    "dma_microseconds": (0.1, 0.45, 3),
    "reduction_microseconds": (0.05, 0.4, 3),
    "dma_block_mib": (0.5, 3, 32),
    "relayout_cycles": (1, 10, 50),
    "exchange_slots": (1, 3, 20),
    "index_nanoseconds": (1, 5, 30),
    "link_share": (0.5, 0.9, 1),
    "collective_microseconds": (0.5, 4, 20),
    "relay_microseconds": (0.5, 4, 20),
    "dcn_microseconds": (10, 300, 3000),
}
PLAUSIBLE_FOR_GPUS = {
    "power_share": (0.6, 0.9, 1),
    "link_share": (0.5, 0.75, 1),
    "switch_sum_share": (0.5, 0.75, 1),
    "dcn_share": (0.5, 0.85, 1),
    "eager_share": (0.3, 0.6, 0.95),
    "collective_microseconds": (1, 7, 20),
    "hop_microseconds": (0.1, 0.7, 3),
    "dcn_microseconds": (3, 30, 300),
    "bulk_latency_factor": (1, 5, 20),
}

NOISE = 0.02  # Between reruns on one machine.
SMALL = 0.004  # A larger error counts by its size and not its square, so an outlier moves little.
PULL = 0.015  # Toward typical values, so that a constant does not chase noise.
BEARING = (
    0.05  # A row bears on a constant if its time moves by this share of the constant's change.
)
FEWEST_ROWS = 2
STEP = 0.01  # In a constant's logarithm, to measure slopes.
ROUNDS = 12


@dataclasses.dataclass(frozen=True)
class Constant:
    name: str
    owner: str  # A generation, or the source that several of them share.
    users: tuple[str, ...]  # The generations that have this value.


def read_constants(file, sources):
    tables = tomllib.loads(file.read_text())
    del tables["sources"]
    users = collections.defaultdict(list)
    for generation, table in tables.items():
        for name in table:
            origin = generation
            while tables[origin][name].get("assumed", origin) != origin:
                origin = tables[origin][name]["assumed"]
            if (source := tables[origin][name].get("source")) in sources:
                users[name, origin if source == "fitted" else source].append(generation)
    return [Constant(*key, tuple(each)) for key, each in sorted(users.items())]


def write_constants(file, constants, values):
    text = file.read_text()
    for constant, value in zip(constants, values, strict=True):
        for generation in constant.users:
            entry = rf"(?ms)(^\[{generation}\]$.*?^{constant.name} = {{ value = )[^,]+"
            text = re.sub(entry, rf"\g<1>{float(f'{value:.3g}'):g}", text, count=1)
    file.write_text(text)


@dataclasses.dataclass
class Row:
    """A measurement, with its programs compiled once. Only their timing follows the constants."""

    fields: dict
    slice: Slice
    host_seconds: float
    plans: list  # Each after its weight and its `Compiled`.
    excused: float = 0  # The part of its error that is not for this fit to mend.

    def error(self, chip):
        """The logarithm of the predicted time over the measured one."""
        slice_, seconds = dataclasses.replace(self.slice, chip=chip), self.host_seconds
        for weight, compiled, plan in self.plans:
            is_sustained = compiled.power_share == self.slice.chip.power_share
            share = chip.power_share if is_sustained else compiled.power_share
            with layouts.tiling_of(slice_):
                seconds += weight * Timer(pipeline.target_of(compiled, slice_, share)).seconds(plan)
        unit = workloads.unit_of(self.fields)
        return np.log(seconds / unit / workloads.measured(self.fields)) - self.excused


def compile_row(fields):
    try:
        work = workloads.workload(fields)
    except workloads.NotModelledError:
        return None
    plans = [(weight, worker.compile_program(request)) for weight, request in work.programs]
    return fields, work.slice.to_json(), work.host_seconds, plans


def compile_rows(table):
    # One process can partition only so many programs, and a row has up to two.
    compiled, most = [], MOST_PROGRAMS // 2
    for start in range(0, len(table), most):
        with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            compiled += filter(None, pool.map(compile_row, table[start : start + most]))
    return [
        Row(
            fields,
            Slice.from_json(where),
            host_seconds,
            [(weight, each, encoding.decode(each.program)) for weight, each in plans],
        )
        for fields, where, host_seconds, plans in compiled
    ]


def growth_rows(steps):
    """Steps on several slices. What the same run's error is on one slice is excused."""

    def run_of(fields):
        return fields["gen"], fields["topology"], fields["model"]

    grown = {run_of(fields) for fields in steps if fields["slices"] != "1"}
    rows = compile_rows([fields for fields in steps if run_of(fields) in grown])
    alone = {run_of(x.fields): x.error(x.slice.chip) for x in rows if x.slice.num_slices == 1}
    return [
        dataclasses.replace(row, excused=alone[run_of(row.fields)])
        for row in rows
        if row.slice.num_slices > 1
    ]


class Fit:
    """Reweighted least squares, in the logarithms of the constants and of the times."""

    def __init__(self, constants, rows, plausible=PLAUSIBLE):
        self.constants, self.rows = constants, rows
        self.least, self.typical, self.most = np.log([plausible[x.name] for x in constants]).T
        names = [workloads.set_of(row.fields) for row in rows]
        self.sets = {name: np.array([name == each for each in names]) for name in names}
        # The rows of a set share their faults, so a set counts as the square root of its size.
        # A row whose conditions are in doubt counts for less.
        doubts = np.log([float(row.fields.get("within") or 1) for row in rows])
        self.weights = sum(x / np.sqrt(x.sum()) for x in self.sets.values()) / (1 + 10 * doubts)

    def errors(self, point, wanted=None):
        figures = collections.defaultdict(dict)
        for constant, value in zip(self.constants, np.exp(point), strict=True):
            for name in constant.users:
                figures[name][constant.name] = value
        errors = np.zeros(len(self.rows))
        for at in range(len(self.rows)) if wanted is None else np.flatnonzero(wanted):
            chip = self.rows[at].slice.chip
            errors[at] = self.rows[at].error(dataclasses.replace(chip, **figures[chip.generation]))
        return errors

    def slopes(self, point, errors):
        """A row has one generation, so all constants of one name can be moved at once."""
        slopes = np.zeros((len(self.rows), len(self.constants)))
        of_rows = [row.slice.chip.generation for row in self.rows]
        for name in {constant.name for constant in self.constants}:
            moved = np.array([constant.name == name for constant in self.constants])
            change = (self.errors(point + STEP * moved) - errors) / STEP
            for at in np.flatnonzero(moved):
                slopes[:, at] = change * np.isin(of_rows, self.constants[at].users)
        return slopes

    def loss(self, point, errors):
        sizes = np.hypot(np.expm1(errors), SMALL)
        return self.weights @ sizes + PULL * np.sum((point - self.typical) ** 2) / 2

    def best_nearby(self, point, errors, slopes, weights):
        """The least loss if the errors moved along straight lines."""
        step, pull = np.zeros(len(point)), np.sqrt(PULL)
        for _ in range(30):
            scale = np.sqrt(weights / np.hypot(np.expm1(errors + slopes @ step), SMALL))
            step = optimize.lsq_linear(
                np.vstack([(scale * np.exp(errors))[:, None] * slopes, pull * np.eye(len(point))]),
                np.concatenate([-scale * np.expm1(errors), pull * (self.typical - point)]),
                bounds=(self.least - point, self.most - point),
                method="bvls",
            ).x
        return point + step

    def solve(self):
        """From the typical values, so that the result does not lean on an earlier fit."""
        point, errors = self.typical, self.errors(self.typical)
        for _ in range(ROUNDS):
            slopes, loss = self.slopes(point, errors), self.loss(point, errors)
            step = self.best_nearby(point, errors, slopes, self.weights) - point
            for share in (1, 1 / 2, 1 / 4, 1 / 8):
                tried = self.errors(point + share * step)
                if self.loss(point + share * step, tried) < loss:
                    point, errors = point + share * step, tried
                    break
            if self.loss(point, errors) > 0.9995 * loss:
                break
        return point, errors, slopes

    def covariance(self, errors, slopes):
        """Each set is as noisy as its errors show. A plausible range is four deviations wide."""
        noise = sum(
            x * np.hypot(np.sqrt(np.mean(errors[x] ** 2)), NOISE) for x in self.sets.values()
        )
        known = slopes.T @ (slopes * (self.weights / noise**2)[:, None])
        return np.linalg.inv(known + np.diag((4 / (self.most - self.least)) ** 2))


def print_constants(fit, point, errors, slopes):
    """Returns the constants that too few rows bear on."""
    covariance = fit.covariance(errors, slopes)
    deviations = np.sqrt(np.diag(covariance))
    ties = np.abs(covariance / np.outer(deviations, deviations)) - np.eye(len(point))
    # Rows that rule out a typical latency bear on it, however little the fitted one adds to them.
    rows = (np.abs(slopes) * np.exp(np.maximum(fit.typical - point, 0)) >= BEARING).sum(0)
    print(f"{'constant':25}{'of':9}{'value':>7}{'+-':>6}{'rows':>6}  hard to tell from")
    for at, constant in enumerate(fit.constants):
        tied = ", ".join(fit.constants[other].name for other in np.flatnonzero(ties[at] > 0.7))
        figures = f"{np.exp(point[at]):7.3g}{deviations[at]:6.0%}{rows[at]:6}"
        print(f"{constant.name:25}{constant.owner:9}{figures}  {tied}".rstrip())
    return [fit.constants[at] for at in np.flatnonzero(rows < FEWEST_ROWS)]


def print_errors(fit, point, errors, slopes):
    """A set is left out by refitting along the slopes. Its rows are then timed in full."""
    print(f"\n{'kind':11}{'set':26}{'rows':>5}{'mean error':>12}{'left out':>10}")
    for (kind, name), rows in fit.sets.items():
        without = fit.best_nearby(point, errors, slopes, fit.weights * ~rows)
        inside, outside = (np.abs(np.expm1(x[rows])) for x in (errors, fit.errors(without, rows)))
        print(f"{kind:11}{name:26}{rows.sum():5}{inside.mean():12.1%}{outside.mean():10.1%}")


def is_in_fit(row):
    return "time_us" in row or row.get("program") == "attention_forward"


def is_in_gpus_fit(row):
    return "gpu" in row and workloads.set_of(row)[0] != "gpu experts"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="store the values")
    parser.add_argument("--gpus", action="store_true", help="fit gpus.toml, to the GPUs' rows")
    parser.add_argument(
        "--slices",
        action="store_true",
        help="fit only the latency between slices, to the training rows, which compile slowly",
    )
    arguments = parser.parse_args()
    table = [row for path in workloads.TABLES for row in workloads.read_rows(path)]
    file = GPUS if arguments.gpus else CHIPS
    if arguments.gpus:
        rows = compile_rows([row for row in table if is_in_gpus_fit(row)])
        fit = Fit(read_constants(file, {"fitted", "pooled"}), rows, PLAUSIBLE_FOR_GPUS)
    elif arguments.slices:
        rows = growth_rows([row for row in table if "step_s" in row])
        fit = Fit(read_constants(file, {"training"}), rows)
    else:
        rows = compile_rows([row for row in table if is_in_fit(row)])
        fit = Fit(read_constants(file, {"fitted", "pooled"}), rows)
    point, errors, slopes = fit.solve()
    unfounded = print_constants(fit, point, errors, slopes)
    print_errors(fit, point, errors, slopes)
    if unfounded:
        names = ", ".join(f"{each.name} of {each.owner}" for each in unfounded)
        sys.exit(
            f"Fewer than {FEWEST_ROWS} rows bear on {names}, so nothing is written. "
            f"Mark each as `pooled` or `assumed` in {file.name}."
        )
    if arguments.write:
        write_constants(file, fit.constants, np.exp(point))


if __name__ == "__main__":
    main()
