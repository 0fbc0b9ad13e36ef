"""What is in the state folder survives the controller, and a full disk."""

import contextlib
import subprocess
import tarfile
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

import podsim
import training
from helpers import assert_close, eventually, normal, pod_process, require
from pod_controller.jobs.store import Store
from pod_proto import checkpoints
from resets import reset_link


def unpack(name, folder):
    with tarfile.open(Path(__file__).parent / name) as archive:
        archive.extractall(folder, filter="data")


def drifting(size):
    def drift(state, batch):
        state = state * 0.99 + batch.sum(0) * state[::-1].mean() ** 2
        return state, {"loss": state[:8].sum()}

    return training.Task(drift, normal(size), normal(40))


@pytest.mark.slow
def test_a_job_survives_its_controller_even_in_mid_checkpoint(tmp_path):
    task, options = drifting(2**23), {"steps": 12, "checkpoint_every": 2, "strategy": "dp"}
    with podsim.launch("v5e:2x1", state_dir=tmp_path) as pod:
        first, second = (task.submit(pod, **options) for _ in range(2))
        chosen = first.report().sharding
        eventually(lambda: first.status().step >= 5, 60)
        controller, folder = (
            pod_process(pod, "pod_controller.server.main"),
            tmp_path / "jobs" / first.id,
        )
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

    with podsim.launch("v5e:2x1", state_dir=tmp_path) as pod:
        with pytest.raises(podsim.PodsimError, match="Another pod is using the state folder"):
            podsim.launch("v5e-1", state_dir=tmp_path)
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
            drifting(2**22).submit(pod, strategy="dp")
        job = task.submit(pod, steps=10**6, checkpoint_every=20, strategy="dp")
        eventually(lambda: len(job.status().checkpoints) == 2, 60)
        eventually(
            lambda: fill(small_disk) or "could not be written" in str(job.status().notes), 60
        )
        stored, reached = job.status().checkpoints, job.status().step + 25
        with pytest.raises(podsim.PodsimError, match="cannot be stored"):
            task.submit(pod, strategy="dp")
        pod.faults.kill_chip(0)
        eventually(lambda: job.status().step > reached, 120)
        assert job.status().checkpoints == stored
        job.cancel()
        steps, losses = job.status().step, training.losses(job)
        (small_disk / "filler").unlink()
        calm, resumed = (
            task.submit(pod, steps=steps + 1, resume_from=x, strategy="dp") for x in (None, job)
        )
        assert training.losses(calm)[:-1] == losses
        assert training.bits(calm.result()) == training.bits(resumed.result())

        for each in pod.jobs():
            each.delete()
        # There is room for its initial state and two checkpoints, and the result would be a third.
        large = training.Task(lambda x, batch: (x + 1, {}), np.zeros(9 << 16, "f4"), np.ones(16))
        assert set(large.submit(pod, steps=5, checkpoint_every=1, strategy="dp").result()) == {5}


def endless_third_step(state, batch):
    return jax.lax.while_loop(lambda x: x == 3, abs, state + 1), {"loss": state}


@pytest.mark.slow
def test_a_state_folder_of_format_1_opens_whole_and_closing_saves_a_job_in_mid_step(tmp_path):
    """It has `training.counter` twice: finished after 4 steps, and stopped on the way to 300."""
    unpack("state-folder-1.tar.gz", tmp_path)
    with podsim.launch("v5e-1", state_dir=tmp_path) as pod:
        finished, stopped = pod.jobs()
        assert (finished.name, finished.result()) == ("finished", {"state": 4})
        assert finished.report().sharding.mesh == {"data": 1, "fsdp": 1, "tensor": 1}
        assert finished.trace(tmp_path / "profiles").exists()
        assert training.losses(finished) == [0, 1, 2, 3]
        assert training.losses(stopped) == list(range(300))
        assert (stopped.status().restarts, stopped.status().notes[1:]) == (1, [])

        stuck = training.Task(endless_third_step, np.float32(0), np.ones(16))
        job = stuck.submit(pod, strategy="dp")
        eventually(lambda: job.status().step == 2, 60)
    (file,) = tmp_path.glob(f"jobs/{job.id}/*.safetensors")
    saved, status = checkpoints.load(file.read_bytes()), Store(tmp_path).record(job.id).status
    assert (saved.step, saved.arrays) == (2, {"state": 2})
    assert (status.state, status.restarts, list(status.notes)) == ("queued", 0, [])


@pytest.mark.slow
def test_the_jobs_of_release_0_1_0_go_on_even_through_resets_of_their_links(tmp_path):
    """Each step adds 1 to `n` and 2 to `w`, and folds 1 into `key`."""
    unpack("state-folder-0.1.0.tar.gz", tmp_path)
    (tmp_path / "chip.toml").write_text("hbm_gib = 1")
    # With shared memory, no message of this job would need the streams that are reset.
    options = {"chip": tmp_path / "chip.toml", "state_dir": tmp_path, "transport": "grpc"}
    with podsim.launch("v5e:2x1", **options) as pod:
        jobs = {job.name: job for job in pod.jobs()}
        running = jobs["running"]
        for chip in (0, 1, 0, 1):
            reached = running.status().step + 3
            eventually(lambda reached=reached: running.status().step > reached, 120)
            eventually(lambda chip=chip: reset_link(pod, chip, 1 - chip), 60)
        running.cancel()
        status = running.status()
        assert training.losses(running) == list(range(status.step))
        saved = checkpoints.load(Path(status.checkpoints[-1]).read_bytes())
        assert (set(saved.arrays["w"].flat), status.restarts) == ({2 * status.step}, 1)

        for name, steps in (("succeeded", 4), ("queued", 3)):
            result = jobs[name].result()
            with jax.default_device(jax.devices("cpu")[0]):
                key = jax.random.key(7)
                for _ in range(steps):
                    key = jax.random.fold_in(key, 1)
                assert training.bits(result["key"]) == training.bits(key)
            assert (result["n"], set(result["w"].flat)) == (steps, {2 * steps})
            assert str(jax.random.key_impl(result["rbg"])) == "rbg"
            assert jobs[name].report().sharding.mesh["fsdp"] == 2
        for name, complaint in (
            ("failed", "The torus is partitioned"),
            ("cancelled", "was cancelled"),
            ("script.py", "is a script"),
            ("built-in chip", "is for v5e-1, and this pod is v5e:2x1"),
        ):
            with pytest.raises(podsim.PodsimError, match=complaint):
                jobs[name].result()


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
