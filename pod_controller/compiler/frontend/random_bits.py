"""Lets each device draw only its own shard of random bits, as a TPU does under a flag.

The partitioner would run `rng_bit_generator` whole on every device. It is given an elementwise
`map` of the state and the positions instead, which the importer turns into a `draw`.
"""

import json
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from pod_controller.compiler.frontend import modules

_KEY = "podsim_draw"


def make_elementwise(module: Any, artifact: bytes) -> bytes:
    """`artifact`, which is `module` serialized, with those replaced. It changes `module`."""
    if b"rng_bit_generator" not in artifact:
        return artifact
    for op in modules.find_ops(module.operation, ["stablehlo.rng_bit_generator"]):
        state, bits = op.results
        is_default = "DEFAULT" in str(op.attributes["rng_algorithm"])
        if is_default and state.type.shape == [2] and bits.type.rank and not list(state.uses):
            with ir.InsertionPoint(op), op.location:
                drawn = _draw(op.operands[0], bits.type)
            bits.replace_all_uses_with(drawn)
            op.erase()
    return modules.serialized(module)


def whole_shape(op: Any) -> tuple[int, ...] | None:
    """That of all the bits, if `op` stands for a generator."""
    mark = modules.mark_of(op, _KEY)
    return tuple(json.loads(mark)) if mark else None


def _draw(state: Any, bits: Any) -> Any:
    def array(element: Any, shape: Any = bits.shape) -> Any:
        return ir.RankedTensorType.get(shape, element)

    word, position = state.type.element_type, ir.IntegerType.get_signless(32)
    halves = [stablehlo.slice(state, [at], [at + 1], [1]) for at in range(2)]
    scalars = [stablehlo.reshape(array(word, []), half) for half in halves]
    operands = [stablehlo.broadcast_in_dim(array(word), scalar, []) for scalar in scalars]
    operands += [stablehlo.iota(array(position), axis) for axis in range(bits.rank)]
    mapped: Any = stablehlo.MapOp(bits, operands, list(range(bits.rank)))
    body = mapped.computation.blocks.append(*(array(x.type.element_type, []) for x in operands))
    with ir.InsertionPoint(body):
        stablehlo.return_([stablehlo.convert(array(bits.element_type, []), body.arguments[0])])
    modules.set_mark(mapped, _KEY, json.dumps(bits.shape))
    return mapped.result
