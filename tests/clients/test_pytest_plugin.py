"""A project's own tests, under `pytest --podsim-slice`."""

import os
import re
import subprocess
import sys

import pytest

from helpers import write_script
from podsim import PodsimError, connect

TESTS = """
    import os
    import jax, jax.numpy as jnp, numpy as np

    ROWS = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "all"), jax.P("all"))

    def test_a_sum():
        x = jax.device_put(np.arange(8), ROWS)
        assert {each.device_kind for each in x.devices()} == {"TPU v5 lite"}
        assert len(x.devices()) == 2 and int(x.sum()) == 28

    def test_the_pod(podsim_pod):
        assert float(jnp.ones(3).sum()) == 3
        open(f"{podsim_pod.address}.seen", "w").close()
"""

ON_THE_CPU = """
    import os
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
    import jax
    jax.config.update("jax_platforms", "cpu")
"""


def run(folder, *options):
    write_script(folder, TESTS, "test_mine.py")
    command = [sys.executable, "-m", "pytest", *options]
    environment = {k: x for k, x in os.environ.items() if not k.startswith("PYTEST")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("options", [(), pytest.param(("-n", "2"), marks=pytest.mark.slow)])
def test_all_tests_share_one_pod_that_ends_with_them(tmp_path, options):
    write_script(tmp_path, ON_THE_CPU, "conftest.py")
    result = run(tmp_path, "--podsim-slice", "v5e:2x1", *options)
    assert result.returncode == 0, result.stdout
    assert "2 passed in" in result.stdout
    assert [line for line in result.stderr.splitlines() if not line.startswith("podsim: ")] == []
    (address,) = re.findall(r"podsim: v5e:2x1 at (\S+)", result.stdout)
    assert [file.stem for file in tmp_path.glob("*.seen")] == [address]
    with pytest.raises(PodsimError):
        connect(address)


@pytest.mark.slow
def test_a_process_can_run_two_sessions_and_then_use_the_cpu(tmp_path):
    write_script(
        tmp_path, "import jax\ndef test_one():\n    assert jax.device_count() == 2", "test_a.py"
    )
    code = """
        import jax, pytest
        assert [pytest.main(["--podsim-slice", "v5e:2x1"]) for _ in range(2)] == [0, 0]
        assert jax.default_backend() == "cpu"
    """
    subprocess.run([sys.executable, write_script(tmp_path, code)], cwd=tmp_path, check=True)


def test_a_wrong_slice_is_a_usage_error(tmp_path):
    result = run(tmp_path, "--podsim-slice", "v5e-7")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "There is no slice 'v5e-7'" in result.stderr


def test_without_the_option_it_starts_and_imports_nothing(tmp_path):
    test = """
        import sys
        def test_light():
            assert not {"grpc", "jax", "numpy"} & {*sys.modules}
        def test_skipped(podsim_pod):
            pass
    """
    script = write_script(tmp_path, test, "test_light.py")
    others = ("-p", "podsim._pytest", "--disable-plugin-autoload")
    assert "1 passed, 1 skipped" in run(tmp_path, script, *others).stdout
