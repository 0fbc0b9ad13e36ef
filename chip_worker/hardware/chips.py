"""Chip specifications: the built-in generations, and a user's changes to one."""

import dataclasses
import difflib
import errno
import functools
import json
import os
import reprlib
import select
import time
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from chip_worker.hardware.units import format_bytes


class HardwareError(ValueError):
    """A slice name or a chip file that describes no hardware."""


@dataclasses.dataclass(frozen=True)
class Chip:
    """One generation. Figures are per chip unless they say otherwise, and gbps is 10^9 bytes/s."""

    generation: str
    device_kind: str  # As JAX reports it.
    aliases: tuple[str, ...]
    nickname: str  # What Google's announcements call it.
    gke_model: str  # As GKE's metrics label it.
    cores: int  # TensorCores, which is what the number in a slice's name counts.
    devices: int  # JAX devices. Two cores under one device are a megacore.
    clock_ghz: float
    mxus_per_core: int
    mxu_side: int
    mxu_products_per_cell: float  # Of bf16, each cycle.
    int8_speedup: float  # Over bf16.
    int4_speedup: float
    fp8_speedup: float
    vector_alus: float  # Per lane and sublane of a core.
    vmem_mib: float  # Per core.
    smem_kib: float  # Per core.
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
    power_share: float  # Of that, once a program has kept the MXUs busy for a while.
    mxu_microseconds: float  # To set a matmul up and collect its last results.
    hbm_read_share: float  # Of the bandwidth, sustained.
    hbm_write_share: float
    dma_microseconds: float  # For a kernel's first byte to arrive, and again for its last to leave.
    reduction_microseconds: float  # To combine the lanes of a register.
    relayout_cycles: float  # To move a register's elements to other lanes.
    dma_block_mib: float  # The traffic in one step of a kernel's pipeline.
    special_function_slots: float  # ALU slots that go by for each exponential, logarithm or such.
    sine_slots: float  # For one register.
    exchange_slots: float  # In a round of a sort, to bring a register its partner and choose.
    index_nanoseconds: float  # From an index to the row that it names, in a gather or a scatter.
    sparse_cores: int  # That a program can use.
    sparse_core_lanes: int  # Of 32 bits, in all the tiles of one.
    offloads_by_default: bool  # Whether they take collectives and gathers without a flag.
    sparse_core_row_nanoseconds: float  # For one of them to gather a row of up to 512 bytes.
    link_share: float  # Of the nominal bandwidth, sustained.
    collective_microseconds: float  # To start one and synchronize its members.
    relay_microseconds: float  # For a member to pass a block on, beyond the hop's own latency.
    cube_side: int  # Of the cubes that optical switches join into slices, or 0 if there are none.
    rewire_seconds: float  # For the switches to make a new slice of them.
    pod_chips: int
    shapes: tuple[str, ...]  # The named slices, other than those made of whole cubes.
    wraparound: str  # A key of `names.WRAPAROUND_RULES`.
    chips_per_host: int  # Of a whole machine, which may hold two VMs.
    power: str  # "published" if its idle and busy power both are, or else "assumed".
    idle_watts: float
    core_watts: float  # Beyond that, while its cores work on anything at all.
    sparse_core_watts: float  # And while its SparseCores do.
    flop_picojoules: float  # Of the MXUs, in bf16.
    vector_picojoules: float  # For an op on 32 bits.
    hbm_picojoules: float  # These two are for a byte.
    link_picojoules: float
    host_watts: float  # Of a whole machine but for its chips, with its network and its fans.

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
    def smem_bytes(self) -> int:
        return int(self.smem_kib * 2**10)

    @property
    def kernel_vmem_bytes(self) -> int:
        return min(self.vmem_bytes, int(self.kernel_vmem_mib * 2**20))

    @property
    def on_chip_bytes(self) -> int:
        """The room for whole arrays: what kernels leave of VMEM, or else CMEM."""
        return max(self.vmem_bytes - self.kernel_vmem_bytes, int(self.cmem_mib * 2**20))

    @property
    def cores_per_device(self) -> int:
        return self.cores // self.devices

    @property
    def sparse_cores_per_device(self) -> int:
        return -(-self.sparse_cores // self.devices)

    def storage_seconds(self, size: float) -> float:
        """To read or write so many bytes of a checkpoint, through its host and the network."""
        return size / (min(self.pcie_gbps, self.dcn_gbps) * 1e9)

    @classmethod
    def from_figures(cls, figures: dict[str, Any]) -> "Chip":
        frozen: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in figures.items()
        }
        return cls(**frozen)


@dataclasses.dataclass(frozen=True)
class Gpu(Chip):
    """It is for estimates only, and a chip's figures stand for its own parts.

    An MXU is the tensor cores of one SM, and its side that of a thread block's tile. A vector ALU
    is 1,024 of its CUDA cores, and VMEM is its L2 cache. `link` is NVLink, and `dcn` the network
    beyond that. It waits for no DMA, since other warps run meanwhile.
    """

    launch_microseconds: float  # To start a kernel, and to drain its last wave.
    tf32_speedup: float  # Over bf16.
    fp4_speedup: float  # That of fp8, if it must be widened to that.
    narrow_share: float  # Of `mxu_share`, that products of 8 bits keep.
    domain_chips: int  # That NVLink's switches join.
    dcn_share: float  # Of that network's bandwidth, sustained.
    switch_sum_share: float  # Of NVLink's rate, if the switches can add. Otherwise it is 0.
    eager_share: float  # Of a link's rate, in NCCL's protocols for low latency.
    bulk_latency_factor: float  # Of a step of its protocol for full bandwidth, over one of those.
    collective_core_share: float  # Of the SMs, that a collective takes while it runs.


