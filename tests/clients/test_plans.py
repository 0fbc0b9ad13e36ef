"""Estimates of the reference transformer, and plans for training, serving and a user's step."""

import dataclasses
import json
import re

import jax
import pytest

import podsim
import training
from families import TINY
from helpers import podsim_command, write_script

MODEL = "--model", "llama3-8b", "--seq-len", 8192


@pytest.mark.slow
def test_a_well_made_model_has_no_findings_and_stores_no_scores(tmp_path):
    arguments = "--slice", "v5p-128", "--batch", 256, "--report", tmp_path / "r.json"
    assert podsim_command("estimate", *MODEL, *arguments).returncode == 0
    report = json.loads((tmp_path / "r.json").read_text())
    (program,) = report["programs"]
    assert report["findings"] == []
    assert program["peak_hbm_bytes"] < 4 * 32 * 8192**2 * 4  # One layer's scores.
    assert 8 < program["flops"] * 64 / (256 * 8192 * 8e9) < 10  # Six, remat, and attention.


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--batch", 30], "batch of 30 does not divide by fsdp = 8, as 24 or 32"),
        (["--batch", 8, "--mesh", "fsdp=4"], "multiply to the 8 devices"),
        (["--batch", 8, "--mesh", "pipe=8"], "no mesh axis 'pipe'"),
        (["--batch", 8, "--mesh", "expert=8"], "the model is dense"),
        (["--batch", 8, "--weights", "int8"], "--weights is only for --phase"),
        (["--batch", 8, "--phase", "decode", "--mesh", "context=8"], "Only training has"),
        (["--batch", 8, "--phase", "decode", "--weights", "fp8", "--precision", "int8"], "are fp8"),
        ([], "all of --model, --batch and --seq-len"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(arguments, complaint):
    result = podsim_command("estimate", "--slice", "v5e-8", *MODEL, *arguments)
    assert (result.returncode, complaint in result.stderr) == (2, True), result.stderr


@pytest.mark.slow
def test_plan_ranks_what_fits_and_estimate_agrees(tmp_path):
    options = "--batch", 16, "--slice", "v5p-16", "--slice", "v6e-16", "--price", "v5p=1"
    rows = json.loads(podsim_command("plan", *MODEL, *options, "--tokens", "1b", "--json").stdout)
    assert [x["seconds"] for x in rows[:3]] == sorted(x["seconds"] for x in rows[:3])
    assert rows[0]["hbm_headroom_bytes"] > 0.03 * (
        rows[0]["hbm_headroom_bytes"] + rows[0]["peak_hbm_bytes"]
    )
    assert "model_name=llama3.1-8b per_device_batch_size=" in rows[0]["maxtext"]
    assert {x["slice"] for x in rows} == {"v5p-16", "v6e-16"}
    best = next(each for each in rows if each["cost_rank"] == 1)
    assert (
        best["dollars"] == min(x["dollars"] for x in rows) == pytest.approx(best["days"] * 24 * 8)
    )
    assert best["days"] < best["days_with_failures"] == best["days"] / best["goodput"]
    assert best["days"] * 86400 * best["tokens_per_second"] == pytest.approx(1e9)
    mesh = ",".join(f"{name}={size}" for name, size in best["mesh"].items())
    chosen = "--mesh", mesh, "--remat", best["remat"], "--save", ",".join(best["save"])
    file = tmp_path / "r.json"
    podsim_command(
        "estimate", *MODEL, "--batch", 16, "--slice", "v5p-16", *chosen, "--report", file
    )
    assert json.loads(file.read_text())["programs"][0]["seconds"] == best["seconds"]


@pytest.mark.slow
def test_plan_names_the_slice_that_would_fit():
    result = podsim_command("plan", *MODEL, "--batch", 16, "--slice", "v5e-4")
    assert (result.returncode, "smallest larger slice that fits is v5e-16" in result.stderr) == (
        3,
        True,
    )


@pytest.mark.slow
def test_a_users_own_step_is_planned_as_a_job_would_be_sharded(service):
    task = training.mlp()
    batch = jax.tree.map(lambda x: x[:16], task.data)
    shapes = jax.eval_shape(lambda *x: x, task.state, batch)
    plans = podsim.plan(task.step, *shapes, slices=["v5e-8+wrap", "v4-8"])
    assert [each.seconds for each in plans] == sorted(each.seconds for each in plans)
    best = next(each for each in plans if each.slice == "v5e-8+wrap")
    job = task.submit(service, steps=1, strategy="auto")
    assert best.seconds == job.report().programs[0].seconds
    assert dataclasses.asdict(best)["dollars_per_step"] == pytest.approx(
        8 * 1.2 * best.seconds / 3600
    )


def test_the_largest_batch_that_fits_is_named():
    def step(state, batch):
        return state + batch.sum(), {}

    batch = jax.ShapeDtypeStruct((64, 2**16, 2**13), "f4")  # 2 GiB an example.
    with pytest.raises(podsim.PodsimError, match=r"fits is v5e-16\. .*fits v5e-4 is 28\."):
        podsim.plan(step, 0.0, batch, slices=["v5e-4"])


@pytest.mark.slow
def test_the_page_is_whole_and_keeps_names_as_text(tmp_path):
    folder = tmp_path / "<img src=x>"
    folder.mkdir()
    script = write_script(
        folder,
        """
        import jax
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P("a"))
        jax.jit(lambda x: x.T @ x)(jax.numpy.ones((64, 4096), device=rows))
        """,
    )
    podsim_command("estimate", "--slice", "v4-32", "--report", tmp_path / "r.html", script)
    page = (tmp_path / "r.html").read_text()
    assert (page.count("<svg"), "exposed-communication" in page) == (4, True)
    assert "&lt;img src=x&gt;" in page
    assert not re.search(r"<img|<script|<link|https?:", page)


def estimated(folder, fields, *options):
    (folder / "config.json").write_text(json.dumps(fields))
    report = folder / "r.json"
    result = podsim_command("estimate", "--model", folder, "--report", report, *options)
    assert result.returncode == 0, result.stderr
    return json.loads(report.read_text())["programs"][0]


SMALL = {
    "model_type": "mistral",
    "num_hidden_layers": 2,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}


@pytest.mark.slow
def test_a_window_saves_work_in_training_and_cache_in_decoding(tmp_path):
    def full_and_windowed(field, *options):
        options = "--slice", "v5p-8", "--batch", 4, "--seq-len", 32768, *options
        return [
            estimated(tmp_path, SMALL | {"sliding_window": x}, *options)[field]
            for x in (None, 4096)
        ]

    full, windowed = full_and_windowed("flops")
    assert windowed < 0.8 * full
    full, windowed = full_and_windowed("argument_bytes", "--phase", "decode")
    assert full - windowed == 2 * 2 * 4 * (32768 - 4096) * 2 * 128 * 2


def test_decoding_reads_each_weight_once_so_narrow_ones_are_quicker(tmp_path):
    options = "--slice", "v5e-1", "--batch", 8, "--seq-len", 128, "--phase", "decode"
    wide = estimated(tmp_path, SMALL, *options)
    stored = {"quantization_config": {"quant_method": "gptq", "bits": 8}, "attention_dropout": 0.1}
    narrow = estimated(tmp_path, SMALL | stored, *options)
    assert wide["hbm_traffic_bytes"] == pytest.approx(2 * (2 * 218e6 + 131e6), rel=0.03)
    assert narrow["hbm_traffic_bytes"] == pytest.approx(2 * 218e6 + 2 * 131e6, rel=0.03)
    assert narrow["seconds"] < 0.7 * wide["seconds"]
    assert "attention_dropout" in narrow["assumptions"][-1]


def test_one_token_reads_and_casts_only_its_own_experts(tmp_path):
    fields = SMALL | {"model_type": "mixtral", "num_hidden_layers": 1, "num_local_experts": 64}

    def in_experts(batch):
        options = "--slice", "v6e-1", "--batch", batch, "--seq-len", 128, "--phase", "decode"
        kernels = estimated(tmp_path, fields, *options, "--weights", "fp8")["kernels"]
        return sum(each["seconds"] for each in kernels if each["name"] == "ragged_dot")

    assert in_experts(128) / in_experts(1) == pytest.approx(63 / 2, rel=0.15)


@pytest.mark.slow
def test_an_expert_axis_sends_tokens_and_the_balance_is_stated(tmp_path):
    options = "--slice", "v5e-4", "--batch", 4, "--seq-len", 256, "--mesh", "expert=4"
    program = estimated(tmp_path, TINY["mixtral"], *options)
    assert "ragged_all_to_all" in {each["op"] for each in program["collectives"]}
    assert all("assumed to be balanced" in each for each in program["assumptions"])


@pytest.mark.slow
def test_serving_finds_the_largest_batch_within_the_limits_and_estimate_agrees(tmp_path):
    folder = tmp_path / "<img src=x>"
    folder.mkdir()

    def step(batch):
        options = "--slice", "v5e-4", "--batch", batch, "--seq-len", 2048, "--phase", "decode"
        return estimated(folder, SMALL, *options)["seconds"]

    limit, page = step(100), tmp_path / "page.html"
    options = "--serve", "--model", folder, "--prompt-len", 1536, "--output-len", 512, "--json"
    options += "--slice", "v5e-4", "--report", page
    (row,) = json.loads(podsim_command("plan", *options, "--max-tpot", limit).stdout)
    assert 96 <= row["batch"] <= 104
    assert row["tpot_seconds"] == step(row["batch"]) <= limit
    seconds = row["ttft_seconds"] + 512 * row["tpot_seconds"] / row["batch"]  # For one request.
    assert row["tokens_per_second"] == pytest.approx(512 / seconds)
    assert row["dollars_per_million_tokens"] == pytest.approx(4 * 1.2 * seconds / 3600 / 512 * 1e6)
    assert (page.read_text().count("<circle") > 3, "<img" in page.read_text()) == (True, False)
    result = podsim_command("plan", *options, "--max-ttft", 1e-6)
    assert (result.returncode, "least time to the first token" in result.stderr) == (3, True)


def test_a_log_gets_a_line_before_each_trial_of_a_long_search(monkeypatch):
    def stop(*_):
        raise podsim.PodsimError("stopped")

    monkeypatch.setattr("podsim._plan.serving.Serving.plans", stop)
    options = "--serve", "--model", "gpt2", "--prompt-len", 128, "--output-len", 128
    errors = podsim_command("plan", *options).stderr
    assert re.search(r"can take minutes.*compiling for \S+, 1 of \d+.*stopped", errors, re.DOTALL)
