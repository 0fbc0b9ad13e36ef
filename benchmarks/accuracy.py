"""Predicts published TPU measurements through podsim's compiler, and prints the errors."""

import argparse
import collections
import json
import statistics

import workloads

from podsim import _estimate

MEASURED = "time_us"


def predict(row):
    work = workloads.workload(row)
    reports = (
        (weight, _estimate.estimate_module(module, work.pod, work.devices))
        for weight, module in work.programs
    )
    return 1e6 * sum(weight * report.programs[0].seconds for weight, report in reports)


def print_errors(rows):
    errors = collections.defaultdict(list)
    for row in (row for row in rows if row.get(MEASURED)):
        kind = row.get("mode") or ("collective" if "group_size" in row else "memory")
        errors[kind, row.get("set", "")].append(abs(row["predicted"] / float(row[MEASURED]) - 1))
    print(f"{'kind':11}{'set':26}{'rows':>5}{'mean error':>12}{'worst':>8}")
    for (kind, name), each in errors.items():
        print(f"{kind:11}{name:26}{len(each):5}{statistics.mean(each):12.1%}{max(each):8.1%}")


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
                rows.append(row | {"predicted": predict(row)})
            except KeyError as error:
                parser.error(f"{table}, row {number}: missing column or unknown name {error}")
            except (TypeError, ValueError) as error:
                parser.error(f"{table}, row {number}: {error}")
    if arguments.json:
        print(json.dumps(rows, indent=1))
    else:
        print_errors(rows)


if __name__ == "__main__":
    main()
