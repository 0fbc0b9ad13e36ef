"""`podsim.plan`, and what it shares with the search for the reference transformer."""

import bisect
import dataclasses
import json
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

from chip_worker.hardware import Slice, brief, generations, named_slices, override, parse_slice
from pod_proto.pod_pb2 import PlanRequest
from podsim._connection.controller import say
from podsim._errors import PodsimError
from podsim._report import Report
from podsim._sdk import estimates, submission

_PRICES = tomllib.loads(resources.files(__package__).joinpath("prices.toml").read_text())
PRICE_DATE = str(_PRICES["date"])

_MOST_DOLLARS = 1_000_000  # For a chip-hour.
_LARGEST_BATCH = 100_000_000  # That of a job.


class NothingFits(PodsimError):
    """The message says what would."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """One way to run a step that fits. docs/planning.md says what each field means."""

    slice: str
    mesh: dict[str, int]
    remat: str | None
    save: list[str]
    offload: list[str]
    seconds: float
    tokens_per_second: float
    mxu_utilization: float
    peak_hbm_bytes: int
    hbm_headroom_bytes: int
    limit: str
    dollars_per_step: float | None
    report: Report = dataclasses.field(repr=False)


def prices_with(overrides: Mapping[str, float] | None) -> dict[str, float]:
    for name, dollars in (overrides or {}).items():
        if name not in generations() or not 0 < dollars <= _MOST_DOLLARS:
            raise PodsimError(
                f"A price is a positive number up to {_MOST_DOLLARS:,} for one of "
                f"{', '.join(generations())}, and not {name}={brief(dollars)}."
            )
    return {**_PRICES["dollars"], **(overrides or {})}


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
        seconds=program.seconds,
        tokens_per_second=tokens / (program.seconds or 1),
        mxu_utilization=program.mxu_utilization,
        peak_hbm_bytes=program.peak_hbm_bytes,
        hbm_headroom_bytes=program.hbm_limit_bytes - program.peak_hbm_bytes,
        limit=max(times, key=times.__getitem__),
        dollars_per_step=price and price * slice_.chips * program.seconds / 3600,
        report=report,
    )


def doublings(
    generation: str, num_slices: int = 1, chip_file: str | os.PathLike[str] | None = None
) -> Iterator[Slice]:
    """A generation's slices, smallest first, each at least twice the one before."""
    chip, chips = generations()[generation], 0
    for slice_ in named_slices(override(chip, chip_file) if chip_file else chip, num_slices):
        if slice_.chips >= 2 * chips:
            chips = slice_.chips
            yield slice_


def nothing_fits(
    slices: Sequence[Slice],
    larger: Iterable[Slice],
    batch: int,
    fits: Callable[[Slice, int], bool],
) -> NothingFits:
    """Names the smallest of the `larger` slices that fits, and the largest batch that does."""
    advice, largest = [], max(slices, key=lambda slice_: slice_.devices * slice_.chip.hbm_bytes)
    if slice_ := next((x for x in larger if x.chips > largest.chips and fits(x, batch)), None):
        advice.append(f"The smallest larger slice that fits is {slice_.name}.")
    if found := _largest_batch(largest.devices, batch, lambda size: fits(largest, size)):
        advice.append(f"The largest batch that fits {largest.name} is {found}.")
    return NothingFits(
        f"A batch of {batch} does not fit {', '.join(slice_.name for slice_ in slices)}. "
        + (" ".join(advice) or "Nor does a smaller batch, or a larger slice of that generation.")
    )


def _largest_batch(devices: int, too_large: int, fits: Callable[[int], bool]) -> int | None:
    """Batches are whole multiples of the devices, and below that powers of two."""
    multiples = range(devices, too_large, devices)
    if count := bisect.bisect(multiples, False, key=lambda size: not fits(size)):
        return multiples[count - 1]
    # A small batch may fail because no mesh divides it, so these are not in order.
    powers = (1 << n for n in reversed(range((devices - 1).bit_length())))
    return next((size for size in powers if size < too_large and fits(size)), None)


def plan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    batch: Any,
    *,
    slices: Iterable[str],
    num_slices: int = 1,
    prices: Mapping[str, float] | None = None,
) -> list[Plan]:
    """Every mesh of `strategy="auto"` that fits one of the slices, fastest first.

    Args:
        step, state: As for `Pod.submit`. Arrays may be `jax.ShapeDtypeStruct`s.
        batch: One batch. Each of its examples counts as a token.
        slices, num_slices: As for `launch`.
        prices: Dollars for a chip-hour, by generation, in place of podsim's own.

    Raises:
        PodsimError: Nothing fits, and the message says what would. Or the step is refused.
    """
    names = [slices] if isinstance(slices, str) else list(slices)
    asked, costs = [parse_slice(name, num_slices) for name in names], prices_with(prices)
    if not asked:
        raise PodsimError("Give at least one slice, as in slices=['v5e-64'].")
    request = submission.Request(state, batch)
    examples = request.spec.data[0].type.shape[0]
    if not 1 <= examples <= _LARGEST_BATCH:
        raise PodsimError(
            f"The batch has {examples:,} examples, and must have from 1 to {_LARGEST_BATCH:,}. "
            "Give one step's batch, with examples along its first axis, and not all the data."
        )

    def search(slice_: Slice, size: int) -> list[Plan]:
        request.set_options("", "auto", None, batch_size=size)
        request.export(step, slice_.chip)
        client, message = estimates.client(), next(request.messages())
        query = PlanRequest(spec=message.spec, module=message.module, slice=slice_.to_json())
        rows = json.loads(client.call(client.stub.Plan, query, None).json)
        reports = ((row["mesh"], Report._from_dict(row["report"])) for row in rows)
        return [describe(slice_, mesh, x, size, costs) for mesh, x in reports if x.programs[0].fits]

    def fits(slice_: Slice, size: int) -> bool:
        try:
            return bool(search(slice_, size))
        except PodsimError:  # No mesh divides it.
            return False

    found, refusals = [], {}
    for slice_ in asked:
        try:
            found += search(slice_, examples)
        except PodsimError as error:
            refusals[slice_] = error
    for slice_, refusal in refusals.items():
        if len(refusals) == len(set(asked)):
            raise refusal
        say(f"leaving out {slice_.name}: {refusal}")
    if found:
        return sorted(found, key=lambda each: each.seconds)
    raise nothing_fits(asked, doublings(asked[-1].chip.generation, num_slices), examples, fits)
