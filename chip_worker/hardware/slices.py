"""A slice: where its chips and devices are, and which of its links are faulty."""

import collections
import dataclasses
import functools
import json
import math
from typing import TYPE_CHECKING, Any, TypeVar

from chip_worker.hardware.chips import Chip, Gpu, HardwareError, brief, generations
from chip_worker.hardware.faults import CUT, LinkFaults

if TYPE_CHECKING:
    from chip_worker.hardware.fabric import Fabric

# Geometry works alike on one index and on a NumPy array of them.
Index = TypeVar("Index", int, Any)

CHIPS_OF_A_HOST = 4
_MOST_SPARES = 256

WHAT_HAS_CUBES = (
    "Only slices of three dimensions whose sides are multiples of a cube's are made of cubes. A "
    "cube's side is 4, unless a chip file sets cube_side."
)


def _digits(index: Index, bases: tuple[int, ...]) -> tuple[Index, ...]:
    """The digits of `index` in a mixed base, fastest first."""
    return tuple(index // math.prod(bases[:place]) % base for place, base in enumerate(bases))


@dataclasses.dataclass(frozen=True)
class Slice:
    """A torus of chips, or several alike that the data-centre network joins.

    Chips are numbered along x, then y, then z, then slice. A chip's devices are consecutive.
    GPUs have two axes and no torus: x is the place in an NVLink domain, and y is the domain.
    """

    name: str
    chip: Chip
    topology: tuple[int, ...]
    wraparound: tuple[bool, ...]
    num_slices: int = 1
    faults: LinkFaults = ()
    is_twisted: bool = False  # See `twists`.

    @property
    def chips(self) -> int:
        return math.prod(self.topology) * self.num_slices

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def is_of_gpus(self) -> bool:
        return isinstance(self.chip, Gpu)

    @property
    def device_grid(self) -> tuple[int, ...]:
        """The lengths of the axes that place a device: core, x, y, (z,) slice."""
        return (self.chip.devices, *self.topology, self.num_slices)

    @property
    def grid_wraps(self) -> tuple[bool, ...]:
        """Whether a link joins the ends of each axis of `device_grid`. Any two slices have one."""
        rings = [
            wraps and not (self.is_twisted and side < max(self.topology))
            for wraps, side in zip(self.wraparound, self.topology, strict=True)
        ]
        return (False, *rings, True)

    @property
    def rings(self) -> tuple[bool, ...]:
        """Whether wrapping adds a link to each axis. Two chips have only one between them."""
        pairs = zip(self.wraparound, self.topology, strict=True)
        return tuple(wraps and side > 2 for wraps, side in pairs)

    @property
    def wiring(self) -> tuple[object, ...]:
        """The same for all names of one slice, such as v5e-8 and v5e:2x4."""
        return self.chip.generation, self.topology, self.rings, self.is_twisted, self.num_slices

    @property
    def switches(self) -> int:
        """Optical ones, if it is made of whole cubes: one for each place on each axis's face."""
        side = self.chip.cube_side
        is_of_cubes = side and not any(length % side for length in self.topology)
        return 3 * side**2 * self.num_slices if is_of_cubes else 0

    @functools.cached_property
    def cubes(self) -> list[list[int]]:
        """The chips of each, if it is made of whole cubes. Both are numbered as chips are."""
        side, found = self.chip.cube_side, collections.defaultdict(list)
        if not self.switches:
            return []
        for chip in range(self.chips):
            *position, slice_index = self.chip_position(chip)
            found[slice_index, *(at // side for at in reversed(position))].append(chip)
        return [found[place] for place in sorted(found)]

    def device_position(self, device: Index) -> tuple[Index, ...]:
        return _digits(device, self.device_grid)

    def chip_position(self, chip: int) -> tuple[int, ...]:
        """x, y, (z,) slice."""
        return _digits(chip, self.device_grid[1:])

    def devices_by_host(self) -> list[int]:
        """The order of `jax.devices()`. A host has a block of 2 x 2 chips."""

        def host(device: int) -> tuple[int, ...]:
            _, x, y, *beyond = self.device_position(device)
            return *reversed(beyond), y // 2, x // 2

        return sorted(range(self.devices), key=None if self.is_of_gpus else host)

    def devices_of_hosts(self, hosts: int) -> list[list[int]]:
        """Each host's, if the chips are shared out evenly among so many."""
        if hosts < 1 or self.chips % hosts:
            usual = max(1, self.chips // CHIPS_OF_A_HOST)
            raise HardwareError(
                f"{self.name} has {self.chips} chips, which {hosts} hosts cannot share evenly. "
                f"Try {usual}, or another number that divides them."
            )
        devices, share = self.devices_by_host(), self.devices // hosts
        return [sorted(devices[at : at + share]) for at in range(0, self.devices, share)]

    def require_tpus(self) -> None:
        if self.is_of_gpus:
            raise HardwareError(
                f"{self.name} is of GPUs, which podsim only estimates and does not emulate. Give "
                "it to `podsim estimate`, `podsim plan` or podsim.estimate, or run on a TPU slice "
                "such as v5e-8."
            )

    def check_spares(self, cubes: object) -> None:
        if type(cubes) is not int or not 0 <= cubes <= _MOST_SPARES:
            raise HardwareError(f"Spare cubes are from 0 to {_MOST_SPARES}, not {brief(cubes)}.")
        if cubes and not self.cubes:
            raise HardwareError(f"{self.name} can have no spare cubes. {WHAT_HAS_CUBES}")

    def device_attributes(self, device: int) -> dict[str, int | tuple[int, ...]]:
        """Under the names that a TPU's devices have them."""
        core, *position, slice_index = self.device_position(device)
        return {
            "coords": (*position, 0)[:3],  # JAX expects three, even in 2D.
            "core_on_chip": core,
            "num_cores": self.chip.cores_per_device,
            "slice_index": slice_index,
        }

    def chip_of(self, device: int) -> int:
        return device // self.chip.devices

    def devices_of(self, chip: int) -> range:
        return range(chip * self.chip.devices, (chip + 1) * self.chip.devices)

    @functools.cached_property
    def fabric(self) -> "Fabric":
        """The links and their routes. This is where a slice chooses its builder."""
        # A builder needs NumPy, which the command would otherwise wait for each time it starts.
        from chip_worker.hardware import switched, torus

        return switched.build(self) if self.is_of_gpus else torus.build(self)

    def slowness(self, chip: int, neighbour: int) -> float:
        ends = sorted((chip, neighbour))
        return next((factor for *link, factor in self.faults if link == ends), 1)

    def with_fault(self, chip: int, neighbour: int, factor: float) -> "Slice":
        """A factor of 1 makes the link sound again."""
        low, high = sorted((chip, neighbour))
        faults = [fault for fault in self.faults if fault[:2] != (low, high)]
        if factor != 1:
            faults.append((low, high, factor))
        return dataclasses.replace(self, faults=tuple(sorted(faults)))

    def repaired(self) -> "Slice":
        return dataclasses.replace(self, faults=())

    @property
    def has_cuts(self) -> bool:
        return any(factor == CUT for *_, factor in self.faults)

    def moved(self, chip: int, axis: int, coordinate: int) -> int:
        """The chip whose position is that of `chip`, but for one coordinate."""
        stride = math.prod(self.topology[:axis])
        return chip + (coordinate - self.chip_position(chip)[axis]) * stride

    def next_along(self, chip: int, axis: int) -> int:
        """The chip after it up an axis, which from the last is where a wrapping link would lead."""
        position, side = self.chip_position(chip), self.topology[axis]
        after = self.moved(chip, axis, (position[axis] + 1) % side)
        if self.is_twisted and position[axis] + 1 == side < max(self.topology):
            for long in (at for at, length in enumerate(self.topology) if length > side):
                after = self.moved(after, long, (position[long] + side) % (2 * side))
        return after

    def describe_chip(self, chip: int) -> str:
        *position, slice_index = self.chip_position(chip)
        within = f" in slice {slice_index}" if self.num_slices > 1 else ""
        return f"chip {chip} at ({', '.join(map(str, position))}){within}"

    def to_dict(self) -> dict[str, Any]:
        """The public description. Chips and devices are counted over all slices."""
        return {
            "name": self.name,
            "generation": self.chip.generation,
            "chips": self.chips,
            "devices": self.devices,
            "topology": list(self.topology),
            "wraparound": list(self.wraparound),
            "twisted": self.is_twisted,
            "num_slices": self.num_slices,
            "device_kind": self.chip.device_kind,
            "hbm_bytes_per_device": self.chip.hbm_bytes,
            "power": self.chip.power,
        }

    def to_json(self) -> str:
        """Everything, for another of the pod's processes."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Slice":
        """Stored traces hold this text, so it may be another release's, with other figures."""
        fields = json.loads(text)
        stored = fields["chip"]
        built_in = generations()[stored["generation"]]
        return cls(
            fields["name"],
            built_in.from_figures(
                {name: stored.get(name, x) for name, x in vars(built_in).items()}
            ),
            tuple(fields["topology"]),
            tuple(fields["wraparound"]),
            fields["num_slices"],
            tuple(map(tuple, fields["faults"])),
            fields.get("is_twisted", False),
        )
