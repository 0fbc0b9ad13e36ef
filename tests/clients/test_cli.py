import json
import os
import re
import subprocess
import sys

import pytest

from helpers import ROOT, podsim_command, podsim_process, write_script


def test_slices_describes_one():
    described = json.loads(podsim_process("slices", "V5P-8", "--json").stdout)
    expected = {"name": "v5p-8", "generation": "v5p", "chips": 4, "devices": 4}
    assert described.items() >= expected.items()
    assert (described["topology"], described["wraparound"]) == ([2, 2, 1], [False] * 3)


def test_slices_lists_many():
    assert "v6e-256" in podsim_command("slices").stdout
    assert json.loads(podsim_command("slices", "tpu7x", "--json").stdout)[-1]["chips"] == 9216


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["slices", "v5e-9"], "v5e-8"),
        (["run", "--slice", "v5e-9", __file__], "v5e-8"),
        (["run", "--slice", "v5e-8", "missing.py"], "no script 'missing.py'"),
        (["run", "--slice", "v5e-8", "-m", "missing"], "no module 'missing'"),
        (["run", "--slice", "v5e-8", "--num-slices", "0", __file__], "1 or more"),
        (["run", "--slice", "v5e-8", "--chip", "missing.toml", __file__], "missing.toml"),
        (["run", "--slice", "v5e:256x256", __file__], "too little RAM"),
        (["run", __file__], "--slice"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(arguments, complaint):
    result = podsim_command(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_script_runs_as_it_would_under_python(tmp_path):
    write_script(tmp_path, "raise SystemExit('the pod imported from the working folder')", "ray.py")
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", "MARK = 'theirs'", "sitecustomize.py")
    script = write_script(
        tmp_path,
        """
        import os, sys, sitecustomize
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax
        jax.distributed.initialize()
        print(__name__, sys.argv[1:], input(), sitecustomize.MARK, os.environ["PYTHONPATH"])
        print(jax.devices()[0].device_kind, jax.devices("cpu")[0].platform, jax.numpy.ones(1).dtype)
        sys.exit(7)
        """,
    )
    environment = os.environ | {"PYTHONPATH": "site", "http_proxy": "http://127.0.0.1:1"}
    arguments = ("run", "--slice", "v5e-1", script, "--slice", "-m")
    result = podsim_process(*arguments, cwd=tmp_path, env=environment, input="typed\n")
    assert (
        result.stdout == "__main__ ['--slice', '-m'] typed theirs site\nTPU v5 lite cpu float64\n"
    )
    assert result.returncode == 7
    assert "starting chips" in result.stderr
    assert all(line.startswith("podsim:") for line in result.stderr.splitlines())


@pytest.mark.slow
def test_a_module_runs_and_is_told_if_it_ignores_the_pod(tmp_path):
    write_script(tmp_path, "import sys; print(sys.argv[1:])", "idle.py")
    result = podsim_process("run", "--slice", "v4:1x1x1", "-m", "idle", "-x", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "['-x']\n")
    assert "never used the pod" in result.stderr


def test_the_plugin_does_nothing_unless_asked():
    script = """
import sys, jax
original = jax.distributed.initialize
print(jax.default_backend(), jax.distributed.initialize is original)
print(sorted(name for name in sys.modules if name.startswith(("podsim", "grpc", "ray"))))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "cpu True\n['podsim', 'podsim._plugin']\n"


def test_a_script_that_joins_by_the_variable_prints_only_its_own_words(pod):
    environment = os.environ | {"PODSIM_ADDRESS": pod.address}
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    script = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    result = subprocess.run(script, env=environment, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("tpu\n", "")


@pytest.mark.slow
def test_the_demo_learns_and_repeats_exactly(pod, tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    demo = [sys.executable, ROOT / "examples/train_gpt.py", "--steps=12", f"--data={tmp_path}/text"]
    environment = os.environ | {"PODSIM_ADDRESS": pod.address}
    outputs = [subprocess.check_output(demo, env=environment, text=True) for _ in range(2)]
    first, second = (re.sub(r" +\d+ s wall-clock", "", output) for output in outputs)
    losses = re.findall(r"loss (.*)", first)
    assert "8 x TPU v5 lite, as fsdp=4 by tensor=2" in first
    assert "sample: " in first
    assert float(losses[-1]) < 0.8 * float(losses[0])
    assert first == second
