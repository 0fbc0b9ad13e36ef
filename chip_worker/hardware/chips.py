"""Chip specifications: the built-in generations, and a user's changes to one."""

import dataclasses
import difflib
import functools
import math
import os
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any


class HardwareError(ValueError):
    """A slice name or a chip file that describes no hardware."""


@dataclasses.dataclass(frozen=True)
class Chip:
    """One generation. Figures are per chip unless they say otherwise, and gbps is 10^9 bytes/s."""

    generation: str
    device_kind: str  # As JAX reports it.
    aliases: tuple[str, ...]
    cores: int  # TensorCores, which is what the number in a slice's name counts.
    devices: int  # JAX devices. Two cores under one device are a megacore.
    clock_ghz: float
    mxus_per_core: int
    mxu_side: int
    mxu_products_per_cell: int  # Of bf16, each cycle.
    int8_speedup: float  # Over bf16.
    int4_speedup: float
    fp8_speedup: float
    vector_alus: int  # Per lane and sublane of a core.
    vmem_mib: float  # Per core.
    cmem_mib: float
    hbm_gib: float  # The usable size, where that is published.
    hbm_gbps: float
    pcie_gbps: float
    link_gbps: float  # One link, one way, nominal.
    hop_microseconds: float
    dcn_gbps: float
    dcn_microseconds: float  # From a chip to its counterpart, through both hosts.
    die_link_speedup: float  # Of the link between a chip's two devices, over one between chips.
    kernel_vmem_mib: float  # What one kernel's tiles may take. The rest holds whole arrays.
    weight_rows_per_cycle: float  # That an MXU loads, in bf16.
    mxu_share: float  # Of the clock, sustained.
    mxu_microseconds: float  # To set a matmul up and collect its last results.
    hbm_read_share: float  # Of the bandwidth, sustained.
    hbm_write_share: float
    dma_microseconds: float  # For a kernel's first byte to arrive, and again for its last to leave.
    reduction_microseconds: float  # To combine the lanes of a register.
    dma_block_mib: float  # The traffic in one step of a kernel's pipeline.
    link_share: float  # Of the nominal bandwidth, sustained.
    collective_microseconds: float  # To start one and synchronize its members.
    pod_chips: int
    shapes: tuple[str, ...]  # The named slices, other than those made of whole cubes.
    wraparound: str  # A key of `names.WRAPAROUND_RULES`.

    @property
    def dimensions(self) -> int:
        return self.shapes[0].count("x") + 1

    @property
    def hbm_bytes(self) -> int:
        """The HBM of one device. A chip's two devices do not share theirs."""
        return int(self.hbm_gib * 2**30) // self.devices

    @property
    def vmem_bytes(self) -> int:
        return int(self.vmem_mib * 2**20)

    @property
    def kernel_vmem_bytes(self) -> int:
        return min(self.vmem_bytes, int(self.kernel_vmem_mib * 2**20))

    @property
    def cores_per_device(self) -> int:
        return self.cores // self.devices

    @classmethod
    def from_figures(cls, figures: dict[str, Any]) -> "Chip":
        frozen: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in figures.items()
        }
        return cls(**frozen)


@functools.cache
def generations() -> dict[str, Chip]:
    tables = tomllib.loads(resources.files(__package__).joinpath("chips.toml").read_text())
    del tables["sources"]
    return {
        generation: Chip.from_figures(
            {"generation": generation} | {name: entry["value"] for name, entry in table.items()}
        )
        for generation, table in tables.items()
    }


# The other fields decide what a slice's name means, so a file may not change them.
_ADJUSTABLE = {
    field.name: field.type
    for field in dataclasses.fields(Chip)
    if field.type in (int, float) and field.name not in ("cores", "devices", "pod_chips")
}


def override(chip: Chip, file: str | os.PathLike[str]) -> Chip:
    """`chip` with the figures of a TOML file of `name = number` lines."""
    changes = _read_toml(Path(file))
    if not changes:
        raise HardwareError(f"{file} sets no figure. Write one a line, as in `hbm_gib = 32`.")
    for name, value in changes.items():
        if name not in _ADJUSTABLE:
            guesses = difflib.get_close_matches(name, _ADJUSTABLE, n=1)
            hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
            raise HardwareError(
                f"{file}: {name!r} is not a figure that a chip file can set.{hint} "
                f"The figures are {', '.join(_ADJUSTABLE)}."
            )
        whole = _ADJUSTABLE[name] is int
        is_number = type(value) is int or (type(value) is float and not whole)
        if not (
            is_number
            and (0 < value < math.inf or (value == 0 and name.endswith(("cmem_mib", "seconds"))))
        ):
            raise HardwareError(
                f"{file}: {name} must be a positive {'whole ' * whole}number, not {value!r}. "
                f"On {chip.generation} it is {getattr(chip, name)}."
            )
    return dataclasses.replace(chip, **changes)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        # Windows editors start a file with a byte-order mark, and PowerShell writes UTF-16.
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return tomllib.loads(data.decode(encoding))
    except OSError as error:
        raise HardwareError(f"Cannot read the chip file {path}: {error.strerror}.") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise HardwareError(
            f"{path} is not valid TOML: {error}. Write one figure a line, as in `hbm_gib = 32`."
        ) from None
