"""The accuracy benchmark. Modelled times do not depend on the host, so its targets can be tests."""

import collections
import json
import statistics
import subprocess
import sys

import pytest

from helpers import ROOT

COMMAND = [sys.executable, ROOT / "benchmarks/accuracy.py"]
REFERENCE = ROOT / "benchmarks/reference"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_set_meets_its_target():
    errors = collections.defaultdict(list)
    apart = ("energy", "gpu_collectives", "gpu_training", "hbm", "maxtext", "serving")
    tables = [x for x in REFERENCE.glob("*.csv") if x.stem not in apart]
    rows = json.loads(subprocess.check_output([*COMMAND, *tables, "--json"]))
    steps = [row for row in rows if "step_s" in row]
    assert len(steps) == 33
    assert all(row["fits"] for row in steps)
    assert statistics.mean(abs(x["predicted"] / float(x["step_s"]) - 1) for x in steps) < 0.075
    for row in (row for row in rows if "time_us" in row and row["predicted"]):
        target = 0.15 if row.get("mode") == "warm" else 0.10
        if "within" in row:  # Its conditions are in doubt, by that factor.
            target = 1 - 1 / float(row["within"])
        kind = row["set"], row.get("mode", "group_size" in row), target
        errors[kind].append(abs(row["predicted"] / float(row["time_us"]) - 1))
    for row in (row for row in rows if "program" in row):
        error = abs(row["predicted"] / float(row["measured_us"]) - 1)
        errors[row["program"], None, 0.08].append(error)
    for row in (row for row in rows if "kernel" in row and row["predicted"]):
        assert row["fits"]
        error = abs(row["predicted"] / float(row["measured_us"]) - 1)
        family = next((name for name in ("gmm", "matmul") if name in row["kernel"]), "attention")
        for_attention = 0.20 if row["generation"] == "tpu7x" else 0.15
        target = for_attention if family == "attention" else 0.08
        errors[family, row["generation"], target].append(error)
    assert len(errors) == 37
    assert [kind for kind, each in errors.items() if statistics.mean(each) > kind[-1]] == []


@pytest.mark.slow
def test_a_decoding_step_and_a_prefill_are_near_their_published_times(tmp_path):
    heading, *lines = (REFERENCE / "serving.csv").read_text().splitlines()
    chosen = [line for line in lines if "_b32_c2048," in line or "_prefill_" in line]
    unknown = chosen[0].replace("llama3.1-70b", "mamba")
    (tmp_path / "rows.csv").write_text("\n".join([heading, *chosen, unknown]))
    *rows, last = json.loads(subprocess.check_output([*COMMAND, tmp_path / "rows.csv", "--json"]))
    errors = [row["predicted"] / float(row["seconds"]) - 1 for row in rows]
    assert (errors, last["predicted"]) == (pytest.approx([0, 0], abs=0.16), None)


@pytest.mark.slow
def test_the_gpus_meet_their_targets(tmp_path):
    heading, *lines = (REFERENCE / "gpu_training.csv").read_text().splitlines()
    # The smallest run of each model, type and GPU stands for the larger ones.
    dense = {(x[1], *x[3:5]): x for x in (line.split(",") for line in lines[::-1]) if x[10] == "1"}
    (tmp_path / "steps.csv").write_text("\n".join([heading, *map(",".join, dense.values())]))
    tables = REFERENCE / "gpu_collectives.csv", tmp_path / "steps.csv"
    rows = json.loads(subprocess.check_output([*COMMAND, *tables, "--json"]))
    # Of the 14 without stages, three are of a GPT of 5B, whose sizes the table lacks.
    for column, count, target in (("seconds", 113, 0.12), ("step_seconds", 11, 0.10)):
        known = [row for row in rows if column in row and row["predicted"]]
        assert len(known) == count
        assert statistics.mean(abs(x["predicted"] / float(x[column]) - 1) for x in known) < target
    assert all(row["fits"] for row in known)
    assert all(row["predicted"] is None for row in rows if int(row.get("pp", 1)) > 1)


def test_other_tables_keep_their_order_and_need_no_measurements(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "\ufeffgen,topology,wrap,network,op,group_size,groups,dtype,in_bytes_per_device\r\n"
        "v5p,4x4x4,x y z,ici,reduce_scatter,64,1,f32,67108864\r\n"
        "v5p,4x4x4,x y z,ici,all_reduce,64,1,f32,67108864\r\n"
        "v5p,4x4x4,x y z,ici,all_to_all,4,16,f32,67108864\r\n"
        "v5p,4x4x4,x y z,dcn,ppermute,2,64,f32,62500000\r\n"
    )
    rows = json.loads(subprocess.check_output([*COMMAND, tmp_path / "rows.csv", "--json"]))
    scatter, total, _, across = (row["predicted"] for row in rows)
    assert 1.8 < total / scatter < 2  # Its gathering half reads less than its summing half.
    assert 10_333 < across < 10_343  # At 6.25 GB/s, after the latency.
