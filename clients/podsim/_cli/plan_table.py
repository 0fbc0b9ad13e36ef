"""The table that `podsim plan` prints, and the notes under it."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from chip_worker.hardware import Chip, format_bytes, format_time
from podsim._cli import options

if TYPE_CHECKING:
    from podsim._plan.plans import Price

Row = dict[str, Any]


def _rounded(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


# A column's heading, its field, and how that is shown. One is left out if no row has the field.
_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("slice", "slice", str),
    ("mesh", "mesh", lambda mesh: ",".join(f"{x}={y}" for x, y in mesh.items()) or "data=1"),
    ("remat", "options", str),
    ("batch", "batch", "{:,}".format),
    ("first token", "ttft_seconds", format_time),
    ("each token", "tpot_seconds", format_time),
    ("step", "seconds", format_time),
    ("tokens/s", "tokens_per_second", "{:,.0f}".format),
    ("MXU", "mxu_utilization", "{:.0%}".format),
    ("HBM free", "hbm_headroom_bytes", format_bytes),
    ("limit", "limit", str),
    ("$/step", "dollars_per_step", "{:.3g}".format),
    ("$/M tokens", "dollars_per_million_tokens", "{:.3g}".format),
    ("by cost", "cost_rank", str),
    ("days", "days", "{:,.1f}".format),
    ("$", "dollars", "{:,.0f}".format),
    ("MWh", "mwh", _rounded),
    ("t CO2e", "tonnes_co2e", _rounded),
    ("save every", "checkpoint_every", "{:,}".format),
    ("goodput", "goodput", "{:.1%}".format),
    ("days with failures", "days_with_failures", "{:,.1f}".format),
    ("$ with failures", "dollars_with_failures", "{:,.0f}".format),
]


def print_rows(rows: list[Row]) -> None:
    for row in (row for row in rows if "remat" in row):
        words = [f"--{name} {','.join(row[name])}" for name in ("save", "offload") if row[name]]
        words += [f"--precision {row['precision']}"] if row["precision"] != "bf16" else []
        row["options"] = " ".join([row["remat"], *words])
    columns = [column for column in _COLUMNS if column[1] in rows[0]]
    cells = [["-" if row[x] is None else show(row[x]) for _, x, show in columns] for row in rows]
    options.print_table([heading for heading, _, _ in columns], cells)


def print_prices(chips: Iterable[Chip], prices: "Mapping[str, Price]") -> None:
    by_source: dict[str, list[str]] = {}
    for name in (chip.generation for chip in chips if chip.generation in prices):
        by_source.setdefault(prices[name].source, []).append(f"{name} {prices[name].dollars:.2f}")
    listed = "; ".join(f"{', '.join(each)} ({source})" for source, each in by_source.items())
    print(f"Times are modelled. Dollars for a chip-hour: {listed or 'none is known. Use --price'}.")


def print_energy(chips: Iterable[Chip], pue: float, grid: str, grams: float) -> None:
    assumed = ", ".join(chip.generation for chip in chips if chip.power == "assumed")
    doubt = f" The power of {assumed} is assumed." if assumed else ""
    print(
        f"MWh has the hosts and a PUE of {pue:g}. CO2e is at {grams:g} g a kWh (--grid {grid}), "
        f"with no credit for clean energy that is bought.{doubt}"
    )
