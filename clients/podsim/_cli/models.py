"""`podsim estimate --model`, and the options that it shares with `podsim plan`."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from chip_worker.hardware import Slice, brief
from podsim._errors import PodsimError
from podsim._report import Report

if TYPE_CHECKING:
    from podsim._plan.serving import Model
    from podsim.models import Config

MODEL = typer.Option("--model", metavar="MODEL", help="As llama3-70b, or a config.json.")
BATCH = typer.Option("--batch", metavar="N", min=1, help="Sequences in a step, on all devices.")
LENGTH = typer.Option("--seq-len", metavar="N", min=1, help="Tokens in a sequence.")
Weights = Annotated[
    Literal["bf16", "int8", "fp8", "int4"] | None,
    typer.Option(help="For serving. The default is bf16, or what config.json says."),
]
KvCache = Annotated[
    Literal["bf16", "int8", "fp8"] | None, typer.Option(help="For serving. The default is bf16.")
]


@dataclasses.dataclass(frozen=True)
class Choices:
    """What `estimate` may be told of a model, beside its name and its batch."""

    mesh: str | None = None
    phase: str = "train"
    precision: str = "bf16"
    remat: str = "full"
    save: str = ""
    offload: str = ""
    weights: str | None = None
    kv_cache: str | None = None


def estimate(
    slice_: Slice, name: str, batch: int, length: int, choices: Choices
) -> tuple[Report, bytes]:
    """The report and the trace."""
    # These import JAX, which the other commands have no need of.
    from podsim._plan import serving, training
    from podsim._sdk import estimates
    from podsim.models import load_config

    config, mesh = load_config(name), choices.mesh and _mesh(choices.mesh, slice_)
    notes = caveats(config, length, on_gpus=slice_.is_of_gpus)
    if choices.phase == "train":
        refuse("--phase prefill or decode", weights=choices.weights, kv_cache=choices.kv_cache)
        kept = {x: getattr(choices, x).replace(",", " ").split() for x in ("save", "offload")}
        work = training.Training(config, batch, length, (choices.precision,))
        sizes = mesh or training.default_mesh(config, slice_)
        request = work.request(slice_, sizes, remat=choices.remat, **kept)
    else:
        refuse(
            "training", remat=choices.remat != "full", save=choices.save, offload=choices.offload
        )
        model = served(config, choices.weights, choices.kv_cache, choices.precision)
        sizes = mesh or _with_replicas(serving.meshes_of(config, slice_)[0], batch)
        if (used := math.prod(sizes.values())) < slice_.devices:
            notes.append(
                f"A batch of {batch} keeps only {used} of the {slice_.devices} devices busy."
            )
        request = model.request(slice_, sizes, choices.phase, batch, length)
    report, trace = estimates.client().estimate_with_trace(request)
    report.programs[0].assumptions.extend(notes)
    return report, trace


def served(config: "Config", weights: str | None, kv_cache: str | None, precision: str) -> "Model":
    from podsim._plan import serving

    weights = weights or (serving.stored_as(config) if precision == "bf16" else precision)
    return serving.Model(config, weights, kv_cache or "bf16", precision)


def caveats(config: "Config", length: int, *, on_gpus: bool) -> list[str]:
    notes = []
    if keys := ", ".join(config.left_out):
        notes.append(f"The model is its text decoder alone, without dropout: it lacks {keys}.")
    if 0 < config.positions < length:
        notes.append(f"The model has {config.positions} learned positions, which are used again.")
    if on_gpus and config.experts:
        notes.append(
            "On GPUs, a mixture with an `expert` axis comes out several times too slow and too "
            "large, so do not rule GPUs out by these figures. See docs/gpus.md."
        )
    return notes


def _with_replicas(mesh: Mapping[str, int], batch: int) -> dict[str, int]:
    """As many of them as divide the batch."""
    across = math.gcd(mesh["dcn_data"], batch)
    return {**mesh, "dcn_data": across, "data": math.gcd(mesh["data"], batch // across)}


def refuse(use: str, **options: object) -> None:
    for name in (name for name, value in options.items() if value):
        raise PodsimError(f"--{name.replace('_', '-')} is only for {use}.")


def _mesh(text: str, slice_: Slice) -> dict[str, int]:
    sizes = pairs(text, int, "fsdp=64")
    if math.prod(sizes.values()) * slice_.num_slices == slice_.devices:
        sizes = {"dcn_data": slice_.num_slices, **sizes}
    if math.prod(sizes.values()) != slice_.devices or min(sizes.values()) < 1:
        example = f"fsdp={slice_.devices // slice_.num_slices}"
        raise PodsimError(
            f"The sizes of the mesh {brief(text)} must be positive, and multiply to the "
            f"{slice_.devices} devices of {slice_.name}, as in {example}."
        )
    return sizes


def pairs(text: str, kind: type, example: str) -> dict[str, Any]:
    try:
        words = re.split(r"[,\s]+", text.strip())
        given = [(name, kind(value)) for name, value in (word.split("=") for word in words)]
    except ValueError:
        message = f"Expected names and numbers, as in {example}, not {brief(text)}."
        raise PodsimError(message) from None
    found = dict(given)
    for name, value in given:
        if found[name] is not value and found[name] != value:
            raise PodsimError(f"{brief(text)} has two numbers for {name}. Give one.")
    return found
