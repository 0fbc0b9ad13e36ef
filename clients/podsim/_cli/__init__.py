"""The `podsim` command."""

import importlib.metadata
import io
import sys
from typing import Annotated

import typer

from chip_worker.hardware import HardwareError
from podsim._cli import diff, faults, jobs, planning, pods, scripts, slices, top
from podsim._connection.controller import say
from podsim._errors import PodsimError

_MISTAKE = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_OPTIONS_FIRST = {"allow_interspersed_args": False}  # What follows the script is the script's.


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


app.command(context_settings=_OPTIONS_FIRST)(scripts.run)
app.command(context_settings=_OPTIONS_FIRST)(scripts.estimate)
app.command()(planning.plan)
app.command()(diff.diff)
app.command("slices")(slices.list_slices)
app.command()(pods.up)
app.command()(pods.status)
app.command()(top.top)
app.command()(pods.down)
app.add_typer(jobs.app, name="jobs")
app.add_typer(faults.app, name="fault")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack the letters of a job's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="podsim")
    except (HardwareError, PodsimError) as error:
        say(f"error: {error}")
        sys.exit(_MISTAKE)
