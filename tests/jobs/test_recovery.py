"""What is in the state folder survives the controller, and a full disk."""

import contextlib
import sqlite3
import subprocess
import tarfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import podsim
import training
from helpers import assert_close, eventually, normal, pod_process, require
from pod_proto import checkpoints

STORED = Path(__file__).parent / "state-folder-1.tar.gz"


def drifting(size):
    def drift(state, batch):
        state = state * 0.99 + batch.sum(0) * state[::-1].mean() ** 2
        return state, {"loss": state[:8].sum()}

    return training.Task(drift, normal(size), normal(40))


@pytest.mark.slow
def test_a_job_survives_its_controller_even_in_mid_checkpoint(tmp_path):
    task, options = drifting(2**23), {"steps": 12, "checkpoint_every": 2}
    with podsim.launch("v5e:2x1", state_dir=tmp_path) as pod:
        first, second = (task.submit(pod, **options) for _ in range(2))
        chosen = first.report().sharding
        eventually(lambda: first.status().step >= 5, 60)
        controller, folder = pod_process(pod, "pod_controller.main"), tmp_path / "jobs" / first.id
        while True:  # Until it is caught in the act.
            eventually(lambda: list(folder.glob(".unfinished*")), pause=0.001)
            controller.suspend()
            if list(folder.glob(".unfinished*")):
                break
            controller.resume()
        controller.kill()
        with pytest.raises(podsim.PodsimError, match="has gone"):
            list(first.watch())
    newest = max(folder.glob("*.safetensors"))
    newest.write_bytes(newest.read_bytes()[:-5])

    with podsim.launch("v5e-1", state_dir=tmp_path) as pod:
        with pytest.raises(podsim.PodsimError, match="is for v5e:2x1, and this pod is v5e-1"):
            pod.job(first.id).result()
        with pytest.raises(podsim.PodsimError, match="Another pod is using the state folder"):
            podsim.launch("v5e-1", state_dir=tmp_path)

    with podsim.launch("v5e:2x1", state_dir=tmp_path) as pod:
        first, second = pod.jobs()
        assert [update.step for update in first.watch()] == list(range(1, 13))
        assert list(first.watch()) == list(second.watch())
        assert training.bits(first.result()) == training.bits(second.result())
        assert (first.status().restarts, second.status().restarts) == (1, 0)
        assert f"{newest.name} is damaged" in first.status().notes[-1]
        assert first.report().sharding == chosen
    assert sorted(each.suffix for each in folder.glob("*.*")) == [".damaged", *[".safetensors"] * 2]


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    require(subprocess.run(mount, capture_output=True).returncode == 0, "the right to mount")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


@pytest.mark.slow
def test_a_full_disk_loses_nothing(small_disk):
    task = drifting(2**16)
    with podsim.launch("v5e-1", state_dir=small_disk) as pod:
        with pytest.raises(podsim.PodsimError, match=r"cannot be stored.*takes 16\.0\d MiB"):
            drifting(2**22).submit(pod)
        job = task.submit(pod, steps=10**6, checkpoint_every=20)
        eventually(lambda: len(job.status().checkpoints) == 2)
        eventually(lambda: fill(small_disk) or "could not be written" in str(job.status().notes))
        stored, reached = job.status().checkpoints, job.status().step + 25
        with pytest.raises(podsim.PodsimError, match="cannot be stored"):
            task.submit(pod)
        pod.faults.kill_chip(0)
        eventually(lambda: job.status().step > reached, 30)
        assert job.status().checkpoints == stored
        job.cancel()
        steps, losses = job.status().step, training.losses(job)
        (small_disk / "filler").unlink()
        calm, resumed = (task.submit(pod, steps=steps + 1, resume_from=x) for x in (None, job))
        assert training.losses(calm)[:-1] == losses
        assert training.bits(calm.result()) == training.bits(resumed.result())


@pytest.mark.slow
def test_a_state_folder_of_format_1_opens_whole(tmp_path):
    """It has `training.counter` twice: finished after 4 steps, and stopped on the way to 300."""
    with tarfile.open(STORED) as archive:
        archive.extractall(tmp_path, filter="data")
    with podsim.launch("v5e-1", state_dir=tmp_path) as pod:
        finished, stopped = pod.jobs()
        assert (finished.name, finished.result()) == ("finished", {"state": 4})
        assert finished.report().sharding.mesh == {"data": 1, "fsdp": 1, "tensor": 1}
        assert training.losses(finished) == [0, 1, 2, 3]
        assert training.losses(stopped) == list(range(300))
        assert (stopped.status().restarts, stopped.status().notes[1:]) == (1, [])


def test_a_newer_or_broken_store_is_left_alone(tmp_path):
    store = tmp_path / "jobs.sqlite"
    with contextlib.closing(sqlite3.connect(store)) as database:
        database.execute("PRAGMA user_version = 2")
    for content, complaint in ((store.read_bytes(), "has format 2"), (b"x" * 999, "Cannot open")):
        store.write_bytes(content)
        with pytest.raises(podsim.PodsimError, match=complaint):
            podsim.launch("v5e-1", state_dir=tmp_path)
        assert store.read_bytes() == content


def test_a_checkpoint_keeps_every_type_and_shows_any_damage(tmp_path):
    types = (bool, ml_dtypes.int4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e3m4, "u8", "c8")
    arrays = {
        f"{at}{shape}": np.abs(normal(*shape, 1)[..., 0]).astype(dtype)
        for at, dtype in enumerate(types)
        for shape in ((), (0, 2), (2, 3))
    }
    checkpoints.save(checkpoints.Checkpoint(9, arrays, {"4()": "rbg"}), tmp_path / "file")
    content = (tmp_path / "file").read_bytes()
    loaded = checkpoints.load(content)
    assert (loaded.step, loaded.key_implementations) == (9, {"4()": "rbg"})
    assert_close(loaded.arrays, arrays, 0)
    for damaged in (b"", content[:-1], content[:-1] + b"\xff", content.replace(b'p":"9', b'p":"8')):
        with pytest.raises(checkpoints.CheckpointError, match="is damaged"):
            checkpoints.load(damaged)
    with pytest.raises(checkpoints.CheckpointError, match="has format 2"):
        checkpoints.load(content.replace(b'version":"1', b'version":"2'))
