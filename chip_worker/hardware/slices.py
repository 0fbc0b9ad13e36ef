"""A slice: where its chips and devices are, and which of its links are faulty."""

import dataclasses
import functools
import json
import math
from typing import TYPE_CHECKING, Any, TypeVar

from chip_worker.hardware.chips import Chip, HardwareError, generations
from chip_worker.hardware.faults import CUT, LinkFaults

if TYPE_CHECKING:
    from chip_worker.hardware.fabric import Fabric

# Geometry works alike on one index and on a NumPy array of them.
Index = TypeVar("Index", int, Any)

_CHIPS_OF_A_HOST = 4


def _digits(index: Index, bases: tuple[int, ...]) -> tuple[Index, ...]:
    """The digits of `index` in a mixed base, fastest first."""
    return tuple(index // math.prod(bases[:place]) % base for place, base in enumerate(bases))


@dataclasses.dataclass(frozen=True)
class Slice:
    """A torus of chips, or several alike that the data-centre network joins.

    Chips are numbered along x, then y, then z, then slice. A chip's devices are consecutive.
    """

    name: str
    chip: Chip
    topology: tuple[int, ...]
    wraparound: tuple[bool, ...]
    num_slices: int = 1
    faults: LinkFaults = ()

    @property
    def chips(self) -> int:
        return math.prod(self.topology) * self.num_slices

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def device_grid(self) -> tuple[int, ...]:
        """The lengths of the axes that place a device: core, x, y, (z,) slice."""
        return (self.chip.devices, *self.topology, self.num_slices)

    @property
    def grid_wraps(self) -> tuple[bool, ...]:
        """Whether a link joins the ends of each axis of `device_grid`. Any two slices have one."""
        return (False, *self.wraparound, True)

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

        return sorted(range(self.devices), key=host)

    def devices_of_hosts(self, hosts: int) -> list[list[int]]:
        """Each host's, if the chips are shared out evenly among so many."""
        if hosts < 1 or self.chips % hosts:
            usual = max(1, self.chips // _CHIPS_OF_A_HOST)
            raise HardwareError(
                f"{self.name} has {self.chips} chips, which {hosts} hosts cannot share evenly. "
                f"Try {usual}, or another number that divides them."
            )
        devices, share = self.devices_by_host(), self.devices // hosts
        return [sorted(devices[at : at + share]) for at in range(0, self.devices, share)]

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
        from chip_worker.hardware import torus

        return torus.build(self.chip, self.topology, self.wraparound, self.num_slices, self.faults)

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
            "num_slices": self.num_slices,
            "device_kind": self.chip.device_kind,
            "hbm_bytes_per_device": self.chip.hbm_bytes,
        }

    def to_json(self) -> str:
        """Everything, for another of the pod's processes."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Slice":
        """Stored traces hold this text, so it may be another release's, with other figures."""
        fields = json.loads(text)
        stored = fields["chip"]
        defaults = vars(generations()[stored["generation"]])
        return cls(
            fields["name"],
            Chip.from_figures({name: stored.get(name, value) for name, value in defaults.items()}),
            tuple(fields["topology"]),
            tuple(fields["wraparound"]),
            fields["num_slices"],
            tuple(map(tuple, fields["faults"])),
        )
