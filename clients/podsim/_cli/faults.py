"""`podsim fault`."""

from typing import Annotated

import typer

from chip_worker.hardware import CUT, Slice
from podsim._cli import options
from podsim._cli.options import Address
from podsim._connection.controller import say

app = options.group("Break a chip, a cube or a link, now or at a step of a job.")

Chip = Annotated[int, typer.Argument(metavar="N")]
OneEnd = Annotated[int, typer.Argument(metavar="A")]
OtherEnd = Annotated[int, typer.Argument(metavar="B")]
AtStep = Annotated[
    int | None, typer.Option(metavar="STEP", help="Wait until a job starts this step.")
]


@app.command()
def kill_chip(
    context: typer.Context, chip: Chip, at_step: AtStep = None, address: Address = None
) -> None:
    """Kill a chip's process. The pod replaces it."""
    options.connect(context, address).faults.kill_chip(chip, at_step=at_step)
    _confirm(f"chip {chip} is killed, and the pod replaces it", at_step)


@app.command()
def freeze_chip(
    context: typer.Context, chip: Chip, at_step: AtStep = None, address: Address = None
) -> None:
    """Stop a chip's process. The pod notices within seconds, and replaces it."""
    options.connect(context, address).faults.freeze_chip(chip, at_step=at_step)
    _confirm(f"chip {chip} is frozen, and the pod replaces it once it notices", at_step)


@app.command()
def kill_cube(
    context: typer.Context, cube: Chip, at_step: AtStep = None, address: Address = None
) -> None:
    """Kill every chip of a cube. The switches bring in a spare, if the pod has one."""
    options.connect(context, address).faults.kill_cube(cube, at_step=at_step)
    _confirm(f"cube {cube} is killed, and the pod replaces it", at_step)


@app.command()
def cut_link(
    context: typer.Context, a: OneEnd, b: OtherEnd, at_step: AtStep = None, address: Address = None
) -> None:
    """Cut the link between two neighbouring chips. Traffic goes around it."""
    options.connect(context, address).faults.cut_link(a, b, at_step=at_step)
    _confirm(f"link {a}-{b} is cut", at_step)


@app.command()
def slow_link(
    context: typer.Context,
    a: OneEnd,
    b: OtherEnd,
    factor: Annotated[float, typer.Argument(metavar="FACTOR")],
    at_step: AtStep = None,
    address: Address = None,
) -> None:
    """Make a link FACTOR times slower, in modelled time."""
    pod = options.connect(context, address)
    pod.faults.slow_link(a, b, factor, at_step=at_step)
    if at_step is None and Slice.from_json(pod._client.status().slice).slowness(a, b) == CUT:
        say(f"link {a}-{b} is cut, and stays so until `podsim fault repair`")
    else:
        _confirm(f"link {a}-{b} is {factor:g} times slower", at_step)


@app.command()
def repair(context: typer.Context, at_step: AtStep = None, address: Address = None) -> None:
    """Restore every link and cube, and drop the faults that are waiting."""
    options.connect(context, address).faults.repair(at_step=at_step)
    _confirm("every link is restored, and any broken cube becomes a spare", at_step)


def _confirm(effect: str, at_step: int | None) -> None:
    say(effect if at_step is None else f"when a job starts step {at_step}, {effect}")
