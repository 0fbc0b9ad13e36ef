"""Predicts published runs of unmodified MaxText: `python benchmarks/maxtext.py [PATTERN ...]`.

It makes an environment with MaxText, and there runs the trainer as far as its step. Each row's
StableHLO is kept in your cache folder, and so is its prediction, until podsim's source changes.
"""

import argparse
import collections
import csv
import dataclasses
import fnmatch
import functools
import hashlib
import json
import os
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np
import platformdirs

from chip_worker.hardware import parse_slice
from pod_proto.compiler_pb2 import CompileRequest
from podsim._sdk import estimates

HERE = Path(__file__).resolve().parent
REQUIREMENTS = HERE / "replay/requirements.txt"
CACHE = platformdirs.user_cache_path("podsim") / "maxtext"

# No data, checkpoints, cloud reporting or compilation cache. None of these changes the step.
OFFLINE = {
    "run_name": "replay",
    "base_output_directory": "/tmp/maxtext",
    "dataset_type": "synthetic",
    "enable_checkpointing": False,
    "enable_goodput_recording": False,
    "enable_tensorboard": False,
    "jax_cache_dir": "",
    "log_config": False,
    "monitor_goodput": False,
    "steps": 2,
}

# Rows whose ids start so are in no fit, and are reported apart. The first ran on older software.
# The second sent tokens to their experts, where MaxText now gathers the weights of all experts.
APART = {"maxtext": "maxtext2023", "moe": "moe-700b"}
TARGETS = {"dense bf16": 0.06} | dict.fromkeys(["experts", "quantised", *APART.values()], 0.12)
MOST_BIAS, MOST_MEMORY_ERROR, LEAST_FREE = 0.05, 0.10, 0.03
MOST_SECONDS = {"llama3.1-70b": 15, "deepseek3-671b": 30}  # Of podsim's own, wall-clock.

# Runs that the reference transformer can repeat, with the options of `podsim estimate --model`.
ON_HOST = "--offload layer_input,q,k,v,attn_out"
TWINS = {
    "deepseek2-16b_v5p-8_b96_s2048": "",
    "deepseek3-671b_tpu7x-4x8x8_b4096_s4096_a": "--offload layer_input",
    "deepseek3-671b_v5p-1024_b3072_s8192": "--offload layer_input,attn_out",
    "gpt3-175b_v5p-1024_b2048_s2048_int8": "--precision int8 --mesh fsdp=64,tensor=8",
    "gpt3-175b_v6e-256_b768_s2048": "",
    "llama3.1-70b_tpu7x-4x4x4_b256_s8192": "--save context,q,k,v",
    "llama3.1-70b_tpu7x-4x4x4_b256_s8192_fp8_a": "--save context,q,k,v --precision fp8",
    "llama3.1-70b_tpu7x-4x8x8_b64_s131072_a": "--save context,q,k,v --mesh fsdp=64,context=8",
    "llama3.1-8b_v6e-8_b24_s8192": ON_HOST,
    "mixtral-8x7b_v5p-256_b4608_s4096": "",
    "qwen3-8b_v6e-8_b8_s8192": ON_HOST,
}
MOST_DIFFERENCE = 0.10


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def python_with_maxtext():
    """It has this checkout of podsim too. MaxText's own list of needs would bring libtpu."""
    folder = CACHE / f"environment-{digest(REQUIREMENTS.read_text(), HERE)}"
    python, finished = folder / "bin/python", folder / "installed"
    if not finished.exists():
        if sys.version_info < (3, 12):
            sys.exit("MaxText needs Python 3.12 or later. Run this with such a one.")
        venv.create(folder, with_pip=True, symlinks=True)
        pip = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps"]
        subprocess.run([*pip, "-r", REQUIREMENTS, "--editable", HERE.parent], check=True)
        finished.touch()
    return python


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def out_of_memory_rows(runs, sizes):
    """These have no time. Their flags are not on record, so they get those of the same model."""
    for size in (size for size in sizes if size["kind"] == "oom"):
        model, overrides = size["program"].removeprefix("model_name=").split(" ", 1)
        own = {"id": size["id"], "overrides": overrides, "step_seconds": ""}
        yield from [run | own for run in runs if run["model_name"] == model][:1]


def arguments_of(row):
    overrides = dict(item.split("=", 1) for item in row["overrides"].split())
    settings = {"model_name": row["model_name"]} | OFFLINE | overrides
    return [f"{key}={value}" for key, value in settings.items()]


def step_file(row):
    """If MaxText refuses the row there is none, but only a log beside it."""
    where = row["slice"], row["num_slices"], row["xla_flags"], REQUIREMENTS.read_text()
    return CACHE / "steps" / f"{row['id']}-{digest(*where, arguments_of(row))}.request"


