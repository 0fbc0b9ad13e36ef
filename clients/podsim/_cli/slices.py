"""`podsim slices`."""

import json
from typing import Annotated

import typer

from chip_worker.hardware import Slice, generations, named_slices, override, parse_slice, tpus
from podsim._cli.options import AsJson, ChipFile, NumSlices, print_table

# Larger slices have names too, but listing every multiple of a cube would bury the common ones.
_LISTED_CHIPS = 256


def list_slices(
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
        slices = [parse_slice(name, num_slices, chip)]
    else:
        kinds = [generations()[name.lower()]] if name else list(tpus().values())
        kinds = [override(each, chip) if chip else each for each in kinds]
        slices = [slice_ for each in kinds for slice_ in named_slices(each, num_slices)]
        slices = [
            slice_ for slice_ in slices if name or slice_.chips // num_slices <= _LISTED_CHIPS
        ]
    if as_json:
        print(
            json.dumps(
                [slice_.to_dict() for slice_ in slices] if is_list else slices[0].to_dict(),
                indent=2,
            )
        )
        return
    headings = ["slice", "chips", "devices", "shape", "wraps on", "HBM per device"]
    print_table(headings, list(map(_row, slices)))
    if name is None:
        print(f"These have up to {_LISTED_CHIPS} chips. `podsim slices v5p` lists all of a kind.")
        gpus = ", ".join(each for each in generations() if each not in tpus())
        print(f"Estimates also take GPUs by their count, as in h100-64: {gpus}.")


def _row(slice_: Slice) -> list[str]:
    wrapped = [axis for axis, wraps in zip("xyz", slice_.wraparound, strict=False) if wraps]
    return [
        slice_.name,
        str(slice_.chips),
        str(slice_.devices),
        "x".join(map(str, slice_.topology)),
        ", ".join(wrapped) or "none",
        f"{slice_.chip.hbm_bytes / 2**30:g} GiB",
    ]
