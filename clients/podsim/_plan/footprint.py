"""The electricity that a long run takes from the grid, and the carbon that goes with it."""

from typing import NamedTuple

from chip_worker.hardware import Slice, brief
from podsim._errors import PodsimError

# A data centre's power over that of its machines. Google reports this for 2024 and 2025.
PUE = 1.09

# Grams of CO2e for a kWh of each region's own grid in 2024, before any purchase of clean energy
# (GoogleCloudPlatform/region-carbon-info@49f3f26, Apache-2.0).
GRIDS = {
    "asia-northeast1": 453,
    "europe-west4": 209,
    "us-central1": 413,
    "us-central2": 372,
    "us-east1": 576,
    "us-east5": 323,
    "us-south1": 303,
    "us-west1": 79,
    "us-west4": 357,
}
GRID = "us-central1"

_MOST_GRAMS = 2000  # Twice those of coal.
_JOULES_IN_A_MWH = 3.6e9


class Footprint(NamedTuple):
    mwh: float
    tonnes_co2e: float


def grams_per_kwh(grid: str) -> float:
    """Of a region's name, or of a number."""
    if grid.lower() in GRIDS:
        return GRIDS[grid.lower()]
    if grid.replace(".", "", 1).isdecimal() and float(grid) <= _MOST_GRAMS:
        return float(grid)
    raise PodsimError(
        f"--grid takes one of {', '.join(GRIDS)}, or grams of CO2e for a kWh up to "
        f"{_MOST_GRAMS:,}, and not {brief(grid)}."
    )


def footprint(slice_: Slice, joules: float, seconds: float, pue: float, grams: float) -> Footprint:
    """`joules` are the chips' own. A part of a host has its share of that host's power."""
    hosts = slice_.chips / slice_.chip.chips_per_host
    mwh = pue * (joules + hosts * slice_.chip.host_watts * seconds) / _JOULES_IN_A_MWH
    return Footprint(mwh, mwh * grams / 1000)