def capture(rows):
    runs = [
        {
            "destination": str(step_file(row)),
            "slice_name": row["slice"],
            "num_slices": int(row["num_slices"]),
            "flags": row["xla_flags"],
            "arguments": arguments_of(row),
        }
        for row in rows
        if not step_file(row).exists()
    ]
    if runs:
        (CACHE / "steps").mkdir(parents=True, exist_ok=True)
        command = [sys.executable, HERE / "replay/capture.py"]
        subprocess.run(command, input=json.dumps(runs), text=True, cwd=CACHE, check=True)


@functools.cache
def source_digest():
    folders = (HERE.parent / name for name in ("chip_worker", "pod_controller"))
    files = (x for folder in folders for x in folder.rglob("*") if x.suffix in (".py", ".toml"))
    return digest([file.read_bytes() for file in sorted(files)])


def estimate(row, **figures):
    """With these figures in place of the chip's own."""
    step = step_file(row)
    kept = CACHE / "predictions" / f"{step.stem}-{digest(source_digest(), figures)}.json"
    if not kept.exists():
        slice_ = parse_slice(row["slice"], int(row["num_slices"]))
        slice_ = dataclasses.replace(slice_, chip=dataclasses.replace(slice_.chip, **figures))
        saved, client = CompileRequest.FromString(step.read_bytes()), estimates.client()
        started = time.perf_counter()
        (program,) = client.estimate(
            estimates.request_for(saved.module, slice_, saved.devices)
        ).programs
        found = {"predicted": program.seconds, "own_seconds": time.perf_counter() - started}
        found |= {x: getattr(program, x) for x in ("fits", "peak_hbm_bytes", "hbm_limit_bytes")}
        kept.parent.mkdir(exist_ok=True)
        kept.with_suffix(".part").write_text(json.dumps(found))
        kept.with_suffix(".part").rename(kept)
    return json.loads(kept.read_text())


def predict(row):
    if not step_file(row).exists():
        lines = step_file(row).with_suffix(".log").read_text().splitlines()
        reason = next((x for x in reversed(lines) if "Error: " in x), "see its log")
        return row | {"predicted": None, "refused": reason}
    chip = parse_slice(row["slice"]).chip
    row = row | estimate(row) | {"generation": chip.generation, "power_share": chip.power_share}
    if chip.power_share != 1 and row["step_seconds"]:
        row["unlimited"] = estimate(row, power_share=1)["predicted"]
    return row


def at_share(row, share):
    """The MXUs' time grows with the reciprocal of their share, and a step's nearly in line."""
    slope = (row["predicted"] - row["unlimited"]) / (1 / row["power_share"] - 1)
    return row["unlimited"] + slope * (1 / share - 1)


def fit(rows):
    """The one constant that these runs decide. The mean size of the errors is least at it."""
    shares = np.linspace(0.7, 1, 301)
    errors = [at_share(row, shares) / float(row["step_seconds"]) - 1 for row in rows]
    return float(shares[np.abs(errors).sum(0).argmin()])


def apart(row):
    return APART.get(row["id"].split("-")[0])


def fitted_rows(rows, generation):
    alike = [row for row in rows if row["generation"] == generation and "unlimited" in row]
    return [row for row in alike if not apart(row)]


def leave_families_out(rows):
    for row in rows:
        others = [x for x in fitted_rows(rows, row["generation"]) if x["family"] != row["family"]]
        row["left_out"] = at_share(row, fit(others)) if others else row["predicted"]


def error_of(row, column="left_out"):
    return row[column] / float(row["step_seconds"]) - 1


def kind_of(row):
    if apart(row):
        return apart(row)
    return "quantised" if row["quantization"] else "experts" if row["moe"] == "1" else "dense bf16"


def print_groups(title, rows, key, verdict=lambda name, size, bias: ""):
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    print(f"\n{title:14}{'rows':>5}{'mean error':>12}{'bias':>8}{'worst':>8}{'as fitted':>11}")
    for name, members in sorted(groups.items()):
        errors = [error_of(row) for row in members]
        size, bias = statistics.mean(map(abs, errors)), statistics.mean(errors)
        inside = statistics.mean(abs(error_of(row, "predicted")) for row in members)
        figures = f"{size:12.1%}{bias:+8.1%}{max(errors, key=abs):+8.1%}{inside:11.1%}"
        print(f"{name:14}{len(members):5}{figures}  {verdict(name, size, bias)}".rstrip())


def judged(figure, most, form=".0%"):
    return f"at most {most:{form}}: {'met' if abs(figure) <= most else 'MISSED'}"


