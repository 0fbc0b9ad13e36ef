import subprocess
import sys

import pytest

from helpers import write_script


@pytest.mark.slow
def test_attaching_after_jax_has_started_and_closing(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, podsim, pytest
        early, original = jax.numpy.arange(3), jax.distributed.initialize
        with podsim.launch("v6e-1") as pod:
            assert jax.default_backend() == "cpu"
            pod.attach()
            moved = jax.device_put(early, jax.devices()[0]) + 1
            print(moved, moved.device.device_kind)
            [jax.numpy.ones(size).block_until_ready() for size in range(40)]
        assert jax.distributed.initialize is original
        print(jax.default_backend(), jax.numpy.arange(3) + 2)
        with pytest.raises(podsim.PodsimError, match="closed"):
            pod.attach()

        podsim.launch("v2-2").attach()  # Never closed, as in a notebook.
        print(jax.device_count(), jax.numpy.ones(2).sum())
        """,
    )
    result = subprocess.run([sys.executable, script], env={}, capture_output=True, text=True)
    assert result.stdout == "[1 2 3] TPU v6 lite\ncpu [2 3 4]\n2 2.0\n", result.stderr
    assert result.returncode == 0
    assert all(line.startswith("podsim: ") for line in result.stderr.splitlines()), result.stderr
