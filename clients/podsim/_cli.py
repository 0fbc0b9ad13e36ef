"""The `podsim` command."""

import importlib.metadata
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from chip_worker.hardware import HardwareError, Slice, generations, named_slices, parse_slice
from podsim import _script
from podsim._controller import Controller, say
from podsim._errors import PodsimError
from podsim._pod import Pod
from podsim._report import Report

_MISTAKE = 2
_DOES_NOT_FIT = 3

# Larger slices have names too, but listing every multiple of a cube would bury the common ones.
_LISTED_CHIPS = 256

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_OPTIONS_FIRST = {"allow_interspersed_args": False}  # What follows the script is the script's.

SliceName = Annotated[
    str, typer.Option("--slice", metavar="SLICE", help="As v5e-8, v5p:2x2x4 or v5e-8+wrap.")
]
Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="A path, or with -m a module.")]
ScriptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the script.")
]
IsModule = Annotated[bool, typer.Option("-m", help="Run SCRIPT as `python -m` does.")]
ReportFile = Annotated[
    Path | None, typer.Option(metavar="FILE.json", help="Write the whole report there.")
]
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


@app.command(context_settings=_OPTIONS_FIRST)
def run(
    slice_name: SliceName,
    script: Script,
    arguments: ScriptArguments = None,
    is_module: IsModule = False,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
    report: ReportFile = None,
) -> None:
    """Run a JAX script on a new pod, and exit with its status."""
    command = _script.command(script, arguments or [], is_module)
    _check_writable(report)
    status, _ = _run_and_report(
        command, Controller(parse_slice(slice_name, num_slices, chip)), report
    )
    raise typer.Exit(status)


@app.command(context_settings=_OPTIONS_FIRST)
def estimate(
    slice_name: SliceName,
    script: Script,
    arguments: ScriptArguments = None,
    is_module: IsModule = False,
    num_slices: NumSlices = 1,
    chip: ChipFile = None,
    report: ReportFile = None,
    max_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after N training steps.")
    ] = None,
) -> None:
    """Say what a JAX script would cost on a slice of any size, without computing anything.

    Exits with 3 if the script succeeds but something in it does not fit in HBM.
    """
    command = _script.command(script, arguments or [], is_module)
    _check_writable(report)
    pod = parse_slice(slice_name, num_slices, chip)
    controller = Controller(pod, estimating=True, max_steps=max_steps)
    status, result = _run_and_report(command, controller, report)
    overflows = result and any(finding.code == "hbm-overflow" for finding in result.findings)
    raise typer.Exit(status or (_DOES_NOT_FIT if overflows else 0))


def _check_writable(file: Path | None) -> None:
    """Better now than after a long run."""
    if file is None:
        return
    if file.suffix.lower() != ".json":
        raise PodsimError(f"Reports are JSON, so the name {str(file)!r} must end in .json.")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise PodsimError(f"Cannot write the report to {file}. Does its folder exist?")


def _run_and_report(
    command: list[str], controller: Controller, file: Path | None
) -> tuple[int, Report | None]:
    with Pod(controller) as pod:
        status = _script.run(command, controller)
        try:
            report, sessions = pod._client.report(), pod._client.status().sessions_opened
        except PodsimError as error:
            say(f"there is no report. {error}")
            return status, None
    if report.programs or report.findings:
        for line in str(report).splitlines():
            say(line)
    elif status == 0 and sessions == 0:
        say("the script never used the pod. Does it set JAX_PLATFORMS or jax_platforms?")
    if file:
        try:
            file.write_text(json.dumps(report.to_dict(), indent=2) + "\n")
        except OSError as error:
            raise PodsimError(f"Cannot write the report to {file}: {error.strerror}.") from None
    return status, report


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