def print_times(rows):
    print("\nA row's error is from a fit that left its family out.")
    print_groups("kind", rows, kind_of, lambda name, size, _: judged(size, TARGETS[name]))
    print_groups("family", rows, lambda row: apart(row) or row["family"])
    recent = [row for row in rows if not apart(row)]
    by_generation = "generation", recent, lambda row: row["generation"]
    print_groups(*by_generation, lambda name, _, bias: f"a bias of {judged(bias, MOST_BIAS)}")
    print()
    for generation in sorted({row["generation"] for row in recent if "unlimited" in row}):
        print(f"The best power_share for {generation} is {fit(fitted_rows(rows, generation)):.3f}.")
    print(f"{sum(row['fits'] for row in rows)} of {len(rows)} rows fit.")
    for model, most in MOST_SECONDS.items():
        if times := [row["own_seconds"] for row in rows if row["model_name"] == model]:
            print(f"{model} takes podsim up to {max(times):.1f} s, {judged(max(times), most, '')}")


def print_memory(rows, sizes):
    by_id = {row["id"]: row for row in rows}
    for size in (size for size in sizes if size["kind"] in ("oom", "total")):
        if row := by_id.get(size["run"] or size["id"]):
            ours, theirs = row["peak_hbm_bytes"], int(size["bytes"])
            free = 1 - ours / row["hbm_limit_bytes"]
            verdict = f"{ours / theirs - 1:+6.1%}, {judged(ours / theirs - 1, MOST_MEMORY_ERROR)}"
            if size["kind"] == "oom":
                verdict = f"{max(free, 0):.1%} free, {judged(max(free, 0), LEAST_FREE)}"
            print(f"{size['id']:40}{ours / 2**30:6.1f} GiB for {theirs / 2**30:5.1f}, {verdict}")


def print_twins(rows):
    print("\nThe reference transformer, against podsim's estimate of MaxText:")
    for row in (row for row in rows if row["id"] in TWINS):
        report = CACHE / "twin.json"
        sizes = f"--batch {row['global_batch']} --seq-len {row['seq_len']} {TWINS[row['id']]}"
        words = f"estimate --slice {row['slice']} --model {row['model_name']} {sizes}".split()
        report.unlink(missing_ok=True)
        command = [sys.executable, "-m", "podsim", *words, "--report", report]
        subprocess.run(command, stderr=subprocess.DEVNULL, check=False)
        (twin,) = json.loads(report.read_text())["programs"]
        difference = twin["seconds"] / row["predicted"] - 1
        verdict = judged(difference, MOST_DIFFERENCE)
        agreement = "" if twin["fits"] == row["fits"] else ", and only one FITS"
        print(f"{row['id']:50}{difference:+7.1%}, {verdict}{agreement}")


def print_row(row):
    outcome = f"refused by MaxText. {row.get('refused', '')[:160]}"
    if row["predicted"] is not None:
        outcome = f"{row['predicted']:7.2f} s {row['peak_hbm_bytes'] / 2**30:6.1f} GiB"
        outcome += f" {error_of(row, 'predicted'):+7.1%}" if row["step_seconds"] else ""
        outcome += "" if row["fits"] else "  DOES NOT FIT"
    print(f"{row['id']:50}{outcome}", file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="of ids, as 'llama*v6e*'")
    parser.add_argument("--csv", type=Path, default=HERE / "reference/maxtext.csv")
    parser.add_argument("--json", action="store_true", help="print every row with its prediction")
    parser.add_argument(
        "--install", action="store_true", help="only print the environment's Python"
    )
    arguments = parser.parse_args()
    python = python_with_maxtext()
    if arguments.install:
        print(python)
        return
    if Path(sys.prefix) != python.parents[1]:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # MaxText would take a minute to import.
        os.execv(python, [python, *sys.argv])
    runs, sizes = read_rows(arguments.csv), read_rows(HERE / "reference/hbm.csv")
    wanted = [
        row
        for row in (*runs, *out_of_memory_rows(runs, sizes))
        if any(fnmatch.fnmatch(row["id"], pattern) for pattern in arguments.patterns or "*")
    ]
    if not wanted:
        parser.error(f"no id in {arguments.csv} matches {' '.join(arguments.patterns)}")
    capture(wanted)
    rows = []
    for row in wanted:
        rows.append(predict(row))
        print_row(rows[-1])
    costed = [row for row in rows if row["predicted"] is not None]
    timed = [row for row in costed if row["step_seconds"]]
    leave_families_out(timed)
    if arguments.json:
        print(json.dumps(rows, indent=1))
    else:
        print_times(timed)
        print_memory(costed, sizes)
        print_twins(timed)


if __name__ == "__main__":
    main()
