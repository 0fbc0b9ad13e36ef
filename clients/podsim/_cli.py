"""The `podsim` command."""

import contextlib
import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from chip_worker.hardware import HardwareError, Slice, generations, named_slices, parse_slice
from podsim import _script
from podsim._controller import say
from podsim._errors import PodsimError
from podsim._pod import launch

_MISTAKE = 2

# Larger slices have names too, but listing every multiple of a cube would bury the common ones.
_LISTED_CHIPS = 256

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

NumSlices = Annotated[
    int, typer.Option(metavar="N", help="Join N such slices over the data-centre network.")
]
ChipFile = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Replace figures of the chip, as hbm_gib.")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"podsim {importlib.metadata.version('podsim')}")
        raise typer.Exit


@app.callback()
def _podsim(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A TPU pod on this machine, for unmodified JAX programs."""


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    slice_name: Annotated[
        str, typer.Option("--slice", metavar="SLICE", help="As v5e-8, v5p:2x2x4 or v5e-8+wrap.")
    ],
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A path, or with -m a module.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the script.")
    ] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run SCRIPT as `python -m` does.")] = False,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
) -> None:
    """Run a JAX script on a new pod, and exit with its status."""
    _script.check_exists(script, is_module)
    with launch(slice_name, num_slices=num_slices, chip=chip) as pod:
        command = ["-m" if is_module else "--", script, *(arguments or [])]
        status = _script.run(command, pod.address)
        with contextlib.suppress(PodsimError):  # A pod that has failed has said so already.
            if status == 0 and pod._client.status().sessions_opened == 0:
                say("the script never used the pod. Does it set JAX_PLATFORMS or jax_platforms?")
    raise typer.Exit(status)


@app.command()
def slices(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A slice, or a generation such as v5p.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
) -> None:
    """List the named slices, or describe one."""
    chips = generations()
    is_list = name is None or name.lower() in chips
    if name is None:
        everything = (found for each in chips.values() for found in named_slices(each))
        names = [found.name for found in everything if found.chips <= _LISTED_CHIPS]
    else:
        names = [found.name for found in named_slices(chips[name.lower()])] if is_list else [name]
    pods = [parse_slice(each, num_slices, chip) for each in names]
    if as_json:
        print(
            json.dumps([pod.to_dict() for pod in pods] if is_list else pods[0].to_dict(), indent=2)
        )
        return
    Console().print(_table(pods))
    if name is None:
        print(f"These have up to {_LISTED_CHIPS} chips. `podsim slices v5p` lists all of a kind.")


def _table(pods: list[Slice]) -> Table:
    table = Table("slice", "chips", "devices", "shape", "wraps on", "HBM per device", box=None)
    for pod in pods:
        wrapped = [axis for axis, wraps in zip("xyz", pod.wraparound, strict=False) if wraps]
        table.add_row(
            pod.name,
            str(pod.chips),
            str(pod.devices),
            "x".join(map(str, pod.topology)),
            ", ".join(wrapped) or "none",
            f"{pod.chip.hbm_bytes / 2**30:g} GiB",
        )
    return table


def main() -> None:
    try:
        app(prog_name="podsim")
    except (HardwareError, PodsimError) as error:
        say(f"error: {error}")
        sys.exit(_MISTAKE)
