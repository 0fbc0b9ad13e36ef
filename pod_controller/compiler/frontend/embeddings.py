"""The custom calls of jax-tpu-embedding, as ops of our own."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from chip_worker.errors import unsupported
from chip_worker.hardware import Chip
from chip_worker.ir.program import Block, Op, Shape, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind, partitions
from chip_worker.ops.embeddings import GRADIENTS
from chip_worker.ops.partitions import ALIGNMENT, MINIBATCHES, POINTERS
from pod_controller.compiler import limits, rewriting

_MODULO = 1  # The only way of sharding a table that the library has.
_LIMITS = ("max_ids_per_partition", "max_unique_ids_per_partition")


class Call(NamedTuple):
    op: Op  # It has the target's name, and the optimizer as its region.
    config: str
    chip: Chip
    devices: int


def import_call(call: Call) -> list[Op]:
    limits.require_sparse_cores(f"The custom call `{call.op.name}`", call.op.source, call.chip)
    return RULES[call.op.name](call)


def _embedding(call: Call, name: str, rest: tuple[Value, ...]) -> list[Op]:
    """`rest` are the operands that come after the ids."""
    given, config = call.op, json.loads(call.config)["sparse_dense_matmul_config"]
    if config["sharding_strategy"] != _MODULO:
        raise unsupported(f"the sharding strategy {config['sharding_strategy']}", given.source)
    cores, is_minibatched = call.chip.sparse_cores_per_device, _is_minibatched(given)
    attributes = {each: config[each] for each in _LIMITS}
    attributes |= {"cores": cores, "shards": cores * call.devices, "is_minibatched": is_minibatched}
    if levels := config.get("quantization_config"):
        bounds = [levels[each] for each in ("min_value", "max_value", "num_buckets")]
        attributes["levels"] = np.array(bounds, np.float32)
    count = Value(np.dtype(np.int32), ())
    if is_minibatched:
        counting = Op("reshape", (given.operands[MINIBATCHES],), (count,))
    else:
        counting = Op("constant", (), (count,), {"value": np.ones((), np.int32)})
    operands = (*given.operands[:MINIBATCHES], count, *rest)
    op = Op(name, operands, given.results, attributes, given.regions, given.source)
    _require_division(op, call)
    return [counting, op]


def _is_minibatched(given: Op) -> bool:
    return "Minibatching" in given.name


def _after_the_ids(given: Op) -> tuple[Value, ...]:
    return given.operands[MINIBATCHES + _is_minibatched(given) :]


def _require_division(op: Op, call: Call) -> None:
    cores, pointers = op["cores"], op.operands[POINTERS].size
    needed = cores * max(op["shards"], ALIGNMENT)
    advice = (
        f"Call it under jax.shard_map over all of the program's {call.devices} device(s), and give "
        f"the library global_device_count={call.devices} and num_sc_per_device={cores}."
    )
    if pointers % needed or (pointers != needed and not op["is_minibatched"]):
        problem = f"a device has {pointers} row pointers, and {call.chip.generation} needs {needed}"
        raise partitions.fault(op, f"{problem}. {advice}")
    for value in (op.operands[GRADIENTS], op.results[0]):
        if not value.size or value.shape[0] % cores:
            raise partitions.fault(op, f"{cores} SparseCores cannot share a {value}. {advice}")


def _lookup(call: Call) -> list[Op]:
    table, _ = _after_the_ids(call.op)  # The other is the sums' start, which is always zero.
    return _embedding(call, "embedding_lookup", (table,))


def _update(call: Call) -> list[Op]:
    given, rest, count = call.op, _after_the_ids(call.op), len(call.op.results)
    if given.name == "SparseDenseMatmulGradOptimizerUpdateWithMinibatchingOp":
        rest = (rest[count], *rest[:count], *rest[count + 1 :])  # Its variables come first.
    *before, op = _embedding(call, "embedding_update", rest)
    op = op.with_body(_for_one_element(op.body, given.source))
    return [*before, op.with_attributes(updates=tuple(range(GRADIENTS + 1, GRADIENTS + 1 + count)))]


def _for_one_element(optimizer: Block, source: str) -> Block:
    """It is written for a row. As a function of scalars, a chip can apply it to all at once."""
    ops = []
    for op in optimizer.ops:
        if op.name == "constant" and np.unique(op["value"]).size == 1:
            op = op.with_attributes(value=np.asarray(op["value"].flat[0]))
        elif op.name == "broadcast_in_dim" or op.name == "reshape":
            op = Op("reshape", op.operands, op.results, source=op.source)
        elif kind(op) is not Kind.ELEMENTWISE:
            raise unsupported(f"`{op.name}` in an embedding's optimizer", source)
        ops.append(op)
    values = (*optimizer.parameters, *(op.result for op in ops))
    return rewriting.substitute(optimizer.with_ops(ops), {x: Value(x.dtype, ()) for x in values})


def _by_core(shape: Shape, cores: int) -> Shape:
    return cores, shape[0] // cores, *shape[1:]


def _unstack(call: Call) -> list[Op]:
    """Each SparseCore's samples are those of one feature after another."""
    given, cores = call.op, call.chip.sparse_cores_per_device
    (stacked,) = given.operands
    ops = [rewriting.reshape(stacked, _by_core(stacked.shape, cores), given.source)]
    start = 0
    for result in given.results:
        _, samples, width = shape = _by_core(result.shape, cores)
        bounds = {
            "start_indices": (0, start, 0),
            "limit_indices": (cores, start + samples, width),
            "strides": (1, 1, 1),
        }
        part = Value(result.dtype, shape)
        ops.append(Op("slice", ops[0].results, (part,), bounds, (), given.source))
        ops.append(Op("reshape", (part,), (result,), source=given.source))
        start += samples
    return ops


def _stack(call: Call) -> list[Op]:
    given, cores = call.op, call.chip.sparse_cores_per_device
    dtype, width = given.result.dtype, given.result.shape[1]
    zero = Value(dtype, ())
    ops, parts = [Op("constant", (), (zero,), {"value": np.zeros((), dtype)})], []
    for gradient in given.operands:
        padded = Value(dtype, (gradient.shape[0], width))
        padding: dict[str, Any] = dict.fromkeys(("edge_padding_low", "interior_padding"), (0, 0))
        padding["edge_padding_high"] = (0, width - gradient.shape[1])
        ops.append(Op("pad", (gradient, zero), (padded,), padding))
        ops.append(rewriting.reshape(padded, _by_core(padded.shape, cores), given.source))
        parts.append(ops[-1].result)
    joined = Value(dtype, _by_core(given.result.shape, cores))
    ops.append(Op("concatenate", tuple(parts), (joined,), {"dimension": 1}))
    ops.append(Op("reshape", (joined,), given.results))
    return [dataclasses.replace(op, source=given.source) for op in ops]


RULES: dict[str, Callable[[Call], list[Op]]] = {
    "SparseActivationsUnstackInterleaved": _unstack,
    "SparseDenseMatmulGradOpWithOptimizerUpdate": _update,
    "SparseDenseMatmulGradOpWithOptimizerUpdateWithMinibatching": _update,
    "SparseDenseMatmulGradOptimizerUpdateWithMinibatchingOp": _update,
    "SparseDenseMatmulOp": _lookup,
    "SparseDenseMatmulWithMinibatchingOp": _lookup,
    "SparseGradientsStackInterleaved": _stack,
}
