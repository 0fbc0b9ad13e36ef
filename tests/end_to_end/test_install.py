"""podsim works when it is installed away from its source. One environment serves every way."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import podsim
import training
from helpers import ROOT, write_script
from scraping import Scrape

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]


def dockerfile(instruction):
    return re.findall(
        rf"^{instruction} (.*)", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE
    )


def in_folder(text, folder):
    """A line of the Dockerfile, for this machine."""
    text = text.replace("0.0.0.0", "127.0.0.1")  # A container's other addresses are its own.
    return re.sub(r"/(src|state)\b", rf"{folder}/\1", text)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The folder of an environment, and the options that run a command in it."""
    folder = tmp_path_factory.mktemp("image")
    (folder / "src").mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, folder / "src" / name)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    path = f"{folder}/venv/bin{os.pathsep}{os.environ['PATH']}"
    return folder, {"cwd": folder, "env": os.environ | {"PATH": path}, "text": True}


def test_from_a_wheel_and_from_a_git_url(image):
    folder, inside = image

    def run(*command):
        return subprocess.check_output(command, **inside)

    run("git", "clone", "--quiet", ROOT, "source")
    run(sys.executable, "-m", "build", "--outdir", "dist", "source")
    script = write_script(
        folder,
        """
        import jax, podsim
        print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jax.numpy.ones(4)), podsim.__file__)
        """,
    )
    for package in (*folder.glob("dist/*.whl"), f"git+file://{ROOT}"):
        run("pip", "uninstall", "--quiet", "--yes", "podsim")
        run("pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", package)
        assert not list(folder.glob("venv/lib/*/site-packages/clients"))
        output = run("podsim", "run", "--slice", "v5p-8", script)
        assert output.startswith(f"[4. 4. 4. 4.] {folder}/venv/")


def test_the_images_commands_work_outside_docker(image):
    folder, inside = image
    subprocess.run(["pip", "uninstall", "--quiet", "--yes", "podsim"], check=True, **inside)
    subprocess.run(in_folder(dockerfile("RUN")[0], folder), shell=True, check=True, **inside)
    command = json.loads(in_folder(*dockerfile("CMD"), folder))
    with subprocess.Popen(command, stdout=subprocess.PIPE, **inside) as process:
        try:
            with podsim.connect(process.stdout.readline().strip()) as pod:
                health = json.loads(dockerfile("HEALTHCHECK")[0].partition("CMD")[2])
                subprocess.run([*health, "--address", pod.address], check=True, **inside)
                assert training.counter().submit(pod).result() == 4
                assert Scrape(pod).value("podsim_job_step") == 4
                addresses = pod.address, pod.tpu_info_address, pod.metrics_url
                for port, address in zip(dockerfile("EXPOSE")[0].split(), addresses, strict=True):
                    assert f":{port}" in address
        finally:
            process.terminate()
    assert process.returncode == 0
