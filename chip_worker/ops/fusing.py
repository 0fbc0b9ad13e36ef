"""Cuts a kernel into stages: runs of ops that machine code can do, and the others between them.

Those are the ops whose bits only NumPy can give, such as `exponential`, and those of rare types.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chip_worker.ir import dtypes
from chip_worker.ir.program import Block, Op, Value
from chip_worker.native import Instruction, Recipe

_TYPES = ("bfloat16", "bool", "float32", "int32", "uint32")

# The ops that are one instruction of the same name, and for which kinds of operand.
PLAIN = {
    **dict.fromkeys(("abs", "divide", "maximum", "minimum", "negate", "rsqrt", "sqrt"), "f"),
    **dict.fromkeys(("add", "multiply", "subtract"), "fiu"),
    **dict.fromkeys(("and", "not", "or", "xor"), "biu"),
    "select": "bfiu",
}

_CONVERSIONS = {
    ("bfloat16", "float32"): "flush",
    ("float32", "bfloat16"): "flush",
    ("bool", "bfloat16"): "to_float",
    **{(name, "float32"): "to_float" for name in ("bool", "int32", "uint32")},
}


class Stage(NamedTuple):
    ops: list[Op]
    reads: list[Value]  # From before it.
    writes: list[Value]  # For after it.
    recipe: Recipe | None


def stages(body: Block) -> Iterator[Stage]:
    """Its reductions are left out."""
    computing = [op for op in body.ops if op.name != "reduce"]
    readers = {value: op for op in body.ops for value in op.operands}  # The last of each.
    reduced = {op.operands[0] for op in body.ops if op.name == "reduce"}
    for is_native, run in itertools.groupby(computing, lambda op: bool(_instruction(op))):
        ops = list(run)
        made, own = {op.result for op in ops}, set(ops)
        reads = list(dict.fromkeys(x for op in ops for x in op.operands if x not in made))
        leaving = reduced.union(body.results, (x for x in made if readers.get(x) not in own))
        writes = [op.result for op in ops if op.result in leaving]
        yield Stage(ops, reads, writes, _recipe(ops, reads, writes) if is_native else None)


def _instruction(op: Op) -> str | None:
    types = [value.dtype.name for value in (*op.operands, op.result)]
    if not op.operands or any(name not in _TYPES for name in types):
        return None
    if op.name == "convert":
        return _CONVERSIONS.get((types[0], types[1]))
    if op.name == "compare":
        return None if op.get("compare_type") == "TOTALORDER" else op["comparison_direction"]
    return op.name if _kind(op) in PLAIN.get(op.name, "") else None


def _kind(op: Op) -> str:
    return dtypes.kind(op.operands[-1].dtype)


def _recipe(ops: Sequence[Op], reads: Sequence[Value], writes: Sequence[Value]) -> Recipe:
    numbers = {value: at for at, value in enumerate(reads)}
    instructions: list[Instruction] = []
    for op in ops:
        operands = tuple(numbers[value] for value in op.operands)
        instructions.append(Instruction(str(_instruction(op)), operands, _kind(op)))
        if op.result.dtype == dtypes.BFLOAT16:
            instructions.append(Instruction("round", (len(reads) + len(instructions) - 1,), "f"))
        numbers[op.result] = len(reads) + len(instructions) - 1
    return Recipe(len(reads), tuple(instructions), tuple(numbers[value] for value in writes))
