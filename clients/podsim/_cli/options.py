"""What several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import podsim
from podsim._errors import PodsimError

DOES_NOT_FIT = 3  # A status. It is also for what is past a limit that the user set.

SLICE = typer.Option("--slice", metavar="SLICE", help="As v5e-8, v5p:2x2x4 or v5e-8+wrap.")
SliceName = Annotated[str, SLICE]
NumSlices = Annotated[
    int, typer.Option(metavar="N", help="Join N such slices over the data-centre network.")
]
ChipFile = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Replace figures of the chip, as hbm_gib.")
]
RayAddress = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Start the chips on this Ray cluster.")
]
Transport = Annotated[
    Literal["auto", "grpc"],
    typer.Option(help="With grpc, chips on one host share no memory, as between hosts."),
]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The default is your only running pod.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def port_option(text: str) -> Any:
    return typer.Option(metavar="P", min=0, max=65535, help=text)


def group(description: str) -> typer.Typer:
    """Commands that take --address before their name as well as after it."""
    app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

    @app.callback(help=description)
    def remember(context: typer.Context, address: Address = None) -> None:
        context.obj = address

    return app


def connect(context: typer.Context, address: str | None) -> podsim.Pod:
    return podsim.connect(address or context.obj)


def printable(text: str) -> str:
    """A name is only ever text, so it must not be able to steer the terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(*headings, box=None)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    console.size = (console.width if console.is_terminal else 1000, console.height)
    console.print(table)


def require_writable(file: Path, *suffixes: str) -> None:
    """So that a mistake shows now, and not after a long run."""
    if file.suffix.lower() not in suffixes:
        endings = " or ".join(suffixes)
        raise PodsimError(f"A report's name must end in {endings}, unlike {str(file)!r}.")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise PodsimError(f"Cannot write the report to {file}. Does its folder exist?")


def write_report(file: Path, text: str) -> None:
    try:
        file.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise PodsimError(f"Cannot write the report to {file}: {error.strerror}.") from None
