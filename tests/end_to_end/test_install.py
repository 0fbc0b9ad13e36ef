"""podsim works when it is installed away from its source."""

import subprocess
import sys

import pytest

from helpers import ROOT, write_script

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]


def test_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    run("git", "clone", "--quiet", ROOT, "source")
    run(sys.executable, "-m", "build", "--outdir", "dist", "source")
    run(sys.executable, "-m", "venv", "venv")
    script = write_script(
        tmp_path,
        """
        import jax, podsim
        print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jax.numpy.ones(4)), podsim.__file__)
        """,
    )
    for package in (*tmp_path.glob("dist/*.whl"), f"git+file://{ROOT}"):
        run("venv/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", package)
        assert not list(tmp_path.glob("venv/lib/*/site-packages/clients"))
        output = run("venv/bin/podsim", "run", "--slice", "v5p-8", script)
        assert output.startswith(f"[4. 4. 4. 4.] {tmp_path}/venv/")
        run("venv/bin/pip", "uninstall", "--quiet", "--yes", "podsim")
