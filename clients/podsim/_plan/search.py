"""The one search over slices and meshes: for training, for serving and for a user's own step."""

import bisect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from chip_worker.hardware import Slice, generations, named_slices, override
from podsim._connection.controller import say
from podsim._errors import PodsimError
from podsim._report import Report

Mesh = Mapping[str, int]
Trial = tuple[Slice, Mesh]
Families = Callable[[str], Iterator[Slice]]  # A generation's slices, smallest first.

LEAST_FREE = 0.03  # Of the HBM. With less, a real compiler's own choices decide whether it fits.


class NothingFits(PodsimError):
    """The message says what would."""


class Unsuitable(PodsimError):
    """No mesh of a slice divides the work."""


class Work(Protocol):
    def meshes(self, slice_: Slice) -> list[Mesh]:
        """Those that are worth compiling, the plainest first. It may raise `Unsuitable`."""

    def plans(self, slice_: Slice, mesh: Mesh, prices: Mapping[str, float]) -> list[Any]:
        """The best that fit. It may raise `Unsuitable`."""

    def nothing_fits(self, slices: Sequence[Slice], larger: Iterable[Slice]) -> NothingFits: ...


def search(
    work: Work,
    slices: Sequence[Slice],
    families: Families,
    prices: Mapping[str, float],
    progress: Callable[[list[Trial]], Iterable[Trial]] = list,
    breadth: int = 3,
) -> list[Any]:
    """The best plan is first. Without `slices`, it tries `breadth` of each priced generation."""
    refusals: dict[Slice, Unsuitable] = {}

    def unless_refused(slice_: Slice, find: Callable[..., list[Any]], *more: Any) -> list[Any]:
        try:
            return find(slice_, *more)
        except Unsuitable as error:
            refusals[slice_] = error
            return []

    def likeliest(generation: str) -> Iterator[Trial]:
        each = ((x, unless_refused(x, work.meshes)) for x in families(generation))
        roomy = ((slice_, meshes[0]) for slice_, meshes in each if meshes)
        return itertools.islice(roomy, breadth)

    if slices:
        trials = [(x, mesh) for x in slices for mesh in unless_refused(x, work.meshes)]
    else:
        trials = [trial for generation in prices for trial in likeliest(generation)]
    found = []
    for slice_, mesh in progress(trials) if trials else ():  # Or a bar would show for nothing.
        found += unless_refused(slice_, work.plans, mesh, prices)
    asked = (
        slices or list(dict.fromkeys(x for x, _ in trials)) or [next(families(x)) for x in prices]
    )
    if not (suitable := [slice_ for slice_ in asked if slice_ not in refusals]):
        raise refusals[asked[0]]
    for slice_ in (x for x in slices if x in refusals):
        say(f"leaving out {slice_.name}: {refusals[slice_]}")
    if not any(has_room(plan.report) for plan in found):
        raise work.nothing_fits(suitable, families(suitable[-1].chip.generation))
    return sorted(found, key=lambda plan: (not has_room(plan.report), plan._rank))


def has_room(report: Report) -> bool:
    program = report.programs[0]
    return program.fits and program.peak_hbm_bytes <= (1 - LEAST_FREE) * program.hbm_limit_bytes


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
        f"A batch of {batch} does not fit {', '.join(slice_.name for slice_ in slices)} with "
        f"{LEAST_FREE:.0%} of the HBM free. "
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
