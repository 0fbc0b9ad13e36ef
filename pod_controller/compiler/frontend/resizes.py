"""Spells out the custom calls by which torch_xla resizes images on a TPU, as two matmuls."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from chip_worker.ir.dtypes import Array
from pod_controller.compiler.frontend import custom_calls, modules


def _nearest(places: Array, size: int, *, aligns_corners: bool, has_centres: bool) -> Array:
    nearest = np.floor(places + 0.5 * (aligns_corners or has_centres)).clip(0, size - 1)
    return np.asarray(nearest[:, None] == np.arange(size))


def _bilinear(places: Array, size: int, *, aligns_corners: bool, has_centres: bool) -> Array:
    distances = np.abs(places.clip(0, size - 1)[:, None] - np.arange(size))
    return np.asarray(np.maximum(1 - distances, 0))


# From where each new pixel lies among `size` old ones, to the weight of each of those.
_WEIGHTS: dict[str, Callable[..., Array]] = {"ResizeNearest": _nearest, "ResizeBilinear": _bilinear}


def spell_out(module: Any, artifact: bytes) -> bytes:
    """`artifact`, which is `module` serialized, without them. It changes `module`."""
    if b"Resize" not in artifact:
        return artifact
    for name in _WEIGHTS:
        for target in (name, f"{name}Grad"):
            for call in custom_calls.calls_of(module, target):
                with ir.InsertionPoint(call), call.location:
                    resized = _resize(call, name, is_gradient=target != name)
                call.results[0].replace_all_uses_with(resized)
                call.erase()
    return modules.serialized(module)


def _resize(call: Any, name: str, *, is_gradient: bool) -> Any:
    """Images are [batch, height, width, channels]."""
    settings = [x == "1" for x in re.findall("[01]", call.attributes["backend_config"].value)]
    images = call.operands[0]
    for axis in (1, 2):
        given, wanted = images.type.shape[axis], call.results[0].type.shape[axis]
        if given != wanted and is_gradient:
            images = _mix(images, _weights(name, wanted, given, *settings).T, axis)
        elif given != wanted:
            images = _mix(images, _weights(name, given, wanted, *settings), axis)
    return images


def _weights(name: str, old: int, new: int, aligns_corners: bool, has_centres: bool) -> Array:
    """[new, old]"""
    shift = 0.5 * has_centres
    gaps = (old - 1, new - 1) if aligns_corners and new > 1 else (old, new)
    places = (np.arange(new) + shift) * gaps[0] / gaps[1] - shift
    return _WEIGHTS[name](places, old, aligns_corners=aligns_corners, has_centres=has_centres)


def _mix(images: Any, weights: Array, axis: int) -> Any:
    hlo: Any = stablehlo
    element, shape = images.type.element_type, list(images.type.shape)
    numbers: Any = np.ascontiguousarray(weights, np.float32)
    table = hlo.constant(ir.DenseElementsAttr.get(numbers))
    table = hlo.convert(ir.RankedTensorType.get(list(weights.shape), element), table)
    product = hlo.dot_general(
        ir.RankedTensorType.get([*shape[:axis], *shape[axis + 1 :], len(weights)], element),
        images,
        table,
        hlo.DotDimensionNumbers.get([], [], [axis], [1]),
        precision_config=ir.ArrayAttr.get([hlo.PrecisionAttr.get("HIGHEST")] * 2),
    )
    return hlo.transpose(product, ir.DenseI64ArrayAttr.get([*range(axis), 3, *range(axis, 3)]))