@functools.cache
def generations() -> dict[str, Chip]:
    """The TPUs', and then the GPUs'."""
    return _read_figures("chips.toml", Chip) | _read_figures("gpus.toml", Gpu)


def tpus() -> dict[str, Chip]:
    return {name: chip for name, chip in generations().items() if not isinstance(chip, Gpu)}


def _read_figures(file: str, kind: type[Chip]) -> dict[str, Chip]:
    tables = tomllib.loads(resources.files(__package__).joinpath(file).read_text())
    del tables["sources"]
    common, found = tables.pop("all", {}), {}
    for generation, table in tables.items():
        figures = {name: entry["value"] for name, entry in (common | table).items()}
        found[generation] = kind.from_figures({"generation": generation} | figures)
    return found


def adjustable(chip: Chip) -> dict[str, Any]:
    """The type of each figure that a file may set. The others decide what a slice's name means."""
    fixed = ("cores", "devices", "pod_chips", "domain_chips", "chips_per_host")
    fields = (field for field in dataclasses.fields(chip) if field.name not in fixed)
    return {field.name: field.type for field in fields if field.type in (int, float)}


# The least and the most of a figure, by the first of these that its name ends with. They leave room
# for any what-if, and catch a figure in the wrong unit, which the model would take at its word.
_RANGES: dict[str, tuple[float, float]] = {
    "hbm_gib": (0.00001, 100_000),
    "cmem_mib": (0, 100_000),
    "_kib": (0.001, 100_000_000),
    "_mib": (0.001, 100_000),
    "_gbps": (0.001, 1_000_000_000),
    "_ghz": (0.001, 100),
    "_microseconds": (0, 10_000_000),
    "_nanoseconds": (0, 10_000_000_000),
    "_seconds": (0, 1_000_000),
    "_watts": (0, 100_000),
    "_picojoules": (0, 10_000),
    "_slots": (0.001, 10_000),
    "switch_sum_share": (0, 1),
    "_share": (0.001, 1),
    "_per_cell": (0.001, 4096),
    "_speedup": (0.001, 1000),
    "_cycles": (0.001, 10_000),
    "_per_cycle": (0.001, 10_000),
    "sparse_cores": (0, 4096),
    "": (1, 4096),  # The counts.
}

_LARGEST_FILE = 64 << 10
_MOST_DOTS = 200  # In a line. tomllib's memory grows with the square of a dotted key's length.
_READ_SECONDS = 5
_FORM = "Write one figure a line, as in `hbm_gib = 32`."


def override(chip: Chip, file: str | os.PathLike[str]) -> Chip:
    """`chip` with the figures of a TOML file of `name = number` lines."""
    changes, types = _read_toml(Path(file)), adjustable(chip)
    if not changes:
        raise HardwareError(f"{file} sets no figure. {_FORM}")
    for name, value in changes.items():
        if name == "cube_side" and not chip.cube_side:
            raise HardwareError(f"{file} sets cube_side, and {chip.generation} has no cubes.")
        if name not in types:
            guesses = difflib.get_close_matches(name.lower(), types, n=1)
            hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
            raise HardwareError(
                f"{file}: {brief(name)} is not a figure that a chip file can set.{hint} "
                f"The figures are {', '.join(types)}."
            )
        if wanted := _unmet_requirement(name, value, is_count=types[name] is int):
            raise HardwareError(
                f"{file}: {name} must be {wanted}, not {brief(value)}. "
                f"On {chip.generation} it is {getattr(chip, name)}."
            )
    return dataclasses.replace(chip, **changes)


def _unmet_requirement(name: str, value: object, *, is_count: bool) -> str | None:
    least, most = next(limits for ending, limits in _RANGES.items() if name.endswith(ending))
    kind = "a positive whole number" if is_count else "a positive number"
    if not (type(value) is int or (type(value) is float and not is_count)):
        return kind
    if least <= value <= most:
        return None
    return f"{kind if least else 'a number'} from {least} to {most:,}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = read_configuration(path, _LARGEST_FILE)
    except OSError as error:
        raise HardwareError(
            f"Cannot read the chip file {path}: {error.strerror}. {_FORM}"
        ) from None
    # Windows editors start a file with a byte-order mark, and PowerShell writes UTF-16.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        if all(line.count(".") <= _MOST_DOTS for line in text.split("\n")):
            return tomllib.loads(text)
    except ValueError as error:
        raise HardwareError(f"{path} is not valid TOML: {error}. {_FORM}") from None
    except RecursionError:
        pass
    raise HardwareError(f"{path} is nested hundreds of levels deep. {_FORM}")


def read_configuration(path: Path, most_bytes: int) -> bytes:
    """A small file's bytes. It may be a pipe or a device, whose size only reading can tell.

    Raises:
        OSError: It cannot be read, is too large or does not end, as `strerror` says.
    """
    data, deadline = b"", time.monotonic() + _READ_SECONDS
    # A plain `open` would wait for ever for a named pipe's writer.
    with open(
        path, "rb", 0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
    ) as file:
        ready = select.poll()
        ready.register(file, select.POLLIN)
        while len(data) <= most_bytes:
            left = deadline - time.monotonic()
            if left < 0 or not ready.poll(1000 * left):
                raise OSError(errno.ETIMEDOUT, f"it did not end within {_READ_SECONDS} s")
            if not (piece := file.read(most_bytes + 1)):
                return data
            data += piece
        size = os.fstat(file.fileno()).st_size
    found = format_bytes(size) if size > most_bytes else "more"
    raise OSError(errno.EFBIG, f"the limit is {format_bytes(most_bytes)}, and it has {found}")


def brief(value: object) -> str:
    """A user's value for a message, however long or deep it is."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 80, 2
    try:
        return shortener.repr(value)
    except ValueError:  # Python refuses to print it.
        return "a number of thousands of digits"
