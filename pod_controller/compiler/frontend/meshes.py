"""Lays a mesh on the torus, as `jax.make_mesh` would."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from jax.experimental import mesh_utils

from chip_worker.hardware import Slice


@dataclasses.dataclass(frozen=True)
class _Device:
    """As much of a device as `mesh_utils` reads."""

    id: int
    device_kind: str
    coords: tuple[int, ...]
    core_on_chip: int
    slice_index: int
    platform: str = "tpu"
    process_index: int = 0


def place(mesh: Mapping[str, int], slice_: Slice) -> list[int]:
    """The device of each partition."""
    shape, size = tuple(mesh.values()), math.prod(mesh.values())
    listed = slice_.devices_by_host()
    if size < slice_.devices or size == 1 or slice_.is_of_gpus:
        return listed[:size]  # These need not be a torus.
    core, *position, slice_index = slice_.device_position(np.arange(size))
    coords = np.stack([*position, 0 * core][:3], 1).tolist()
    devices = [
        _Device(at, slice_.chip.device_kind, tuple(coords[at]), int(core[at]), int(slice_index[at]))
        for at in listed
    ]
    try:
        if slice_.num_slices == 1:
            placed = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        else:
            across = _across_slices(mesh, slice_.num_slices)
            within = [side // slices for side, slices in zip(shape, across, strict=True)]
            placed = mesh_utils.create_hybrid_device_mesh(
                within, across, devices, allow_split_physical_axes=True
            )
    except (AssertionError, NotImplementedError, ValueError):
        return listed  # JAX knows only the shapes that Google rents out.
    return [device.id for device in placed.flat]


def _across_slices(mesh: Mapping[str, int], slices: int) -> list[int]:
    """How many slices each axis spans: first any axes named `dcn...`, then the leading ones."""
    spans = {}
    for name in sorted(mesh, key=lambda name: not name.startswith("dcn")):
        spans[name] = math.gcd(mesh[name], slices)
        slices //= spans[name]
    return [spans[name] for name in mesh]
