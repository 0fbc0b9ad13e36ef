"""A transformer's sizes and parts."""

import dataclasses
import numbers
from collections.abc import Collection
from typing import Any, NamedTuple

from chip_worker.hardware import brief
from podsim._errors import PodsimError

# Each is several times that of any published model.
LIMITS = {
    "layers": 4096,
    "width": 1 << 18,
    "mlp_width": 1 << 20,
    "heads": 1024,
    "key_heads": 1024,
    "head_width": 4096,
    "vocabulary": 1 << 24,
}


@dataclasses.dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # For each token.
    width: int
    layers: tuple[bool, ...] = (True,)  # Which have experts. The pattern repeats.
    shared_width: int = 0  # Of an MLP that every token goes through as well.
    groups: int = 1
    chosen_groups: int = 1  # A token's experts all come from so many.


@dataclasses.dataclass(frozen=True)
class Latent:
    """Keys and values are made of one short vector for all heads (DeepSeek, arXiv:2405.04434)."""

    rank: int
    query_rank: int  # With 0, queries come straight from the input.
    rotary_width: int  # Of `head_width`.
    value_width: int


class Storage(NamedTuple):
    """How a model's weights were published."""

    type: str
    wide: frozenset[str] = frozenset()  # Matrices outside the experts that stayed in bf16.


class Kind(NamedTuple):
    """What differs between a model's layers."""

    window: int | None
    has_experts: bool


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    width: int
    mlp_width: int
    gated: bool  # Whether the MLP has three matrices, and not two.
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    tied: bool  # Whether the embedding also makes the logits.

    experts: Experts | None = None
    latent: Latent | None = None
    window: int | None = None  # How many positions a query sees.
    windowed: tuple[bool, ...] = (True,)  # Which layers have it. The pattern repeats.
    chunked: bool = False  # Whether windows stand side by side, and do not slide.
    parallel: bool = False  # Whether attention and the MLP read the same input.
    shared_norm: bool = False  # And through the same norm.
    one_hot: bool = False  # Whether tokens are embedded by a matmul, as most TPU recipes have it.
    positions: int = 0  # Learned ones. With 0 they are rotary.
    biased: frozenset[str] = frozenset()  # Of "qkv", "out", "mlp", "experts" and "norms".
    head_norms: bool = False  # On queries and keys.
    post_norms: bool = False
    sinks: bool = False
    attention_cap: float | None = None
    logit_cap: float | None = None

    family: str = "llama"
    storage: Storage = dataclasses.field(default=Storage("bf16"), compare=False)
    left_out: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # Keys of its file.

    __module__ = "podsim.models"

    def __post_init__(self) -> None:
        for name, most in LIMITS.items():
            require_size(f"The model's {name}", getattr(self, name), most)

    @property
    def value_width(self) -> int:
        return self.latent.value_width if self.latent else self.head_width

    @property
    def kinds(self) -> list[Kind]:
        sparse = self.experts.layers if self.experts else (False,)
        return [
            Kind(
                self.window if self.windowed[at % len(self.windowed)] else None,
                sparse[at % len(sparse)],
            )
            for at in range(self.layers)
        ]


def require_size(what: str, size: Any, most: int, advice: str = "") -> None:
    if (
        isinstance(size, bool)
        or not isinstance(size, numbers.Integral)
        or not 0 < int(size) <= most
    ):
        raise PodsimError(
            f"{what} must be a positive whole number up to {most:,}, not {brief(size)}. "
            f"{advice}".rstrip()
        )


def require_known(what: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise PodsimError(f"There is no {what} {brief(name)}. There are {', '.join(known)}.")
