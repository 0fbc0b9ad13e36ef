"""Predicts published measurements through podsim's compiler, and prints the errors."""

import argparse
import collections
import json
import statistics

import workloads

from podsim import PodsimError
from podsim._sdk import estimates


def predict(row):
    """In the unit of the row's measured column, or None if podsim lacks what the row needs."""
    try:
        work = workloads.workload(row)
    except workloads.NotModelledError:
        return {"predicted": None}
    programs = [
        (weight, estimates.client().estimate(request).programs[0])
        for weight, request in work.programs
    ]
    seconds = work.host_seconds + sum(weight * program.seconds for weight, program in programs)
    found = {"predicted": seconds / workloads.unit_of(row)}
    if any(column in row for column in ("kernel", "layers", "model")):
        found["fits"] = programs[0][1].fits
    return found


def print_errors(rows):
    errors = collections.defaultdict(list)
    for row in rows:
        if (measured := workloads.measured(row)) and row["predicted"] is not None:
            error = abs(row["predicted"] / measured - 1)
            errors[workloads.set_of(row)].append(error)
            if workloads.unit_of(row) == 1:
                errors[workloads.set_of(row)[0], "all"].append(error)
    print(f"{'kind':13}{'set':28}{'rows':>5}{'mean error':>12}{'worst':>8}")
    for (kind, name), each in errors.items():
        print(f"{kind:13}{name:28}{len(each):5}{statistics.mean(each):12.1%}{max(each):8.1%}")
    if verdicts := [row["fits"] for row in rows if "fits" in row]:
        print(f"{sum(verdicts)} of {len(verdicts)} steps and kernels fit.")
    if missing := sum(row["predicted"] is None for row in rows):
        print(f"{missing} of {len(rows)} rows need something that podsim lacks.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="CSV", default=workloads.TABLES)
    parser.add_argument("--json", action="store_true", help="print every row with its prediction")
    arguments = parser.parse_args()
    rows = []
    for table in arguments.tables:
        try:
            found = workloads.read_rows(table)
        except (OSError, UnicodeDecodeError) as error:
            parser.error(f"cannot read {table}: {error}")
        for number, row in enumerate(found, start=1):
            try:
                rows.append(row | predict(row))
            except KeyError as error:
                parser.error(f"{table}, row {number}: missing column or unknown name {error}")
            except (PodsimError, TypeError, ValueError) as error:
                parser.error(f"{table}, row {number}: {error}")
    if arguments.json:
        print(json.dumps(rows, indent=1))
    else:
        print_errors(rows)


if __name__ == "__main__":
    main()
