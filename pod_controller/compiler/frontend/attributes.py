"""MLIR types and attributes as plain Python."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from chip_worker.errors import unsupported
from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Value


def read_type(mlir_type: Any, source: str = "") -> Value:
    if str(mlir_type).endswith(".token"):
        return Value(np.dtype(bool), (0,))  # As JAX passes one. It only orders side effects.
    if not isinstance(mlir_type, ir.RankedTensorType) or not mlir_type.has_static_shape:
        raise unsupported(f"values of type {mlir_type}", source)
    element = dtypes.BY_MLIR_NAME.get(str(mlir_type.element_type))
    if element is None:
        raise unsupported(f"the element type {mlir_type.element_type}", source)
    return Value(element.dtype, tuple(mlir_type.shape))


def read_attributes(operation: Any, symbols: Any) -> dict[str, Any]:
    """An op's own attributes. The fields of a structured one each become an attribute."""
    if operation.name.endswith(".constant"):
        return {"value": _read_constant(operation)}
    found: dict[str, Any] = {}
    for name in operation.attributes:
        if "." in name or name in _IGNORED:
            continue
        attribute = operation.attributes[name]
        if name in _STRUCTURES:
            found |= _STRUCTURES[name](attribute)
        elif stablehlo.ReplicaGroupMeshAxesAttr.isinstance(attribute):
            found[name] = _read_mesh_groups(stablehlo.ReplicaGroupMeshAxesAttr(attribute), symbols)
        else:
            found[name] = _read(attribute)
    return found


def constant_integer(value: Any) -> int | None:
    """The one number in an array of integers, if it is a constant."""
    if isinstance(value.owner, ir.Block) or value.owner.name != "stablehlo.constant":
        return None
    array = _read_constant(value.owner.operation)
    return int(array.item()) if array.size == 1 else None


def _read(attribute: Any) -> Any:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(map(int, attribute))
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.array(attribute) if len(attribute) else np.zeros(0, int)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(_read, attribute))
    # What remains are enumerations, such as #stablehlo<precision HIGH>, and things we never read.
    return str(attribute).rstrip(">").rpartition(" ")[2]


def _read_constant(operation: Any) -> Array:
    """Its array, or just one element if that is repeated throughout."""
    value = read_type(operation.results[0].type)
    if value.size == 0:
        return np.zeros(value.shape, value.dtype)
    # The bindings hand over only NumPy's own real types, so the others are read from their text.
    if dtypes.is_narrow(value.dtype) or value.dtype.kind in "bc":
        is_complex = value.dtype.kind == "c"  # Then even asking for the attribute fails.
        text = (
            operation.get_asm(use_local_scope=True) if is_complex else operation.attributes["value"]
        )
        flat = _parse_elements(str(text).rpartition("dense<")[2].partition(">")[0], value)
    else:
        attribute = operation.attributes["value"]
        array = np.asarray(memoryview(attribute))
        flat = np.array(array.flat[:1] if attribute.is_splat else array, value.dtype)
    return flat.reshape(value.shape if flat.size == value.size else ())


def _parse_elements(text: str, value: Value) -> Array:
    if text.startswith('"0x'):
        data = np.frombuffer(bytes.fromhex(text[3:-1]), np.uint8)
        if value.dtype == bool and len(data) < value.size:
            data = np.unpackbits(data, count=value.size, bitorder="little")
        return data != 0 if value.dtype == bool else data.view(value.dtype)
    words = re.findall(r"[^\s\[\](),]+", text)
    if value.dtype == bool:
        return np.array([word == "true" for word in words])
    part = np.finfo(value.dtype).dtype if value.dtype.kind == "c" else value.dtype
    number = int if dtypes.kind(part) in "iu" else float

    def parse(word: str) -> Array:
        if word.startswith("0x"):  # The bits of an infinity or a NaN.
            return np.array(int(word, 16), f"u{part.itemsize}").view(part)
        return np.array(number(word)).astype(part)

    return np.array([parse(word) for word in words], part).view(value.dtype)


