"""A job goes through a thousand faults, which hit it at any moment, recovery included."""

import collections
import contextlib
import random
import re
from pathlib import Path

import psutil
import pytest

import podsim
import training
from helpers import eventually
from pod_proto import checkpoints
from resets import reset_control, reset_link

FAULTS = 1000
OPTIONS = {"steps": 10**6, "checkpoint_every": 3, "strategy": {"fsdp": 2, "tensor": 2}}
LINKS = [(0, 1), (0, 2), (1, 3), (2, 3)]

# Those that take seconds to recover from come less often.
WEIGHTS = {
    "controller": 3,
    "freeze": 2,
    "kill": 8,
    "cube": 5,
    "control reset": 3,
    "link reset": 35,
    "cut": 22,
    "slow": 22,
}


def until_whole(pod):
    eventually(lambda: len(pod._client.status().chips) == 4)


def inflict(kind, pod, dice):
    """False if there was nothing to break."""
    chip, link = dice.randrange(4), dice.sample(dice.choice(LINKS), 2)
    if kind in ("kill", "freeze"):
        getattr(pod.faults, f"{kind}_chip")(chip)
    elif kind == "cube":
        pod.faults.kill_cube(chip)
    elif kind == "control reset":
        eventually(lambda: reset_control(pod, chip))
    elif kind == "link reset":
        until_whole(pod)
        return reset_link(pod, *link)  # A stream is opened again only when it is next needed.
    else:
        pod.faults.repair()  # Two cuts would partition it.
        pod.faults.cut_link(*link) if kind == "cut" else pod.faults.slow_link(*link, 5)
    return True


def memory(pod):
    """Of the processes that outlive chips: the controller, its compiler and Ray's own."""
    total = 0
    for process in psutil.Process(pod._controller.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if not re.search("ray::|default_worker", str(process.cmdline()[:3])):
                total += process.memory_full_info().uss
    return total


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_thousand_random_faults(tmp_path, tiny_cubes, transport):
    """One controller has the whole second half, so that its memory has the time to grow.

    Only under `grpc` are this job's messages in the streams when they are reset.
    """

    def launch():
        options = {"chip": tiny_cubes, "spare_cubes": 1, "transport": transport}
        return podsim.launch("v4:2x2x1", state_dir=tmp_path, **options)

    def advance(steps):
        reached = job.status().step + steps
        eventually(lambda: job.status().step >= reached, 60, pause=0.02)

    dice, task, pod = random.Random(0), training.mlp(), launch()
    made, sizes = collections.Counter(), {}
    try:
        job = task.submit(pod, **OPTIONS)
        while (number := made.total() + 1) <= FAULTS:
            advance(dice.choice([0, 1, 1, 2]))
            weights = WEIGHTS | ({"controller": 0} if number > FAULTS // 2 else {})
            (kind,) = dice.choices(list(weights), list(weights.values()))
            if kind == "controller":
                training.kill_controller(pod)
                pod = launch()
                job = pod.job(job.id)
            elif not inflict(kind, pod, dice):
                continue
            made[kind] += 1
            if number % 100 == 0:
                advance(1)
                sizes[number] = memory(pod)
                print(number, job.status().step, job.status().restarts, sizes[number] >> 20, "MiB")
        advance(1)
        job.cancel()
        pod.faults.repair()
        status = job.status()
        calm = task.submit(pod, **OPTIONS | {"steps": status.step})
        assert training.losses(job) == training.losses(calm)
        files = [Path(each.status().checkpoints[-1]).read_bytes() for each in (job, calm)]
        assert len({tuple(training.bits(checkpoints.load(x).arrays)) for x in files}) == 1
    finally:
        pod.close()
    print(dict(made))
    assert made.keys() == WEIGHTS.keys()
    assert made["link reset"] > 100
    assert status.restarts > 100
    assert sizes[FAULTS] < 1.05 * sizes[600]
