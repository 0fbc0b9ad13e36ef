"""`podsim slices`."""

import json
from typing import Annotated

import typer

from chip_worker.hardware import Slice, generations, named_slices, override, parse_slice
from podsim._cli.options import AsJson, ChipFile, NumSlices, print_table

# Larger slices have names too, but listing every multiple of a cube would bury the common ones.
_LISTED_CHIPS = 256


def slices(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A slice, or a generation such as v5p.")
    ] = None,
    as_json: AsJson = False,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
) -> None:
    """List the named slices, or describe one."""
    is_list = name is None or name.lower() in generations()
    if name is not None and not is_list:
        pods = [parse_slice(name, num_slices, chip)]
    else:
        kinds = [generations()[name.lower()]] if name else list(generations().values())
        kinds = [override(each, chip) if chip else each for each in kinds]
        pods = [pod for each in kinds for pod in named_slices(each, num_slices)]
        pods = [pod for pod in pods if name or pod.chips // num_slices <= _LISTED_CHIPS]
    if as_json:
        print(
            json.dumps([pod.to_dict() for pod in pods] if is_list else pods[0].to_dict(), indent=2)
        )
        return
    headings = ["slice", "chips", "devices", "shape", "wraps on", "HBM per device"]
    print_table(headings, list(map(_row, pods)))
    if name is None:
        print(f"These have up to {_LISTED_CHIPS} chips. `podsim slices v5p` lists all of a kind.")


def _row(pod: Slice) -> list[str]:
    wrapped = [axis for axis, wraps in zip("xyz", pod.wraparound, strict=False) if wraps]
    return [
        pod.name,
        str(pod.chips),
        str(pod.devices),
        "x".join(map(str, pod.topology)),
        ", ".join(wrapped) or "none",
        f"{pod.chip.hbm_bytes / 2**30:g} GiB",
    ]
