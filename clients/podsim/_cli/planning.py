"""`podsim plan`."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from chip_worker.hardware import brief, parse_slice, tpus
from podsim._cli import models, options, plan_table
from podsim._cli.options import DOES_NOT_FIT, SLICE, AsJson, ChipFile, NumSlices
from podsim._cli.plan_table import Row
from podsim._connection.controller import say
from podsim._errors import PodsimError
from podsim._plan import failures, footprint
from podsim._render import frontier, words

if TYPE_CHECKING:
    from podsim._plan.plans import Plan

_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_MOST_TOKENS = 1e21
_MOST_PUE = 10


def _for_serving(metavar: str, text: str, *names: str, **bounds: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=f"With --serve: {text}", **bounds)


def plan(
    model: Annotated[str, models.MODEL],
    batch: Annotated[int | None, models.BATCH] = None,
    length: Annotated[int | None, models.LENGTH] = None,
    slice_names: Annotated[list[str] | None, SLICE] = None,
    gpus: Annotated[
        bool, typer.Option("--gpus", help="Without --slice: try clusters of GPUs too.")
    ] = False,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
    precision: Annotated[
        list[str] | None,
        typer.Option(metavar="bf16|fp8|int8", help="Of the matmuls. Repeatable for training."),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Add days, dollars and MWh for so many, as 15T.")
    ] = None,
    failure_rates: Annotated[
        str | None,
        typer.Option(metavar="RATES", help="With --tokens: percent a day, as hosts=0.08,cables=0."),
    ] = None,
    restart_seconds: Annotated[
        float, typer.Option(metavar="S", min=0, max=1e7, help="With --tokens: after each failure.")
    ] = failures.RESTART_SECONDS,
    grid: Annotated[
        str | None,
        typer.Option(metavar="REGION", help="With --tokens: as us-east5, or g of CO2e for a kWh."),
    ] = None,
    pue: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="With --tokens: the data centre's power over its machines'."
        ),
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Plan serving, and not training.")] = False,
    prompt_len: Annotated[int | None, _for_serving("N", "a prompt's tokens.", min=1)] = None,
    output_len: Annotated[int | None, _for_serving("N", "an answer's tokens.", min=1)] = None,
    max_ttft: Annotated[float | None, _for_serving("SECONDS", "to the first token.")] = None,
    max_tpot: Annotated[float | None, _for_serving("SECONDS", "for each later one.")] = None,
    weights: models.Weights = None,
    kv_cache: models.KvCache = None,
    report: Annotated[Path | None, _for_serving("FILE.html", "plot cost against latency.")] = None,
    price: Annotated[
        list[str] | None, typer.Option(metavar="GEN=USD", help="For a chip-hour, as v5p=2.9.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Rank slices and meshes for training or serving a model. Exits with 3 if nothing fits."""
    from podsim._plan import maxtext, plans, search, serving, training
    from podsim.models import load_config

    total, precisions = (
        _count(tokens) if tokens else None,
        tuple(dict.fromkeys(precision or ["bf16"])),
    )
    prices = plans.prices_with(models.pairs(",".join(price), float, "v5p=2.9") if price else None)
    if not tokens:
        models.refuse("--tokens", failure_rates=failure_rates, grid=grid, pue=pue)
    rates, grid, pue = _rates(failure_rates), grid or footprint.GRID, _pue(pue)
    grams = footprint.grams_per_kwh(grid)
    if slice_names:
        models.refuse("a search without --slice", gpus=gpus)
    config = load_config(model)
    work: Any
    if serve and prompt_len and output_len:
        models.refuse("training", batch=batch, seq_len=length, tokens=tokens)
        if len(precisions) > 1:
            raise PodsimError("--serve takes one --precision.")
        if report:
            options.require_writable(report, ".html")
        served = models.served(config, weights, kv_cache, precisions[0])
        limits = _seconds("--max-ttft", max_ttft), _seconds("--max-tpot", max_tpot)
        work = serving.Serving(served, prompt_len, output_len, *limits, has_curves=bool(report))
    elif batch and length and not serve:
        models.refuse("--serve", prompt_len=prompt_len, output_len=output_len, report=report)
        models.refuse(
            "--serve", max_ttft=max_ttft, max_tpot=max_tpot, weights=weights, kv_cache=kv_cache
        )
        work = training.Training(config, batch, length, precisions)
    else:
        raise PodsimError(
            "Give --batch and --seq-len, or --serve with --prompt-len and --output-len."
        )
    slices = list(dict.fromkeys(parse_slice(name, num_slices, chip) for name in slice_names or ()))
    longest = length or (prompt_len or 0) + (output_len or 0)
    on_gpus = gpus or any(each.is_of_gpus for each in slices)
    notes = models.caveats(config, longest, on_gpus=on_gpus)
    notes += [x for each in slices for x in words.on_domains(each.chip.generation, each.topology)]
    if serve and not slices:
        notes.append("Trying every generation can take minutes. --slice tries only what you name.")
    for note in notes:
        say(f"note: {note}")
    breadth = 2 if serve else 3  # A server's layers are unrolled, and so take longer to compile.
    families = functools.partial(search.doublings, num_slices=num_slices, chip_file=chip)
    dollars = plans.in_dollars(prices)
    if not (slices or gpus):
        dollars = {name: each for name, each in dollars.items() if name in tpus()}
    try:
        found = search.search(work, slices, families, dollars, _progress, breadth)
    except search.NothingFits as error:
        say(str(error))
        if as_json:
            print("[]")
        raise typer.Exit(DOES_NOT_FIT) from None
    rows = list(map(_fields, found))
    if report:
        options.write_report(report, frontier.render(model, rows, list(map(_fields, work.points))))
    used = [parse_slice(each.slice, num_slices, chip) for each in found]
    for row, each, slice_ in zip(rows, found, used, strict=True):
        known = prices.get(slice_.chip.generation)
        row["price"] = known and known._asdict()
        if serve:
            continue
        row |= {"cost_rank": _cost_rank(each, found), "power": slice_.chip.power}
        if total:
            steps, state = (
                total / (work.batch * work.length),
                each.report.programs[0].argument_bytes,
            )
            seconds, cost = steps * each.seconds, each.dollars_per_step
            row |= {"days": seconds / 86400, "dollars": cost and steps * cost}
            row |= footprint.footprint(slice_, steps * each.joules, seconds, pue, grams)._asdict()
            outlook = failures.outlook(slice_, each.seconds, state, rates, restart_seconds)
            row |= _with_failures(row, outlook)
        row["maxtext"] = maxtext.command(work, each, slice_)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    chips = dict.fromkeys(slice_.chip for slice_ in used)
    plan_table.print_rows(rows)
    plan_table.print_prices(chips, prices)
    if total:
        plan_table.print_energy(chips, pue, grid, grams)
        print(
            f"Each day {rates.hosts:g}% of hosts, {rates.cables:g}% of cables and "
            f"{rates.switches:g}% of switches fail, and a restart takes {restart_seconds:g} s."
        )
    if not all(search.has_room(each.report) for each in found):
        print(f"Rows with under {search.LEAST_FREE:.0%} of their HBM free come last.")
    if not serve:
        print(f"The first row in MaxText:\n  {rows[0]['maxtext']}")


