"""Random programs in exact arithmetic, split over the pod, against one CPU device.

The soak test takes its length from PODSIM_SOAK_SECONDS, and its first seed from PODSIM_SOAK_SEED.
"""

import itertools
import os
import time

import pytest

from random_programs import Program

pytestmark = pytest.mark.usefixtures("pod")

SECONDS = float(os.environ.get("PODSIM_SOAK_SECONDS", 1800))
FIRST_SEED = int(os.environ.get("PODSIM_SOAK_SEED", 1000))

# Long runs found faults of XLA's partitioner with these.
FOUND = [5139, 5389, 5440, 5523, 5626, 6596]


@pytest.mark.parametrize("seed", [*range(12), *FOUND])
def test_a_random_program_gives_what_one_device_gives(seed):
    assert Program(seed).first_difference() is None


@pytest.mark.soak
@pytest.mark.timeout(SECONDS + 600)
def test_random_programs_for_half_an_hour(capsys):
    def report(line):
        with capsys.disabled():
            print(f"\n{line}", flush=True)

    failed, deadline = [], time.monotonic() + SECONDS
    for seed in itertools.count(FIRST_SEED):
        try:
            difference = Program(seed).first_difference()
        except Exception as error:
            difference = f"{type(error).__name__}: {error}"
        if difference:
            failed.append(seed)
            report(f"seed {seed}: {difference}")
        if time.monotonic() > deadline:
            break
    report(f"ran {seed - FIRST_SEED + 1} programs from seed {FIRST_SEED}, and {len(failed)} failed")
    assert not failed
