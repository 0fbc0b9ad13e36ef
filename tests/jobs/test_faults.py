"""A job comes through faults with the bits of an undisturbed run."""

from pathlib import Path

import jax
import numpy as np
import pytest
from jax.errors import JaxRuntimeError

import podsim
import training
from helpers import (
    buffers,
    chip_process,
    eventually,
    is_alive,
    link_bytes,
    make_mesh,
    per_device,
    traffic_of,
)
from pod_controller.jobs.training import MOST_RESTARTS

OPTIONS = {"steps": 8, "checkpoint_every": 3, "strategy": {"fsdp": 4, "tensor": 2}}


@pytest.fixture(scope="module")
def undisturbed(pods):
    job = training.mlp().submit(pods("v5e-8+wrap"), **OPTIONS)
    return list(job.watch()), training.bits(job.result())


@pytest.fixture(autouse=True)
def repaired(service):
    yield
    service.faults.repair()


@pytest.mark.parametrize(("fault", "cause"), [("kill_chip", "ended"), ("freeze_chip", "frozen")])
def test_a_job_survives_a_lost_chip(service, undisturbed, fault, cause):
    process, used = chip_process(service, 3), service._client.memory(3).used_bytes
    held = buffers(service)
    getattr(service.faults, fault)(3, at_step=5)
    job = training.mlp().submit(service, **OPTIONS)
    assert (list(job.watch()), training.bits(job.result())) == undisturbed
    status = job.status()
    assert status.restarts == 1
    assert "after step 4: Lost chip 3 at (1, 1)" in status.notes[0]
    assert cause in status.notes[0]
    assert not is_alive(process)
    assert service._client.memory(3).used_bytes == used
    eventually(lambda: buffers(service) <= held)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(service):
    job = training.counter().submit(service, steps=5, checkpoint_every=3, strategy="dp")
    assert job.result() == 5
    newest = Path(job.status().checkpoints[-1])
    newest.write_bytes(newest.read_bytes()[:-1] + b"\x41")
    with pytest.raises(podsim.PodsimError, match=r"damaged or missing. That of step 3 is whole"):
        job.result()
    again = training.counter().submit(service, steps=5, strategy="dp", resume_from=job)
    assert training.losses(again) == [3, 4]


def test_damaged_inputs_fail_the_job(service):
    running, queued = (training.counter().submit(service, steps=10**6) for _ in range(2))
    file = Path(service._client.status().state_folder, "jobs", queued.id, "inputs/arrays")
    file.write_bytes(file.read_bytes()[::-1])
    running.cancel()
    with pytest.raises(podsim.PodsimError, match="stored inputs are damaged"):
        queued.result()


@pytest.mark.parametrize("fault", [("cut_link", 0, 1), ("slow_link", 1, 0, 100)], ids=str)
def test_a_faulty_link_costs_time_and_changes_no_bit(service, undisturbed, fault):
    getattr(service.faults, fault[0])(*fault[1:], at_step=5)
    before = link_bytes(service)
    job = training.mlp().submit(service, **OPTIONS)
    updates, (expected, bits) = list(job.watch()), undisturbed
    assert (updates[:4], training.bits(job.result())) == (expected[:4], bits)
    assert all(x.seconds > 1.05 * expected[0].seconds for x in updates[4:])
    program = job.report().programs[0]
    assert program.seconds == pytest.approx(np.mean([x.seconds for x in updates]))
    for link in program.links:  # The model takes the chips' own detours.
        ends = link.chip, link.neighbour
        assert link_bytes(service)[ends] - before[ends] == pytest.approx(8 * link.bytes, abs=8)
    assert job.status().restarts == 0


def test_scripts_are_routed_around_cuts_too(pod):
    def shuffle(x):
        return jax.lax.psum(jax.lax.all_to_all(x, "a", 1, 1, tiled=True), "a")

    function, x = per_device(shuffle, make_mesh(a=8)), np.arange(8 * 64.0).reshape(8, 64)
    expected = np.asarray(function(x))

    def seconds():
        return next(x.seconds for x in pod._client.report().programs if x.name == "jit_shuffle")

    healthy = seconds()
    for link in ((0, 1), (2, 4), (0, 6)):
        pod.faults.cut_link(*link)
    sent = traffic_of(pod, lambda: np.testing.assert_array_equal(function(x), expected))
    assert {link for link in sent if not sent[link]} >= {(0, 1), (1, 0), (4, 2), (0, 6)}
    assert seconds() > healthy


def test_a_partitioned_torus_fails_clearly(pod):
    for neighbour in (1, 2, 6):
        pod.faults.cut_link(0, neighbour)
    complaint = "partitioned: with the links 0-1, 0-2, 0-6 cut, no route leads from chip 0"
    held, job = buffers(pod), training.counter().submit(pod)
    with pytest.raises(podsim.PodsimError, match=complaint):
        list(job.watch())
    assert job.status().state == "failed"
    eventually(lambda: buffers(pod) <= held)
    with pytest.raises(JaxRuntimeError, match=complaint):
        np.asarray(per_device(lambda x: jax.lax.psum(x, "a"), make_mesh(a=8))(np.ones(8)))
    pod.faults.repair()
    assert training.counter().submit(pod).result() == 4


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda faults: faults.kill_chip(8), "no chip 8.*0 to 7"),
        (lambda faults: faults.freeze_chip("a"), "whole numbers"),
        (lambda faults: faults.cut_link(0, 3), "No link joins chips 0 and 3.*are 1, 2, 6"),
        (lambda faults: faults.slow_link(0, 1, 0.1), "how many times slower"),
        (lambda faults: faults.slow_link(0, 1, float("nan")), "not nan"),
        (lambda faults: faults.kill_chip(0, at_step=0), "count from 1"),
    ],
)
def test_an_impossible_fault_is_refused(service, fault, complaint):
    with pytest.raises(podsim.PodsimError, match=complaint):
        fault(service.faults)


@pytest.mark.slow
def test_restarts_are_bounded(service):
    for step in range(1, MOST_RESTARTS + 2):
        service.faults.kill_chip(0, at_step=step)
    job = training.counter().submit(service, steps=20, strategy="dp")
    with pytest.raises(podsim.PodsimError, match=r"Gave up after 10 restarts.*Lost chip 0"):
        job.result()
    assert job.status().restarts == MOST_RESTARTS
    assert training.counter().submit(service).result() == 4


@pytest.mark.slow
def test_neighbours_that_die_together_are_both_replaced(service, undisturbed):
    for chip in (0, 1, 2):
        service.faults.kill_chip(chip, at_step=2)
    job = training.mlp().submit(service, **OPTIONS)
    assert (list(job.watch()), training.bits(job.result())) == undisturbed
