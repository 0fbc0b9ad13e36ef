"""Goodput in a plan, against a run whose failures are drawn at random."""

import numpy as np
import pytest

from chip_worker.hardware import parse_slice
from podsim._plan import failures

POD, STEP, STATE = parse_slice("v4:16x16x16"), 5.0, 20 << 30


def simulated_goodput(steps, per_day, restart):
    """A checkpoint is usable once it has been written, which goes on beside the next steps."""
    chip = POD.chip
    stretch, writing = steps * STEP + STATE / (chip.pcie_gbps * 1e9), chip.storage_seconds(STATE)
    lives = np.random.default_rng(0).exponential(86_400 / per_day, 200_000)
    working = lives - (restart + chip.rewire_seconds + writing) - writing
    return (np.maximum(working, 0) // stretch).sum() * steps * STEP / lives.sum()


def test_goodput_is_that_of_a_simulated_run_and_the_interval_is_the_best():
    outlook = failures.outlook(POD, STEP, STATE, failures.Rates(hosts=2), 300)
    assert outlook.failures_per_day == pytest.approx((1024 * 2 + 12288 * 0.005 + 48 * 0.04) / 100)
    best, shorter, longer = (
        simulated_goodput(round(outlook.checkpoint_every * x), outlook.failures_per_day, 300)
        for x in (1, 0.5, 2)
    )
    assert outlook.goodput == pytest.approx(best, rel=0.002)
    assert best > max(shorter, longer)


def test_no_failures_cost_nothing_and_too_many_cost_everything():
    assert failures.outlook(POD, STEP, STATE, failures.Rates(0, 0, 0), 300) == (0, None, 1)
    assert failures.outlook(POD, STEP, STATE, failures.Rates(hosts=100), 1e7).goodput == 0
