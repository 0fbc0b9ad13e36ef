"""How a `pallas_call`'s operands and results become the parameters of its body.

The operands are the grid's dynamic sides, the prefetched tables, and the inputs. The body takes its
place in the grid, a ref for each table, input and result, and its scratch. The other regions map a
place in the grid and the tables to the first element of each window.

| Attribute | |
|---|---|
| `kernel`, `line` | Its name, and the first line of its own that does anything. |
| `grid`, `semantics` | For each axis, its side or `DYNAMIC`, and how cores may share it. |
| `prefetch` | How many tables there are. |
| `buffers` | For each table, input and result, how many blocks of it are on the chip at once. With none, the body gets the array itself. |
| `aliases` | For each result, the operand whose memory it starts as, or -1. |
| `reloaded`, `padded` | The places of the results that are read back when a block is visited again, and of the windows that may lie outside their arrays. |
"""  # noqa: E501

from typing import Any, NamedTuple

from chip_worker.errors import used_at
from chip_worker.ir.program import Block, Op, Value

DYNAMIC = -1


class Window(NamedTuple):
    """An array of which the pipeline keeps one block at a time on the chip."""

    at: int  # Among the tables, inputs and results.
    array: Value
    block: Value  # The body's parameter.
    index_map: Block
    buffers: int
    is_read: bool
    is_written: bool
    is_padded: bool

    @property
    def is_whole(self) -> bool:
        return self.block.size == self.array.size and not self.is_padded


class Signature:
    def __init__(self, call: Op) -> None:
        self.grid: tuple[int, ...] = call["grid"]
        self.dynamic_sides = self.grid.count(DYNAMIC)
        self.arrays = call.operands[self.dynamic_sides :] + call.results
        self.inputs = len(self.arrays) - len(call.results)  # With the tables.
        self.ids = call.body.parameters[: len(self.grid)]
        self.refs = call.body.parameters[len(self.grid) :]
        self.prefetch: int = call["prefetch"]
        moved = [at for at, count in enumerate(call["buffers"]) if count]
        self.windows = [
            Window(
                at,
                self.arrays[at],
                self.refs[at],
                index_map,
                call["buffers"][at],
                is_read=at < self.inputs or at in call["reloaded"],
                is_written=at >= self.inputs,
                is_padded=at in call["padded"],
            )
            for at, index_map in zip(moved, call.regions[:-1], strict=True)
        ]
        self.scratch = self.refs[len(self.arrays) :]
        semantics = call["semantics"]
        # Each core runs the steps that have its own number on this axis.
        self.core_axis = semantics.index("core_parallel") if "core_parallel" in semantics else None
        self.cores = 1 if self.core_axis is None else self.grid[self.core_axis]

    def sides(self, dynamic: list[int]) -> list[int]:
        given = iter(dynamic)
        return [max(next(given), 0) if side == DYNAMIC else side for side in self.grid]


def describe(call: Op) -> str:
    called = f" (called at {call.source})" if call.source not in ("", call["line"]) else ""
    return f"Pallas kernel `{call['kernel']}`{used_at(call['line'])}{called}"


def by_role(op: Op, operands: Any) -> dict[str, Any]:
    """A DMA and a signal have optional operands, which their attribute `roles` names."""
    return dict(zip(op["roles"], operands, strict=True))