def _read_mesh(attribute: Any, symbols: Any) -> tuple[dict[str, int], list[int]]:
    """The sizes of a mesh's axes, and its devices if they are not in plain order."""
    dialect: Any = stablehlo
    if isinstance(attribute, ir.FlatSymbolRefAttr):
        dialect, attribute = sdy, symbols[attribute.value].attributes["mesh"]
    mesh = dialect.MeshAttr(attribute)
    sizes = {axis.name: axis.size for axis in map(dialect.MeshAxisAttr, mesh.axes)}
    return sizes, [] if mesh.device_ids is None else np.array(mesh.device_ids).ravel().tolist()


def _read_mesh_groups(groups: Any, symbols: Any) -> Array:
    """Replica groups given as some axes of a mesh, or parts of them, as a table of ids."""
    sizes, devices = _read_mesh(groups.mesh, symbols)
    ids = np.arange(math.prod(sizes.values()))
    coordinates = dict(zip(sizes, np.unravel_index(ids, tuple(sizes.values())), strict=True))

    # A device's rank is its coordinates on the named axes, and its group is all that they leave.
    rank, size = np.zeros_like(ids), 1
    axes: list[Any] = [stablehlo.AxisRefAttr(axis) for axis in groups.axes]
    for axis in axes:
        length, minor = sizes[axis.name], 1
        if axis.sub_axis_info is not None:
            part = stablehlo.SubAxisInfoAttr(axis.sub_axis_info)
            length, minor = part.size, length // (part.pre_size * part.size)
        digit = coordinates[axis.name] // minor % length
        coordinates[axis.name] = coordinates[axis.name] - digit * minor
        rank, size = rank * length + digit, size * length
    order = np.lexsort([rank, *reversed(coordinates.values())])
    return np.array(devices or ids)[order].reshape(-1, size)


def read_fields(cls: Any, attribute: Any) -> dict[str, Any]:
    names = [name for name, member in vars(cls).items() if isinstance(member, property)]
    values = {name: getattr(cls(attribute), name) for name in names}
    return {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}


def _fields(*classes: Any) -> Callable[[Any], dict[str, Any]]:
    return lambda x: read_fields(next(cls for cls in classes if cls.isinstance(x)), x)


def _ragged_dimensions(attribute: Any) -> dict[str, Any]:
    """The bindings have no class for these, and the text leaves out lists that are empty."""
    names = "lhs_batching rhs_batching lhs_contracting rhs_contracting lhs_ragged rhs_group"
    lists = dict(re.findall(r"(\w+)_dimensions = (\[.*?\])", str(attribute)))
    return {f"{x}_dimensions": tuple(json.loads(lists.get(x, "[]"))) for x in names.split()}


def _algorithm(attribute: Any) -> dict[str, Any]:
    """A named dot algorithm, as the precision that takes as many passes of the MXU."""
    algorithm = stablehlo.DotAlgorithm(attribute)
    passes = algorithm.num_primitive_operations
    is_wide = str(algorithm.lhs_precision_type) in ("f16", "tf32", "f32", "f64")
    precision = "HIGHEST" if is_wide or passes > 3 else "HIGH" if passes == 3 else "DEFAULT"
    return {"algorithm_precision": precision}


_STRUCTURES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "algorithm": _algorithm,
    "dimension_numbers": _fields(stablehlo.ConvDimensionNumbers, stablehlo.GatherDimensionNumbers),
    "dot_dimension_numbers": _fields(stablehlo.DotDimensionNumbers),
    "ragged_dot_dimension_numbers": _ragged_dimensions,
    "scatter_dimension_numbers": _fields(stablehlo.ScatterDimensionNumbers),
}

# Hints to XLA's own backends.
_IGNORED = ("backend_config", "result_accuracy", "result_layout", "source_layout", "xla_shape")
