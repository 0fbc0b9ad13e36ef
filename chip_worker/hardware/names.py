"""From a slice's name to its shape and wraparound."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable

from chip_worker.hardware.chips import Chip, Gpu, HardwareError, brief, generations, override, tpus
from chip_worker.hardware.slices import Slice

Shape = tuple[int, ...]

_LONGEST_SIDE = 256  # Of a slice that is built of cubes (xpk, system_characteristics.py).

# Whether the axis of length `side` is a ring (MaxText, accelerator_to_spec_map.py).
WRAPAROUND_RULES: dict[str, Callable[[Chip, Shape, int], bool]] = {
    "whole_cubes": lambda chip, shape, side: all(x % chip.cube_side == 0 for x in shape),
    "full_axis": lambda chip, shape, side: side == math.isqrt(chip.pod_chips),
    "full_pod": lambda chip, shape, side: set(shape) == {math.isqrt(chip.pod_chips)},
}

# An estimate lists every device, keeps a figure for each port of each chip, and follows a route hop
# by hop. So its cost grows with these, and with the length of a side.
MOST_CHIPS = 1 << 16
_MOST_SLICES = 256

_NAME = re.compile(
    # xpk has - before a shape.
    r"(\w+)(?:-(\d{1,30})|[:-](\d{1,30}(?:x\d{1,30})*)(_twisted|_untwisted)?)(\+wrap)?",
    re.ASCII,
)


def parse_slice(
    name: str, num_slices: int = 1, chip_file: str | os.PathLike[str] | None = None
) -> Slice:
    """Reads `v5e-8`, `v5p:4x4x8`, `v5p-4x4x8` or any of them with `+wrap`, in any letter case.

    A shape may end in `_twisted` or `_untwisted`. GPUs go by their count, as in `h100-64`.
    """
    _require_slice_count(num_slices)
    return _parse(name, num_slices, lambda x: x if chip_file is None else override(x, chip_file))


def parse_part(name: str, pod: Slice) -> Slice:
    """A slice of the pod's own chips, which a chip file may have changed."""

    def own(chip: Chip) -> Chip:
        if chip.generation != pod.chip.generation:
            raise HardwareError(f"{brief(name)} is no part of this pod, which is {pod.name}.")
        return pod.chip

    return _parse(name, 1, own)


def _parse(name: str, num_slices: int, adjust: Callable[[Chip], Chip]) -> Slice:
    match = _NAME.fullmatch(str(name).strip().lower())
    if not match or match[1] not in _prefixes():
        raise _unknown(name)
    prefix, cores, sides, twist, wrap = match.groups("")
    chip = _prefixes()[prefix]
    if isinstance(chip, Gpu):
        if sides or wrap:
            raise _no_such_cluster(name, chip)
        return _cluster(name, adjust(chip), int(cores), num_slices)
    if sides:
        shape = _sides(sides)
        if len(shape) != chip.dimensions or 0 in shape:
            raise HardwareError(
                f"Slice {brief(name)} needs {chip.dimensions} positive sides, "
                f"as in {chip.generation}:{chip.shapes[2]}."
            )
    elif int(cores) in _shapes_by_cores(chip):
        shape = _shapes_by_cores(chip)[int(cores)]
    else:
        raise _unknown(name)
    chip, rule, is_twisted = adjust(chip), WRAPAROUND_RULES[chip.wraparound], twist == "_twisted"
    if is_twisted and (len(shape) != 3 or set(shape) != {min(shape), 2 * min(shape)}):
        raise HardwareError(
            f"Slice {brief(name)} cannot twist. Only shapes of k x k x 2k and k x 2k x 2k can, as "
            "in v5p:4x4x8_twisted or v4:4x8x8_twisted."
        )
    size = f":{sides}" if sides else f"-{cores}"
    slice_ = Slice(
        name=chip.generation + size + (twist if is_twisted else wrap),
        chip=chip,
        topology=shape,
        wraparound=tuple(is_twisted or bool(wrap) or rule(chip, shape, side) for side in shape),
        num_slices=num_slices,
        is_twisted=is_twisted,
    )
    _require_within_limits(slice_)
    return slice_


