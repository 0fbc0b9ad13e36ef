"""The report's one declaration. docs/estimating.md says what each field means.

The controller fills these classes, and the JSON and `podsim.Report` are made from them. A report
that was stored before a field was added reads it as its default, or as empty: see `stored`.
"""

import dataclasses
import json
from typing import Any, Self

from pod_proto import stored

OVERFLOWS = ("hbm-overflow", "smem-overflow", "vmem-overflow")  # The findings on what does not fit.


@dataclasses.dataclass(frozen=True)
class SliceDescription:
    name: str
    generation: str
    chips: int
    devices: int
    topology: list[int]
    wraparound: list[bool]
    twisted: bool
    num_slices: int
    device_kind: str
    hbm_bytes_per_device: int
    power: str


@dataclasses.dataclass(frozen=True)
class Collective:
    op: str
    bytes: int
    group_size: int
    count: float
    seconds: float
    source: str


@dataclasses.dataclass(frozen=True)
class Link:
    chip: int
    neighbour: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class Kernel:
    source: str
    name: str
    unit: str
    count: float
    seconds: float  # These three are for all `count` of them.
    flops: int
    hbm_bytes: int
    recomputed: bool
    vmem_bytes: int


@dataclasses.dataclass(frozen=True)
class PeakArray:
    source: str
    shape: str
    count: int
    bytes: int  # For all `count` of them.


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    executions: int
    seconds: float
    exposed_comm_seconds: float
    flops: int
    mxu_utilization: float
    joules: float
    hbm_traffic_bytes: int
    host_traffic_bytes: int
    argument_bytes: int
    peak_hbm_bytes: int
    resident_bytes: int
    hbm_limit_bytes: int
    fits: bool
    overflow_bytes: int
    vmem_peak_bytes: int
    kernels: list[Kernel] = dataclasses.field(repr=False)
    peak_arrays: list[PeakArray] = dataclasses.field(repr=False)
    collectives: list[Collective]
    links: list[Link] = dataclasses.field(repr=False)
    assumptions: list[str]


@dataclasses.dataclass(frozen=True)
class Finding:
    code: str
    message: str
    source: str
    share: float = 0  # Of the time or of the HBM, that is at stake.


@dataclasses.dataclass(frozen=True)
class ShardedArray:
    path: str
    dtype: str
    shape: list[int]
    spec: list[list[str]]  # The mesh axes that split each dimension.


@dataclasses.dataclass(frozen=True)
class Candidate:
    mesh: dict[str, int]
    chosen: bool
    verdict: str
    seconds: float | None  # These three are None if it could not be compiled.
    peak_hbm_bytes: int | None
    fits: bool | None


@dataclasses.dataclass(frozen=True)
class Sharding:
    strategy: str
    mesh: dict[str, int]
    arrays: list[ShardedArray]
    candidates: list[Candidate]
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class Goodput:
    share: float  # Of all of these seconds, the useful ones.
    useful_seconds: float
    lost_steps: int
    lost_seconds: float
    rewiring_seconds: float
    restoring_seconds: float


@dataclasses.dataclass(frozen=True)
class Report:
    slice: SliceDescription
    programs: list[Program]
    findings: list[Finding]
    sharding: Sharding | None = None  # These two are of a training job.
    goodput: Goodput | None = None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def _from_dict(cls, fields: dict[str, Any]) -> Self:
        return stored.read(cls, fields)


def to_json(value: Any) -> str:
    """A report, or lists and dicts that hold reports, as they are sent and stored."""
    return json.dumps(value, default=_fields)


def from_json(text: str) -> Report:
    return Report._from_dict(json.loads(text))


def _fields(record: Any) -> dict[str, Any]:
    """Several times as fast as `asdict`, which copies every value."""
    fields: dict[str, Any] = vars(record)
    if isinstance(record, Report):
        return {name: value for name, value in fields.items() if value is not None}
    return fields