def _progress(trials: list[Any]) -> Iterator[Any]:
    """A log gets a line for each, since a bar would show there only once it is full."""
    console = Console(stderr=True)
    if console.is_interactive:
        yield from track(trials, "podsim: compiling", console=console)
        return
    for number, (slice_, mesh) in enumerate(trials, 1):
        say(f"compiling for {slice_.name}, {number} of {len(trials)}")
        yield slice_, mesh


def _count(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\+?\d\d?)?)([kmbt]?)", text.lower().replace("_", ""))
    if match and 0 < (count := float(match[1]) * _SUFFIXES[match[2]]) <= _MOST_TOKENS:
        return count
    raise PodsimError(
        f"--tokens takes a positive number up to {_MOST_TOKENS:g}, as in 15e12 or 15T, "
        f"not {brief(text)}."
    )


def _seconds(option: str, limit: float | None) -> float:
    if limit is not None and not limit > 0:
        raise PodsimError(f"{option} takes a positive number of seconds, as 0.05, not {limit}.")
    return limit or math.inf


def _fields(plan: Any) -> Row:
    return {x.name: getattr(plan, x.name) for x in dataclasses.fields(plan) if x.name != "report"}


def _cost_rank(plan: "Plan", plans: "list[Plan]") -> int | None:
    if not (cost := plan.dollars_per_step):
        return None
    return 1 + sum((each.dollars_per_step or math.inf) < cost for each in plans)


def _pue(given: float | None) -> float:
    if given is not None and not 1 <= given <= _MOST_PUE:
        raise PodsimError(f"--pue takes a ratio from 1 to {_MOST_PUE}, as 1.56, not {given:g}.")
    return given or footprint.PUE


def _rates(text: str | None) -> failures.Rates:
    given = models.pairs(text, float, "hosts=0.08,cables=0.005") if text else {}
    for name, percent in given.items():
        if name not in failures.Rates._fields or not 0 <= percent <= 100:
            raise PodsimError(
                f"--failure-rates takes percentages from 0 to 100 for hosts, cables and switches, "
                f"not {brief(name)}={percent:g}."
            )
    return failures.Rates(**given)


def _with_failures(row: Row, outlook: failures.Outlook) -> Row:
    """A run whose goodput is 0 never ends, and has no days."""
    slower = {
        f"{name}_with_failures": row[name] / outlook.goodput
        if row[name] and outlook.goodput
        else None
        for name in ("days", "dollars")
    }
    return outlook._asdict() | slower
