"""Mosaic's ops on refs: views, loads and stores, DMAs and semaphores."""

from typing import Any

import numpy as np

from chip_worker.ir.program import Value
from pod_controller.compiler.frontend.pallas.builder import (
    SPACES,
    Builder,
    Rule,
    enum_name,
    setting,
    vector,
)


def _slice(b: Builder, view: Any, *operands: Value) -> Value:
    dynamic = tuple(axis for axis, side in enumerate(view.result.type.shape) if side < 0)
    return b.emit("ref_slice", operands, b.like(view.result), dynamic=dynamic)


def _squeeze(b: Builder, view: Any, ref: Value) -> Value:
    result = b.like(view.result)
    kept, axes = list(result.shape), []
    # The last axes are tiled, so they stay if they can.
    for axis in reversed(range(len(ref.shape))):
        if kept and kept[-1] == ref.shape[axis]:
            kept.pop()
        else:
            axes.append(axis)
    return b.emit("ref_squeeze", [ref], result, axes=tuple(sorted(axes)))


def _is_in_space(b: Builder, view: Any, ref: Value) -> Value:
    asked = SPACES.get(enum_name(view.attributes["memory_space"]))
    return b.constant(ref.space is asked, np.dtype(bool))


def _load(b: Builder, view: Any, ref: Value, *rest: Value) -> Value:
    starts, masks = rest[: len(ref.shape)], rest[len(ref.shape) :]
    result, strides = b.like(view.result), setting(view, "strides", ())
    if 0 in strides:  # It repeats one row, as quantized kernels do with their scales.
        once = tuple(side if step else 1 for side, step in zip(result.shape, strides, strict=True))
        steps = tuple(step or 1 for step in strides)
        row = b.emit("load", [ref, *starts], vector(result.dtype, once), strides=steps)
        x = b.emit("broadcast_in_dim", [row], result, broadcast_dimensions=tuple(range(len(once))))
    else:
        x = b.emit("load", [ref, *starts], result, strides=strides)
    for mask in masks:
        x = b.emit("select", [mask, x, b.constant(0, x.dtype, x.shape)], x.like())
    return x


def _store(b: Builder, view: Any, x: Value, ref: Value, *rest: Value) -> Any:
    strides = setting(view, "strides", ())
    if setting(view, "add"):
        before = b.emit("load", [ref, *rest[: len(ref.shape)]], x.like(), strides=strides)
        x = b.emit("add", [before, x], x.like())
    return b.add("store", [x, ref, *rest], strides=strides)


def _with_roles(b: Builder, name: str, view: Any, **roles: Any) -> Any:
    roles |= {"device": view.device_id, "core": view.core_id}
    given = {role: b.find(x) for role, x in roles.items() if x is not None}
    return b.add(name, list(given.values()), roles=tuple(given))


def _start(b: Builder, view: Any, *operands: Value) -> Any:
    ends = {"source": view.source, "target": view.target}
    semaphores = {"semaphore": view.target_semaphore, "sent": view.source_semaphore}
    return _with_roles(b, "dma_start", view, **ends, **semaphores)


def _signal(b: Builder, view: Any, *operands: Value) -> Any:
    return _with_roles(b, "signal", view, semaphore=view.semaphore, amount=view.amount)


def _await_either_end(b: Builder, view: Any, *operands: Value) -> Any:
    awaited = view.source_semaphore, view.source
    if setting(view, "wait_target"):
        awaited = view.target_semaphore, view.target
    return b.add("dma_wait", list(map(b.find, awaited)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("memref.load", "tpu.strided_load", "tpu.vector_load", "vector.load"), _load),
    **dict.fromkeys(
        ("memref.store", "tpu.strided_store", "tpu.vector_store", "vector.store"), _store
    ),
    "tpu.enqueue_dma": _start,
    "tpu.memref_memory_space_is": _is_in_space,
    "tpu.memref_slice": _slice,
    "tpu.memref_squeeze": _squeeze,
    "tpu.sem_barrier": lambda b, view: b.emit(
        "barrier", (), b.like(view.result), collective_id=b.barrier
    ),
    "tpu.sem_signal": _signal,
    "tpu.wait_dma": _await_either_end,
    "tpu.wait_dma2": lambda b, view, semaphore, source, target, *_: b.add(
        "dma_wait", [semaphore, target]
    ),
}
