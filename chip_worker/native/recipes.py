"""What a loop computes, and over what kind of arrays."""

from typing import Literal, NamedTuple

# How an array's elements lie along the innermost loop.
Spacing = Literal["dense", "repeated", "strided"]


class Instruction(NamedTuple):
    """On one element, whose operands are earlier values. A bf16 is held as an f32."""

    name: str  # Of a rule in `emitting`.
    operands: tuple[int, ...]
    kind: str  # NumPy's letter for its last operand: b, i, u or f.


class Recipe(NamedTuple):
    """Its values are numbered: first the inputs, and then each instruction's."""

    inputs: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]


class Variant(NamedTuple):
    """All that one piece of machine code is made for. Sizes and strides come at run time."""

    recipe: Recipe
    depth: int  # Of its nest of loops.
    arrays: tuple[tuple[str, Spacing], ...]  # The inputs' and the outputs', with their types.
