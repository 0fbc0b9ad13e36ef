"""The per-device program: what the compiler's passes rewrite and a chip executes.

It is in single-assignment form, and immutable. `encoding` turns it into a protobuf message, and
`text` prints and parses it.
"""

import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from chip_worker.ir import dtypes, layouts

Shape = layouts.Shape

# Its regions are of another dialect (see `chip_worker.mosaic`), so a walk does not enter them.
PALLAS_CALL = "pallas_call"


class Space(enum.Enum):
    """Where an array is kept."""

    HBM = "hbm"
    VMEM = "vmem"  # On the chip, from one kernel to the next. It is CMEM where a chip has that.
    HOST = "host"
    SMEM = "smem"  # These two are only for a Pallas kernel's refs.
    SEMAPHORE = "semaphore"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An array in a program. Two values are the same only if they are the same object."""

    dtype: dtypes.DType
    shape: Shape
    layout: layouts.Layout = ()  # If none is given, it is the one that pads the least.
    space: Space = Space.HBM
    size: int = dataclasses.field(init=False, repr=False)  # Passes ask for it all the time.

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", math.prod(self.shape))
        if self.shape and not self.layout:
            object.__setattr__(self, "layout", layouts.default_layout(self.dtype, self.shape))

    @property
    def numpy_bytes(self) -> int:
        """The RAM that it takes in the emulator."""
        return self.size * self.dtype.itemsize

    @property
    def packed_bytes(self) -> int:
        """Its data alone, as the hardware holds it: two int4 take one byte."""
        return -(-self.size * dtypes.bits(self.dtype) // 8)

    @property
    def padded_bytes(self) -> int:
        """What it takes of its memory space."""
        return layouts.padded_bytes(self.dtype, self.shape, self.layout)

    def like(self) -> "Value":
        return Value(self.dtype, self.shape, self.layout, self.space)

    def in_space(self, space: Space) -> "Value":
        return Value(self.dtype, self.shape, self.layout, space)

    def in_layout(self, layout: layouts.Layout) -> "Value":
        return Value(self.dtype, self.shape, layout, self.space)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Op:
    """Attributes are integers, strings, tuples of either, or arrays."""

    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    regions: tuple["Block", ...] = ()
    source: str = ""

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def condition(self) -> "Block":
        """Of a loop."""
        return self.regions[0]

    @property
    def body(self) -> "Block":
        """Of a loop or a kernel."""
        return self.regions[-1]

    def walk(self) -> Iterator["Op"]:
        """Itself, and every op of its regions."""
        yield self
        if self.name != PALLAS_CALL:
            for region in self.regions:
                yield from region.walk()

    def with_body(self, body: "Block") -> "Op":
        return dataclasses.replace(self, regions=(*self.regions[:-1], body))

    def with_attributes(self, **attributes: Any) -> "Op":
        return dataclasses.replace(self, attributes={**self.attributes, **attributes})


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Block:
    """A whole program, or a region of an op. It reads no value from outside itself."""

    parameters: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Value, ...]
    # The places of the arguments that a whole program must leave intact: those not donated.
    borrowed: tuple[int, ...] = ()

    def with_ops(self, ops: Iterable[Op]) -> "Block":
        return Block(self.parameters, tuple(ops), self.results, self.borrowed)

    def walk(self) -> Iterator[Op]:
        """Every op, those of regions included."""
        for op in self.ops:
            if op.regions:
                yield from op.walk()
            else:
                yield op

    def last_uses(self) -> list[list[Value]]:
        """For each op, the values that nothing needs once it has run."""
        needed = set(self.results)
        dying = []
        for op in reversed(self.ops):
            dying.append([v for v in dict.fromkeys(op.operands + op.results) if v not in needed])
            needed.update(op.operands)
        return dying[::-1]
