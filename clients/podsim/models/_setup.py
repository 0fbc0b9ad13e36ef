"""How a model lies on a mesh, and what it computes in."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from chip_worker.hardware import MOST_CHIPS
from podsim._errors import PodsimError
from podsim.models._config import Config, require_known, require_size

AXES = ("dcn_data", "data", "fsdp", "expert", "context", "tensor")

Mesh = Mapping[str, int]
Rules = Mapping[str, tuple[str, ...]]  # The mesh axes that split each kind of dimension.

# Between matmuls, positions are split over `tensor` too (Korthikanti et al., arXiv:2205.05198).
FOR_TRAINING: Rules = {
    "batch": ("dcn_data", "data", "fsdp", "expert"),
    "queries": ("context",),
    "positions": ("context", "tensor"),
    "width": ("fsdp", "expert", "context"),
    "columns": ("tensor",),
    "experts": ("expert",),
    "expert_width": ("fsdp", "context"),
}

# Every device of a replica has all its tokens.
FOR_SERVING: Rules = {
    **FOR_TRAINING,
    "batch": ("dcn_data", "data", "fsdp"),
    "queries": (),
    "positions": (),
    "width": ("fsdp",),
}

_LARGEST_BATCH = 2_000_000
_LONGEST_SEQUENCE = 1 << 20  # The attention kernel's tables of blocks then fill the SMEM.
_MOST_VALUES = 1 << 56  # In one array. XLA counts its bytes in an int64, and so do sums of several.
_MOST_PRODUCTS = 1 << 60  # Of one device in one matmul. A trace counts its FLOPs in an int64.
_MOST_DEVICES = 2 * MOST_CHIPS
_MOST_ROWS = 1 << 30  # That a device sorts for its experts. They are counted in an int32.


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    config: Config
    mesh: Any
    rules: Rules
    dtype: Any
    precision: str  # Of the matmuls.
    vmem_mib: int | None = None  # What a kernel may take, if not the default.
    attention: Callable[[Array, Array, Array], Array] | None = None  # In place of splash.

    @property
    def is_on_tpu(self) -> bool:
        return isinstance(self.mesh, AbstractMesh) or self.mesh.devices.flat[0].platform == "tpu"

    def parts(self, name: str) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.rules[name])

    def spec(self, *names: str | None) -> P:
        return P(*(self.rules[name] or None if name else None for name in names))

    def sharding(self, shape: tuple[int, ...], *names: str | None) -> jax.NamedSharding:
        """A dimension is split over as many of its axes as divide it."""
        spec = []
        for side, name in zip(shape, names, strict=False):
            axes = self.rules[name] if name else ()
            while side % math.prod(self.mesh.shape[axis] for axis in axes):
                axes = axes[:-1]
            spec.append(axes or None)
        return jax.NamedSharding(self.mesh, P(*spec))

    def split(self, x: Array, *names: str | None) -> Array:
        return jnp.asarray(lax.with_sharding_constraint(x, self.sharding(x.shape, *names)))

    def on_each_device(self, function: Callable[..., Any], inputs: Any, output: P) -> Any:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=output, check_vma=False
        )

    def require_shape(self, batch: int, length: int) -> None:
        require_batch(self.config, batch, length, self.mesh.size)
        require_division(self.config, self.mesh.shape, self.rules, batch, length)
        rows = batch * length // self.parts("batch") * self.parts("experts")
        if (experts := self.config.experts) and rows * experts.chosen > _MOST_ROWS:
            raise PodsimError(
                f"A device would sort {rows * experts.chosen:,} tokens for its experts, and the "
                f"limit is {_MOST_ROWS:,}. Use fewer or shorter sequences, or more devices."
            )


def make_mesh(sizes: Mesh, *, abstract: bool) -> Any:
    require_known("mesh axis", sizes, AXES)
    for axis, size in sizes.items():
        require_size(f"The mesh axis {axis}", size, _MOST_DEVICES)
    require_size("The mesh's number of devices", math.prod(sizes.values()), _MOST_DEVICES)
    make: Any = AbstractMesh if abstract else jax.make_mesh
    return make(tuple(sizes.get(axis, 1) for axis in AXES), AXES, (AxisType.Auto,) * len(AXES))


def require_batch(config: Config, batch: int, length: int, devices: int = _MOST_DEVICES) -> None:
    require_size("The batch", batch, _LARGEST_BATCH, "It counts one step's sequences, not tokens.")
    require_size(
        "The sequence length", length, _LONGEST_SEQUENCE, "It counts the tokens of one sequence."
    )
    widest = max(config.width, config.mlp_width, config.heads * config.head_width)
    most_tokens = min(
        _MOST_VALUES // max(config.layers * widest, config.vocabulary),
        _MOST_PRODUCTS * devices // (config.width * max(widest, config.vocabulary)),
    )
    if batch * length > most_tokens:
        raise PodsimError(
            f"A batch of {batch:,} sequences of {length:,} has {batch * length:,} tokens, and the "
            f"limit for this model and mesh is {most_tokens:,}. Use fewer or shorter sequences."
        )


def indivisible(
    config: Config, mesh: Mesh, rules: Rules, batch: int = 0, length: int = 0
) -> list[tuple[str, int, str, int]]:
    """What the mesh does not divide: its name and size, and the axes and their size."""
    experts, mesh = config.experts, {**mesh, "128": 128 if mesh.get("context", 1) > 1 else 1}
    sizes = (
        ("batch", batch, rules["batch"]),
        ("sequence length", length, rules["positions"]),
        ("sequence length", length, (*rules["queries"], "128")),  # The kernel's smallest block.
        ("width", config.width, ["fsdp"]),
        ("MLP's width", config.mlp_width, ["tensor"]),
        ("number of heads", config.heads, ["tensor"]),
        ("number of experts", experts.count if experts else 1, ["expert"]),
        ("experts' width", experts.width if experts else 0, ["tensor"]),
    )
    found = []
    for name, size, axes in sizes:
        if size % (parts := math.prod(mesh.get(axis, 1) for axis in axes)):
            found.append((name, size, " x ".join(x for x in axes if mesh.get(x, 1) > 1), parts))
    return found


def require_division(
    config: Config, mesh: Mesh, rules: Rules, batch: int = 0, length: int = 0
) -> None:
    if mesh.get("expert", 1) > 1 and not config.experts:
        raise PodsimError("The mesh has an expert axis, and the model is dense. Use fsdp for it.")
    if mesh.get("context", 1) > 1 and not rules["queries"]:
        raise PodsimError("Only training has a context axis. For serving, use tensor or data.")
    if failures := indivisible(config, mesh, rules, batch, length):
        name, size, axes, parts = failures[0]
        nearest = [each for each in (size // parts * parts, size // parts * parts + parts) if each]
        raise PodsimError(
            f"The {name} of {size} does not divide by {axes} = {parts}, as "
            f"{' or '.join(map(str, nearest))} would. Change it or the mesh."
        )
