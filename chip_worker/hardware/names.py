"""From a slice's name to its shape and wraparound."""

import difflib
import functools
import math
import os
import re
from collections.abc import Callable

from chip_worker.hardware.chips import Chip, HardwareError, generations, override
from chip_worker.hardware.torus import Slice

Shape = tuple[int, ...]

# Large 3D slices are built of 4x4x4 cubes, with no side over 256 (xpk, system_characteristics.py).
_CUBE_SIDE = 4
_LONGEST_SIDE = 256

# Whether the axis of length `side` is a ring (MaxText, accelerator_to_spec_map.py).
WRAPAROUND_RULES: dict[str, Callable[[Chip, Shape, int], bool]] = {
    "whole_cubes": lambda chip, shape, side: all(other % _CUBE_SIDE == 0 for other in shape),
    "full_axis": lambda chip, shape, side: side == math.isqrt(chip.pod_chips),
    "full_pod": lambda chip, shape, side: set(shape) == {math.isqrt(chip.pod_chips)},
}

_NAME = re.compile(r"(\w+)(?:-(\d{1,9})|:(\d{1,9}(?:x\d{1,9})*))(\+wrap)?", re.ASCII)


def parse_slice(
    name: str, num_slices: int = 1, chip_file: str | os.PathLike[str] | None = None
) -> Slice:
    """Reads `v5e-8`, `v5p:4x4x8` or either with `+wrap`, in any letter case."""
    if type(num_slices) is not int or num_slices < 1:
        raise HardwareError(f"The number of slices must be 1 or more, not {num_slices!r}.")
    match = _NAME.fullmatch(str(name).strip().lower())
    if not match or match[1] not in _prefixes():
        raise _unknown(name)
    prefix, cores, sides, wrap = match.groups()
    chip = _prefixes()[prefix]
    if sides:
        shape = _sides(sides)
        if len(shape) != chip.dimensions or 0 in shape:
            raise HardwareError(
                f"Slice {name!r} needs {chip.dimensions} positive sides, "
                f"as in {chip.generation}:{chip.shapes[2]}."
            )
    elif int(cores) in _shapes_by_cores(chip):
        shape = _shapes_by_cores(chip)[int(cores)]
    else:
        raise _unknown(name)
    rule = WRAPAROUND_RULES[chip.wraparound]
    return Slice(
        name=chip.generation + match[0].removeprefix(prefix),
        chip=chip if chip_file is None else override(chip, chip_file),
        topology=shape,
        wraparound=tuple(bool(wrap) or rule(chip, shape, side) for side in shape),
        num_slices=num_slices,
    )


def named_slices(chip: Chip) -> list[Slice]:
    """Every slice of a generation that has a name, smallest first."""
    return [parse_slice(f"{chip.generation}-{cores}") for cores in sorted(_shapes_by_cores(chip))]


def _prefixes() -> dict[str, Chip]:
    chips = generations().values()
    return {prefix: chip for chip in chips for prefix in (chip.generation, *chip.aliases)}


def _sides(text: str) -> Shape:
    return tuple(map(int, text.split("x")))


@functools.cache
def _shapes_by_cores(chip: Chip) -> dict[int, Shape]:
    shapes = [_sides(text) for text in chip.shapes]
    if chip.wraparound == "whole_cubes":
        sides = range(_CUBE_SIDE, _LONGEST_SIDE + 1, _CUBE_SIDE)
        shapes += [
            (x, y, z)
            for x in sides
            for y in sides
            if x <= y and x * y * y <= chip.pod_chips
            for z in sides
            if y <= z and x * y * z <= chip.pod_chips
        ]
    # Of shapes with one volume, the most cube-like has the least sum of sides, and is kept.
    ordered = sorted(shapes, key=lambda shape: (sum(shape), max(shape)), reverse=True)
    return {math.prod(shape) * chip.cores: shape for shape in ordered}


def _unknown(name: str) -> HardwareError:
    """The error for a mistyped name, with the valid names nearest in spelling and size."""
    text = str(name).strip().lower().partition("+")[0]
    parts = re.fullmatch(r"(.*?)[-_: ]*(\d{1,9})?", text, re.DOTALL)
    assert parts  # Every part of the pattern is optional.
    prefix, cores = (text, None) if text in _prefixes() else parts.groups()
    prefix = prefix.partition(":")[0]
    spellings = [prefix] if prefix in _prefixes() else _nearest_prefixes(prefix)
    wanted = max(1, int(cores or 8))
    nearest = []
    for chip in dict.fromkeys(_prefixes()[spelling] for spelling in spellings):
        sizes = sorted(_shapes_by_cores(chip), key=lambda size: abs(math.log(size / wanted)))
        shown = sizes[: 3 if len(spellings) == 1 else 1]
        nearest += [f"{chip.generation}-{size}" for size in sorted(shown)]
    return HardwareError(
        f"There is no slice {name!r}. The nearest are {', '.join(nearest)}. "
        "`podsim slices` lists more; a shape such as v5e:2x3 and the suffix +wrap also work."
    )


def _nearest_prefixes(prefix: str) -> list[str]:
    return difflib.get_close_matches(prefix, _prefixes(), n=3, cutoff=0.5) or list(generations())
