"""What several test files share."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import psutil
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

from podsim import _cli

ROOT = Path(__file__).parents[2]
PODSIM = [sys.executable, "-m", "podsim"]


def make_mesh(platform="tpu", **sizes):
    count = int(np.prod(list(sizes.values())))
    devices = np.array(jax.devices(platform)[:count]).reshape(*sizes.values())
    return Mesh(devices, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, jax.P(*spec)))


def per_device(function, mesh, out=None):
    """`function` of each device's rows, under `shard_map` over the whole mesh."""
    rows = jax.P(mesh.axis_names)
    out = rows if out is None else out
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=out, check_vma=False)
    )


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def run_on(platform, function, *arguments):
    device = jax.devices(platform)[0]
    with jax.default_device(device):
        results = jax.jit(function)(*jax.device_put(arguments, device))
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results))
    return jax.tree.map(np.asarray, results)


def assert_close(actual, expected, tolerance=1e-5):
    """Shapes and types must match. Integers must be equal, and the rest close."""

    def compare(ours, theirs):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if jax.numpy.issubdtype(ours.dtype, jax.numpy.inexact):
            wide = np.complex128 if ours.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(ours.astype(wide), theirs.astype(wide), tolerance, tolerance)
        else:
            assert ours.tolist() == theirs.tolist()

    jax.tree.map(compare, actual, expected)


def assert_matches_cpu(function, *arguments, tolerance=1e-5):
    assert_close(
        run_on("tpu", function, *arguments), run_on("cpu", function, *arguments), tolerance
    )


def program_text(function, *arguments):
    return function.lower(*arguments).compile().as_text()


def reported(pod, name):
    return next(each for each in pod._client.report().programs if each.name == f"jit_{name}")


def link_bytes(pod):
    """Bytes sent so far, by (chip, neighbour)."""
    chips = pod._client.status().chips
    return {(chip.chip, link.neighbour): link.bytes_sent for chip in chips for link in chip.links}


def buffers(pod):
    """How many arrays the chips' processes hold."""
    return sum(chip.buffers for chip in pod._client.status().chips)


def traffic_of(pod, work):
    before = link_bytes(pod)
    jax.block_until_ready(work())
    return {link: sent - before[link] for link, sent in link_bytes(pod).items()}


def chip_process(pod, chip):
    return psutil.Process(pod._client.status().chips[chip].process_id)


def pod_process(pod, module):
    family = psutil.Process(pod._controller.process.pid).children(recursive=True)
    (process,) = [each for each in family if is_alive(each) and module in each.cmdline()]
    return process


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=60, pause=0.05):
    """The default deadline only ends a hang. Give `seconds` where podsim promises a time."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(pause)


def require(condition, what):
    """Skips a test for want of something, except in CI, which has to provide it."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def write_script(folder, text, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return str(path)


def line_of(place, mark):
    """The one line with `mark` in it, of a file or of what `write_script` put in a folder."""
    file = place / "script.py" if place.is_dir() else place
    (number,) = [at for at, line in enumerate(file.read_text().splitlines(), 1) if mark in line]
    return f"{file}:{number}"


def podsim_command(*arguments, encoding="utf-8"):
    """As `podsim_process`, but in this process, which has imported everything already."""
    words, handler, status = list(map(str, arguments)), signal.getsignal(signal.SIGTERM), 0
    with captured("stdout", 1, encoding) as output, captured("stderr", 2, encoding) as errors:
        try:
            with mock.patch.object(sys, "argv", ["podsim", *words]):
                _cli.main()
        except SystemExit as ending:
            status = ending.code
        finally:
            signal.signal(signal.SIGTERM, handler)
    return subprocess.CompletedProcess(words, status, output.getvalue(), errors.getvalue())


@contextlib.contextmanager
def captured(name, descriptor, encoding):
    """What this process and its children write to a stream, once the block has ended."""
    text, earlier = io.StringIO(), os.dup(descriptor)
    with (
        tempfile.TemporaryFile("a+", encoding=encoding) as file,
        mock.patch.object(sys, name, file),
    ):
        os.dup2(file.fileno(), descriptor)
        try:
            yield text
        finally:
            os.dup2(earlier, descriptor)
            os.close(earlier)
            file.seek(0)
            text.write(file.read())


def podsim_process(*arguments, **options):
    return subprocess.run(
        [*PODSIM, *map(str, arguments)], capture_output=True, text=True, **options
    )
