"""What a search finds, and what it costs."""

import dataclasses
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

from chip_worker.hardware import Slice, brief, generations
from podsim._errors import PodsimError
from podsim._report import Report

_PRICES = tomllib.loads(resources.files(__package__).joinpath("prices.toml").read_text())

_MOST_DOLLARS = 1_000_000  # For a chip-hour.


class Price(NamedTuple):
    dollars: float  # For a chip-hour.
    source: str  # The cloud and the date.


@dataclasses.dataclass(frozen=True)
class Plan:
    """One way to run a step that fits. docs/planning.md says what each field means."""

    slice: str
    mesh: dict[str, int]
    remat: str | None
    save: list[str]
    offload: list[str]
    precision: str | None
    seconds: float
    tokens_per_second: float
    mxu_utilization: float
    peak_hbm_bytes: int
    hbm_headroom_bytes: int
    limit: str
    dollars_per_step: float | None
    joules: float
    report: Report = dataclasses.field(repr=False)

    @property
    def _rank(self) -> float:
        return self.seconds


@dataclasses.dataclass(frozen=True)
class ServingPlan:
    slice: str
    mesh: dict[str, int]
    precision: str
    batch: int
    ttft_seconds: float
    tpot_seconds: float
    tokens_per_second: float
    dollars_per_million_tokens: float | None
    hbm_headroom_bytes: int
    report: Report = dataclasses.field(repr=False)  # Of a decoding step.

    @property
    def _rank(self) -> tuple[float, float]:
        return self.dollars_per_million_tokens or float("inf"), -self.tokens_per_second


def prices_with(overrides: Mapping[str, float] | None) -> dict[str, Price]:
    for name, dollars in (overrides or {}).items():
        if name not in generations() or not 0 < dollars <= _MOST_DOLLARS:
            raise PodsimError(
                f"A price is a positive number up to {_MOST_DOLLARS:,} for one of "
                f"{', '.join(generations())}, and not {name}={brief(dollars)}."
            )
    given = {name: Price(dollars, "--price") for name, dollars in (overrides or {}).items()}
    return {name: Price(**entry) for name, entry in _PRICES.items()} | given


def in_dollars(prices: Mapping[str, Price]) -> dict[str, float]:
    return {name: price.dollars for name, price in prices.items()}


def describe(
    slice_: Slice, mesh: Mapping[str, int], report: Report, tokens: int, prices: Mapping[str, float]
) -> Plan:
    program, chip = report.programs[0], slice_.chip
    times = {
        "MXU": program.mxu_utilization * program.seconds,
        "HBM bandwidth": program.hbm_traffic_bytes / (chip.hbm_gbps * 1e9 / chip.devices),
        "transfers": program.exposed_comm_seconds,
    }
    price = prices.get(chip.generation)
    return Plan(
        slice=slice_.name,
        mesh={name: size for name, size in mesh.items() if size > 1},
        remat=None,
        save=[],
        offload=[],
        precision=None,
        seconds=program.seconds,
        tokens_per_second=tokens / (program.seconds or 1),
        mxu_utilization=program.mxu_utilization,
        peak_hbm_bytes=program.peak_hbm_bytes,
        hbm_headroom_bytes=program.hbm_limit_bytes - program.peak_hbm_bytes,
        limit=max(times, key=times.__getitem__),
        dollars_per_step=price and price * slice_.chips * program.seconds / 3600,
        joules=program.joules,
        report=report,
    )