def _cluster(name: str, gpu: Chip, count: int, num_slices: int) -> Slice:
    """In as few NVLink domains as can each have the same number of whole hosts."""
    assert isinstance(gpu, Gpu)
    if num_slices > 1:
        raise HardwareError(
            f"GPUs come in no slices, since one network joins them all. In place of {num_slices} "
            f"slices, give the count of all the GPUs, as in {gpu.generation}-64."
        )
    sizes = range(gpu.domain_chips, 0, -gpu.chips_per_host)
    in_domain = next((size for size in sizes if count % size == 0), count)
    if not 0 < count <= MOST_CHIPS or (in_domain not in sizes and count > gpu.chips_per_host):
        raise _no_such_cluster(name, gpu)
    return Slice(f"{gpu.generation}-{count}", gpu, (in_domain, count // in_domain), (False, False))


def _no_such_cluster(name: str, gpu: Chip) -> HardwareError:
    return HardwareError(
        f"There is no cluster {brief(name)}. GPUs go by their count, as in {gpu.generation}-8 or "
        f"{gpu.generation}-64: up to {gpu.chips_per_host} in one host, or whole hosts of so many, "
        f"up to {MOST_CHIPS:,}."
    )


def named_slices(chip: Chip, num_slices: int = 1) -> list[Slice]:
    """A generation's slices that have a name, smallest first, as far as the limit of chips."""
    _require_slice_count(num_slices)
    if isinstance(chip, Gpu):
        counts = {chip.domain_chips, *(1 << n for n in range(chip.pod_chips.bit_length()))}
        return [_cluster("", chip, count, num_slices) for count in sorted(counts)]
    singles = (parse_slice(f"{chip.generation}-{x}") for x in sorted(_shapes_by_cores(chip)))
    joined = (dataclasses.replace(slice_, chip=chip, num_slices=num_slices) for slice_ in singles)
    return [slice_ for slice_ in joined if slice_.chips <= MOST_CHIPS]


def _require_slice_count(num_slices: int) -> None:
    if type(num_slices) is not int or num_slices < 1:
        raise HardwareError(f"The number of slices must be 1 or more, not {brief(num_slices)}.")
    if num_slices > _MOST_SLICES:
        raise HardwareError(
            f"The number of slices is {brief(num_slices)}, and the limit is {_MOST_SLICES}. "
            "Use fewer and larger slices."
        )


def _require_within_limits(slice_: Slice) -> None:
    if slice_.chips > MOST_CHIPS:
        several = f" in {slice_.num_slices} slices" if slice_.num_slices > 1 else ""
        raise HardwareError(
            f"{slice_.name} has {slice_.chips:,} chips{several}, and the limit is {MOST_CHIPS:,} "
            "over all slices. Use a smaller shape or fewer slices. A whole pod of "
            f"{slice_.chip.generation} is {named_slices(slice_.chip)[-1].name}."
        )
    if max(slice_.topology) > _LONGEST_SIDE:
        raise HardwareError(
            f"{slice_.name} has {max(slice_.topology):,} chips along one axis, and the limit is "
            f"{_LONGEST_SIDE:,}. Use a shape whose sides are more alike."
        )


def _prefixes() -> dict[str, Chip]:
    chips = generations().values()
    return {prefix: chip for chip in chips for prefix in (chip.generation, *chip.aliases)}


def _sides(text: str) -> Shape:
    return tuple(map(int, text.split("x")))


@functools.cache
def _shapes_by_cores(chip: Chip) -> dict[int, Shape]:
    shapes = [_sides(text) for text in chip.shapes]
    if chip.wraparound == "whole_cubes":
        sides = range(chip.cube_side, _LONGEST_SIDE + 1, chip.cube_side)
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
    """The error for a mistyped name, with the valid names nearest in generation and size."""
    text = str(name).strip().lower().partition("+")[0]
    if gpus := [x for x in generations() if x not in tpus() and re.search(rf"\b{x}", text)]:
        return _no_such_cluster(name, generations()[gpus[0]])
    for chip in (each for each in tpus().values() if each.nickname):
        text = text.replace(chip.nickname, chip.generation)
    chips, rest = _meant_generations(text)
    size = re.search(r"\d{1,9}(x\d{1,9}){0,2}", rest, re.ASCII)
    numbers = _sides(size[0]) if size else (8,)
    nearest = [x for chip in chips for x in _nearest(chip, numbers, 3 if len(chips) == 1 else 1)]
    return HardwareError(
        f"There is no slice {brief(name)}. The nearest are {', '.join(nearest)}. "
        "`podsim slices` lists more; a shape such as v5e:2x3 or v4:4x4x8_twisted, and the suffix "
        "+wrap, also work, and for estimates so do GPUs, as in h100-8."
    )


def _meant_generations(text: str) -> tuple[list[Chip], str]:
    """Those that `text` may start with, and the rest of it.

    The number decides, and then the letter after it. By spelling, v7 is nearer to v4 than to tpu7x.
    """
    # A bare shape such as 4x4 starts with no generation.
    match = re.match(r"(?!\d+x\d)[tpuv_ -]*(\d)[_ -]*([a-z]?)", text)
    if match:
        for mark in (match[1] + match[2], match[1]):
            named = tpus().values()
            if chips := [x for x in named if any(mark in y for y in (x.generation, *x.aliases))]:
                return chips, text[match.end() :]
    return list(tpus().values()), text[match.end() :] if match else text


def _nearest(chip: Chip, numbers: Shape, count: int) -> list[str]:
    """`numbers` is a shape, or a count of cores alone."""
    if len(numbers) == chip.dimensions and 0 < math.prod(numbers) <= chip.pod_chips:
        return [f"{chip.generation}:{'x'.join(map(str, numbers))}"]
    wanted = max(1, numbers[0] if len(numbers) == 1 else math.prod(numbers) * chip.cores)
    sizes = sorted(_shapes_by_cores(chip), key=lambda size: abs(math.log(size / wanted)))
    return [f"{chip.generation}-{size}" for size in sorted(sizes[:count])]
