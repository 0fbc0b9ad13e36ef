"""Unmodified MaxText, in the environment that its benchmark makes."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from helpers import ROOT, podsim_command, require

pytestmark = [pytest.mark.maxtext, pytest.mark.timeout(900)]

BENCHMARK = [sys.executable, ROOT / "benchmarks/maxtext.py"]
TRAIN = "maxtext.trainers.pre_train.train"

OFFLINE = """run_name=test dataset_type=synthetic enable_goodput_recording=False jax_cache_dir=
    monitor_goodput=False enable_tensorboard=False log_config=False"""
TINY = f"""{OFFLINE} base_emb_dim=128 base_mlp_dim=256
    base_num_decoder_layers=2 base_num_query_heads=2 base_num_kv_heads=2 head_dim=128
    vocab_size=512 max_target_length=128 per_device_batch_size=1 learning_rate=0.003
    learning_rate_schedule_steps=100 warmup_steps_fraction=0 async_checkpointing=False
    skip_jax_distributed_system=True"""
EXPERTS = """decoder_block=mixtral num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=256
    ici_expert_parallelism=2"""
# The CPU has none of the kernels, and no ragged_all_to_all.
ON_CPU = "hardware=cpu attention=dot_product sparse_matmul=False enable_checkpointing=False"


@pytest.fixture(scope="module")
def python():
    require(sys.version_info >= (3, 12), "Python 3.12, as MaxText does")
    return subprocess.check_output([*BENCHMARK, "--install"], text=True).strip()


def output_of(*command, **variables):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout + result.stderr


def losses(output):
    found = re.findall(r"completed step: (\d+),.* loss: ([\d.]+)", output)
    return {int(step): float(loss) for step, loss in found}


def test_three_published_runs_are_predicted(python):
    ids = "llama3.1-8b_v6e-8_b24_s8192", "qwen3-8b_v6e-8_b8_s8192", "qwen3-8b_v6e-8_b24_s8192"
    rows = json.loads(subprocess.check_output([*BENCHMARK, "--json", *ids]))
    assert [row["fits"] for row in rows] == [True] * 3
    for row in rows:
        assert row["predicted"] == pytest.approx(float(row["step_seconds"]), rel=0.08)


@pytest.mark.parametrize("model", ["", EXPERTS], ids=["dense", "experts"])
def test_a_tiny_model_trains_as_on_the_cpu_and_goes_on_from_its_checkpoint(python, model, tmp_path):
    settings = [*TINY.split(), *model.split(), f"base_output_directory={tmp_path}"]
    report = tmp_path / "report.json"
    on_pod = python, "-m", "podsim", "run", "--slice", "v5e-4", "--report", report, "-m", TRAIN
    first, second = (losses(output_of(*on_pod, *settings, f"steps={n}")) for n in (3, 5))
    assert (list(first), list(second)) == ([0, 1, 2], [3, 4])
    four = "--xla_force_host_platform_device_count=4"
    on_cpu = python, "-m", TRAIN, *settings, *ON_CPU.split(), "steps=5"
    expected = list(losses(output_of(*on_cpu, JAX_PLATFORMS="cpu", XLA_FLAGS=four)).values())
    np.testing.assert_allclose(list((first | second).values()), expected, rtol=0.02)
    assert expected[-1] < 0.9 * expected[0]
    step = next(x for x in json.loads(report.read_text())["programs"] if "train_step" in x["name"])
    assert any("splash" in kernel["name"] for kernel in step["kernels"])
    assert any(x["op"] == "ragged_all_to_all" for x in step["collectives"]) == bool(model)


def test_maxtext_takes_the_settings_of_a_plan_and_about_its_time(python, tmp_path):
    work = "--model", "mixtral-8x7b", "--batch", 64, "--seq-len", 4096, "--slice", "v5p-32"
    best = json.loads(podsim_command("plan", *work, "--json").stdout)[0]
    variable, _, _, _, *settings = best["maxtext"].split()
    settings += [
        *OFFLINE.split(),
        f"base_output_directory={tmp_path}",
        "enable_checkpointing=False",
    ]
    options = "--slice", "v5p-32", "--report", tmp_path / "r.json", "-m", TRAIN
    flags = dict([variable.split("=", 1)])
    output_of(python, "-m", "podsim", "estimate", *options, *settings, "steps=1", **flags)
    step = json.loads((tmp_path / "r.json").read_text())["programs"][0]
    assert step["seconds"] == pytest.approx(best["seconds"], rel=0.1)
