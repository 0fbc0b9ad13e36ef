"""Jobs on parts of one pod, and on cubes with spares."""

import re

import pytest

import podsim
import training
from helpers import buffers, eventually, podsim_command, write_script
from scraping import Scrape

OPTIONS = {"steps": 12, "checkpoint_every": 3, "strategy": "fsdp"}


def outcome(job):
    return [(x.metrics, x.seconds) for x in job.watch()], training.bits(job.result())


def endless(pod, name):
    job = training.counter().submit(pod, steps=10**6, slice=name)
    eventually(lambda: job.status().step)
    return job


@pytest.mark.slow
def test_two_jobs_have_the_bits_of_a_run_alone_and_a_fault_hits_only_one(service):
    with podsim.launch("v5e-4") as own:
        alone = outcome(training.mlp().submit(own, **OPTIONS))
    held, blocker = buffers(service), endless(service, None)
    jobs = [training.mlp().submit(service, slice="v5e-4", **OPTIONS) for _ in range(2)]
    blocker.cancel()
    service.faults.kill_chip(5, at_step=8)
    assert [outcome(job) for job in jobs] == [alone, alone]
    first, second = (job.status() for job in jobs)
    assert (first.chips, second.chips) == ([0, 1, 2, 3], [4, 5, 6, 7])
    assert second.started_at < first.ended_at
    assert (first.restarts, first.notes, second.restarts) == (0, [], 1)
    assert "Lost chip 5" in second.notes[0]
    eventually(lambda: buffers(service) <= held)


def test_jobs_run_at_once_and_a_large_one_keeps_its_turn(service):
    first, second = endless(service, "v5e-4"), endless(service, "v5e:2x1")
    large = training.counter().submit(service)
    small = training.counter().submit(service, slice="v5e-1")
    scrape, top = Scrape(service), podsim_command("top", "--once", "--address", service.address)
    assert [x.status().state for x in (large, small)] == ["queued", "queued"]
    owners = {x.labels["chip"]: x.labels["job_id"] for x in scrape.select("podsim_chip_job_info")}
    assert owners == dict.fromkeys("0123", first.id) | dict.fromkeys("45", second.id)
    assert re.search(rf"{first.id} .* on v5e-4, chips 0-3", top.stdout)
    assert scrape.value("podsim_chip_hbm_used_bytes", chip=4) > 0
    first.cancel()
    second.cancel()
    assert large.result() == small.result() == 4
    assert large.status().ended_at <= small.status().started_at
    assert small.report().slice.chips == 1


@pytest.mark.slow
def test_a_script_sees_only_its_part(service, tmp_path):
    training.mlp().submit(service, steps=1).result()  # Its peak is not the script's.
    other = endless(service, "v5e-4")
    body = """
        import jax, jax.numpy as jnp
        assert jax.devices()[0].memory_stats()["peak_bytes_in_use"] < 1 << 16
        x = jax.pmap(lambda x: jax.lax.psum(x, "a"), "a")(jnp.ones((4, 1024)))
        used = jax.devices()[3].memory_stats()["bytes_in_use"]
        print([each.id for each in jax.devices()], x.max(), used)
    """
    where = "--address", service.address, "--slice", "v5e-4"
    result = podsim_command("run", *where, write_script(tmp_path, body))
    assert re.fullmatch(r"\[0, 1, 2, 3\] 4.0 [1-9]\d+\n", result.stdout), result.stderr
    assert other.status().state == "running"


def test_a_repair_at_a_step_waits_for_the_job_that_has_the_fault(service):
    other = endless(service, "v5e-4")
    service.faults.cut_link(4, 5)
    service.faults.repair(at_step=3)
    reached = other.status().step + 5
    eventually(lambda: other.status().step > reached)
    seconds = [x.seconds for x in training.counter().submit(service, slice="v5e-4").watch()]
    assert seconds[0] == seconds[1] > seconds[2] == seconds[3]


def test_what_the_pod_lacks_is_refused(service):
    with pytest.raises(podsim.PodsimError, match="v5e-16 cannot be carved out of"):
        training.counter().submit(service, slice="v5e-16")
    with pytest.raises(podsim.PodsimError, match=r"no cube 0: .* has none"):
        service.faults.kill_cube(0)
    with pytest.raises(ValueError, match="can have no spare cubes"):
        podsim.launch("v5e-4", spare_cubes=1)


@pytest.mark.slow
def test_a_spare_takes_the_place_of_a_lost_cube(tiny_cubes):
    with podsim.launch("v4:2x2x1", chip=tiny_cubes, spare_cubes=1) as pod:
        calm = training.mlp().submit(pod, slice="v4:1x1x2", **OPTIONS)
        expected = outcome(calm)
        pod.faults.kill_cube(1, at_step=6)
        job = training.mlp().submit(pod, slice="v4:1x1x2", **OPTIONS)
        assert outcome(job) == expected
        assert "the switches bring in a spare" in job.status().notes[0]

        goodput, step = job.report().goodput, expected[0][0][1]
        assert calm.report().goodput.share == 1
        assert (goodput.lost_steps, goodput.rewiring_seconds) == (2, 10)
        assert goodput.lost_seconds == pytest.approx(2 * step)
        assert goodput.share == pytest.approx(12 * step / (14 * step + 10), rel=1e-3)
        assert goodput.restoring_seconds > 0
        assert "goodput" in str(job.report())

        scrape = Scrape(pod)
        assert scrape.select("podsim_cube_info", cube=4, place=1, state="in use")
        assert scrape.select("podsim_cube_info", cube=1, state="broken")
        assert scrape.select("podsim_circuit_info", axis="x", cube=0, next_cube=4)
        top = podsim_command("top", "--once", "--address", pod.address).stdout
        assert "0 spare cube(s)   1 broken" in top

        pod.faults.kill_cube(2, at_step=2)
        unspared = training.counter().submit(pod)
        assert unspared.result() == 4
        assert "with no spare" in unspared.status().notes[0]
        pod.faults.repair()
        eventually(lambda: Scrape(pod).value("podsim_spare_cubes") == 1)

        pod.faults.kill_cube(0, at_step=2)
        pod.faults.repair(at_step=2)
        endless(pod, "v4:1x1x2")
        eventually(lambda: Scrape(pod).values("podsim_cube_info", cube=0, state="spare"))
        circuits = [x.labels for x in Scrape(pod).select("podsim_circuit_info")]
        assert len({(x["axis"], x["next_cube"]) for x in circuits}) == len(circuits)
