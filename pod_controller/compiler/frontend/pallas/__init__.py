"""Imports a `tpu_custom_call`, which holds a Pallas kernel as a module of Mosaic's dialects."""

import functools
import json
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from chip_worker.errors import Code, PodError, used_at
from chip_worker.ir.program import PALLAS_CALL, Block, Op, Space, Value
from chip_worker.mosaic.signature import DYNAMIC
from pod_controller.compiler.frontend.pallas import decoding
from pod_controller.compiler.frontend.pallas.builder import Builder, enum_name, integer_lists
from pod_controller.compiler.frontend.pallas.rules import RULES

TARGET = "tpu_custom_call"

_INDEX = np.dtype(np.int32)


def import_call(
    call: Any, operands: tuple[Value, ...], results: tuple[Value, ...], source: str
) -> Op:
    config = call.attributes["backend_config"].value
    attributes, regions = _read_kernel(config, len(operands) + len(results), source)
    aliases = [-1] * len(results)
    for each in call.attributes.get("output_operand_aliases") or ():
        alias: Any = stablehlo.OutputOperandAlias(each)
        aliases[next(iter(alias.output_tuple_indices), 0)] = alias.operand_index
    op = Op(PALLAS_CALL, operands, results, attributes, regions, source)
    if "has_side_effect" in call.attributes and call.attributes["has_side_effect"].value:
        op = op.with_attributes(has_side_effect=1)
    return op.with_attributes(aliases=tuple(aliases))


@functools.lru_cache(maxsize=64)  # A model's layers share their kernels, and so what those cost.
def _read_kernel(config: str, arrays: int, source: str) -> tuple[dict[str, Any], tuple[Block, ...]]:
    outer = json.loads(config)
    inner = outer["custom_call_config"]
    with decoding.decoded(inner) as module:
        main = module.body.operations[0]
        name = main.attributes["sym_name"].value
        if "SPARSECORE" in outer.get("device_type", ""):
            raise PodError(
                Code.UNIMPLEMENTED,
                f"The Pallas kernel `{name}`{used_at(source)} is for a SparseCore, and podsim runs "
                "only those for the TensorCore. Write it with jnp.take or .at[].add, under "
                'compute_on("tpu_sparsecore").',
            )
        builder = Builder(RULES, name, source, inner.get("collective_id", 0))
        body = builder.region(main.regions[0])
        grid = [
            DYNAMIC if side < 0 else side for side in main.attributes.get("iteration_bounds", ())
        ]
        prefetch = main.attributes["scalar_prefetch"].value
        refs = body.parameters[len(grid) :][: arrays - grid.count(DYNAMIC)]
        specs: list[Any] = [{}] * prefetch + list(main.attributes.get("window_params", ()))
        specs += [{}] * (len(refs) - len(specs))
        buffers = list(map(_buffers, refs, specs))
        shared = body.parameters[: len(grid) + prefetch]
        index_maps = [
            _index_map(ref, spec, shared, builder, ir.SymbolTable(module.operation))
            for ref, spec, count in zip(refs, specs, buffers, strict=True)
            if count
        ]
        semantics = list(map(enum_name, main.attributes.get("dimension_semantics", ())))
        attributes = {
            "kernel": name,
            "line": next((op.source for op in body.walk() if op.source != source), source),
            "grid": tuple(grid),
            "semantics": _with_core_axis(semantics, grid, body),
            "prefetch": prefetch,
            "buffers": tuple(buffers),
            "reloaded": _places(specs, lambda spec: _setting(spec, "revisit_mode") == "any"),
            "padded": _places(specs, lambda spec: any(map(any, _padding(spec)))),
            "communicates": int(any("device" in op.get("roles", ()) for op in body.walk())),
            "checks_semaphores": int(not inner.get("disable_semaphore_checks")),
        }
    for scoped in outer.get("scoped_memory_configs", ()):
        attributes["vmem_limit_bytes"] = int(scoped["size"])
    return attributes, (*index_maps, body)


def _setting(spec: Any, name: str) -> str:
    return enum_name(spec[name]) if name in spec else ""


def _places(specs: list[Any], holds: Any) -> tuple[int, ...]:
    return tuple(at for at, spec in enumerate(specs) if holds(spec))


def _padding(spec: Any) -> list[tuple[int, ...]]:
    """Before and after the array, for a window whose index map counts in elements."""
    return integer_lists(spec["window_kind"]) if "window_kind" in spec else []


def _buffers(ref: Value, spec: Any) -> int:
    if ref.space not in (Space.SMEM, Space.VMEM):
        return 0
    is_pipelined = "window_bounds" in spec and _setting(spec, "pipeline_mode") != "synchronous"
    return 2 if is_pipelined else 1


def _index_map(
    ref: Value, spec: Any, shared: tuple[Value, ...], builder: Builder, symbols: Any
) -> Block:
    """It gives the block's first element, where Mosaic's mostly counts in blocks."""
    if "window_bounds" not in spec:
        with builder.collecting() as ops:
            zero = builder.constant(0, _INDEX)
        return Block(tuple(x.like() for x in shared), tuple(ops), (zero,) * len(ref.shape))
    given = builder.region(symbols[spec["transform_indices"].value].regions[0])
    padding = _padding(spec)
    name, amounts = ("subtract", padding[0]) if padding else ("multiply", ref.shape)
    with builder.collecting() as ops:
        starts = [
            builder.emit(name, [index, builder.constant(amount, _INDEX)], index.like())
            for index, amount in zip(given.results, amounts, strict=True)
        ]
    return Block(given.parameters, (*given.ops, *ops), tuple(starts))


def _with_core_axis(semantics: list[str], grid: list[int], body: Block) -> tuple[str, ...]:
    """A kernel that names a core counts on its parallel axis being run side by side."""
    names_cores = any("core" in op.get("roles", ()) for op in body.walk())
    if names_cores and "core_parallel" not in semantics:
        for at in (at for at, kind in enumerate(semantics) if (kind, grid[at]) == ("parallel", 2)):
            return (*semantics[:at], "core_parallel", *semantics[at + 1 :])
    return tuple(semantics)
