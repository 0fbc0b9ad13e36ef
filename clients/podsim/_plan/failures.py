"""What failures add to a long run, and how often to checkpoint against them.

The rates are those of v4 pods ("Resiliency at Scale", NSDI 2024), and are assumed of the rest.
"""

import math
from typing import NamedTuple

from chip_worker.hardware import CHIPS_OF_A_HOST, Slice

_DAY = 86_400


class Rates(NamedTuple):
    """The percentage of each kind of part that fails in a day."""

    hosts: float = 0.08
    cables: float = 0.005
    switches: float = 0.04


# To notice, start the job and compile it again. No source gives it.
RESTART_SECONDS = 600.0


class Outlook(NamedTuple):
    failures_per_day: float
    checkpoint_every: int | None  # In steps. With no failures there is no best.
    goodput: float


def outlook(
    slice_: Slice, step_seconds: float, state_bytes: int, rates: Rates, restart_seconds: float
) -> Outlook:
    """`state_bytes` are of one device. Every failure stops the job, and costs it a restart."""
    chip, per_day = slice_.chip, _failures_per_day(slice_, rates)
    if not per_day:
        return Outlook(0, None, 1)
    between, size = _DAY / per_day, state_bytes * chip.devices
    # Steps wait while the state is copied to the hosts, which then write it out beside them.
    pause, writing = size / (chip.pcie_gbps * 1e9), chip.storage_seconds(size)
    recovery = restart_seconds + writing + (chip.rewire_seconds if slice_.switches else 0)

    def goodput(steps: int) -> float:
        """Daly's expected time for a stretch between checkpoints (FGCS 22, 2006)."""
        work = steps * step_seconds
        if (recovery + writing + work + pause) / between > 500:  # It would overflow, and is 0.
            return 0.0
        tries = math.expm1((work + pause) / between)
        # A checkpoint counts only once it is written, so a failure also loses that long.
        return work / (between * math.exp((recovery + writing) / between) * tries)

    best = math.sqrt(2 * pause * between) / step_seconds  # Young's interval (CACM 17, 1974).
    least = max(1, math.ceil(writing / step_seconds))
    steps = max((max(least, near(best)) for near in (math.floor, math.ceil)), key=goodput)
    return Outlook(per_day, steps, goodput(steps))


def _failures_per_day(slice_: Slice, rates: Rates) -> float:
    in_host = slice_.chip.chips_per_host if slice_.is_of_gpus else CHIPS_OF_A_HOST
    hosts = math.ceil(slice_.chips / in_host)
    cables = slice_.chips * len(slice_.topology)
    return (hosts * rates.hosts + cables * rates.cables + slice_.switches * rates.switches) / 100
