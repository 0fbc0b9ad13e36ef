"""Where slices go in a pod, and in which order jobs get them."""

import random

import pytest

from chip_worker.errors import PodError
from chip_worker.hardware import CUT, parse_slice
from pod_controller.fleet import placement
from pod_controller.jobs import slices


@pytest.mark.parametrize(
    ("pod", "wanted"),
    [("v5e-32", "v5e-8"), ("v5e-32", "v5e:8x2"), ("v5e-256", "v5e-128"), ("v4:4x4x8", "v4:2x2x4")],
)
def test_blocks_fill_the_pod_and_use_only_its_links(pod, wanted):
    pod, wanted, busy = parse_slice(pod), parse_slice(wanted), set()
    while chips := placement.choose(pod, wanted, barred=busy):
        busy.update(chips)
        for number, chip in enumerate(chips):
            neighbours = {chips[other] for other in wanted.fabric.neighbours(number)}
            assert neighbours <= set(pod.fabric.neighbours(chip))
    assert busy == set(range(pod.chips))


def test_cubes_make_a_slice_wherever_they_stand():
    pod, wanted = parse_slice("v4:4x8x8"), parse_slice("v4:4x4x8_twisted")
    chips = placement.choose(pod, wanted, barred={pod.cubes[1][0], pod.cubes[2][5]})
    assert [[chips[x] for x in cube] for cube in wanted.cubes] == [pod.cubes[0], pod.cubes[3]]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("v5e-32", "it is 4x8 chips, and the pod is 4x4"),
        ("v5e-8+wrap", "needs links that wrap"),
        ("v4-8", "no part of this pod"),
        ("v5e-5", "no slice"),
    ],
)
def test_a_slice_that_the_pod_lacks_is_refused(name, complaint):
    with pytest.raises(PodError, match=complaint):
        slices.asked_for(name, parse_slice("v5e-16"))


def test_a_small_job_goes_ahead_only_where_it_holds_up_no_older_one():
    pod, half, quarter = map(parse_slice, ("v5e-16", "v5e-8", "v5e-4"))
    waiting = [("old", half), ("a", quarter), ("b", quarter)]
    # The old one waits for the left half, so the free quarter there is not for the others.
    assert list(slices.grant(pod, waiting, busy=[0, 10, 11])) == [("a", [2, 3, 6, 7])]


def test_one_that_waits_behind_another_has_its_claim_too():
    pod, quarter, one = map(parse_slice, ("v5e-8", "v5e-4", "v5e-1"))
    waiting = [("a", quarter), ("whole", pod), ("young", one)]
    assert list(slices.grant(pod, waiting, busy=[0, 4])) == []


def test_a_block_that_a_cut_partitions_is_the_last_resort():
    pod, pair = parse_slice("v5e-4").with_fault(0, 1, CUT), parse_slice("v5e:2x1")
    assert placement.choose(pod, pair) == [2, 3]
    assert placement.choose(pair.with_fault(0, 1, CUT), pair) == [0, 1]


@pytest.mark.parametrize("seed", range(5))
def test_a_stream_of_small_jobs_starves_no_large_one(seed):
    dice, pod, longest = random.Random(seed), parse_slice("v5e-16"), 5
    small = [parse_slice(name) for name in ("v5e-1", "v5e-4")]
    waiting, running, started = {}, {}, {}
    for now in range(60):
        running = {job: x for job, x in running.items() if x[0] > now}
        if now == 10:
            waiting["large"] = parse_slice(dice.choice(["v5e-8", "v5e-16"]))
        waiting[now] = dice.choice(small)
        busy = [chip for _, chips in running.values() for chip in chips]
        assert len(busy) == len(set(busy))
        for job, chips in list(slices.grant(pod, waiting.items(), busy)):
            running[job], started[job] = (now + dice.randint(2, longest), chips), now
            del waiting[job]
    assert 10 <= started["large"] <= 10 + 2 * longest
