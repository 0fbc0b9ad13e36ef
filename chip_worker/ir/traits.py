"""What passes may ask about an op, so that they need not know its name.

Each op has one row of `Traits`, in the module of `chip_worker.ops` that computes it.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple


class Kind(enum.Enum):
    CONSTANT = enum.auto()  # It has no operands, and is there before the program starts.
    ELEMENTWISE = enum.auto()  # Its operands and its result have one shape.
    VIEW = enum.auto()  # Its elements are its first operand's, or follow from their positions.
    MOVE = enum.auto()  # It puts elements of several arrays together.
    REDUCTION = enum.auto()
    MATMUL = enum.auto()
    ARRAY = enum.auto()  # Any other function of whole arrays, such as a sort.
    COLLECTIVE = enum.auto()
    EXCHANGE = enum.auto()  # A collective whose sizes are data.
    COPY = enum.auto()  # The same elements, in other memory.
    START = enum.auto()  # It begins the transfer in its region, and the core goes on.
    DONE = enum.auto()  # It waits for a start's results. That start's operands may follow those.
    BARRIER = enum.auto()  # No pass moves work across it.
    KERNEL = enum.auto()  # Its region runs as one piece of work.
    LOOP = enum.auto()  # Its regions are a condition and a body.
    BRANCH = enum.auto()  # Its first operand picks a region, which gets the others.
    PALLAS = enum.auto()  # A kernel that a user wrote, which passes leave as it is.
    OPAQUE = enum.auto()  # It runs code that podsim cannot see into.


class Aliasing(enum.Enum):
    """Which memory an op's results take."""

    NONE = enum.auto()  # Their own.
    VIEWS = enum.auto()  # None, if every reader can read through the op.
    FORWARDS = enum.auto()  # Each is the operand at its own place.
    UPDATES = enum.auto()  # That of the first operand if it is dead, of which a part is written.
    OVERWRITES = enum.auto()  # That of any dead operand, since the op writes just behind its reads.


class Effects(enum.Enum):
    NONE = enum.auto()
    COMMUNICATES = enum.auto()  # Other devices wait for it, so all must run it equally often.
    CALLS_OUT = enum.auto()  # With `has_side_effect`, it runs even if nothing reads its results.


class Unit(enum.Enum):
    """What does an op's work."""

    NONE = enum.auto()
    VECTOR = enum.auto()
    MXU = enum.auto()
    DMA = enum.auto()
    LINKS = enum.auto()
    SPARSE_CORES = enum.auto()
    HOST = enum.auto()


class Traits(NamedTuple):
    # From an op to the function that performs it. An op with none is inlined before a chip runs
    # it, is a Pallas kernel, or else is for estimates only.
    rule: Callable[..., Any] | None
    kind: Kind
    aliasing: Aliasing = Aliasing.NONE
    effects: Effects = Effects.NONE
    unit: Unit = Unit.VECTOR
    needs_device: bool = False  # Then its rule takes the device as well as the op.
