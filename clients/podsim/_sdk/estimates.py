"""`podsim.estimate`: what one function would cost on a slice of any size."""

import atexit
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import api_util
from jax.extend import backend, mlir
from jax.extend.mlir.dialects import sdy, stablehlo

from chip_worker.hardware import Slice, named_slices, parse_slice, tpus
from pod_proto import marks
from pod_proto.compiler_pb2 import CompileRequest, MeshAxis
from pod_proto.program_pb2 import ArrayType, Tensor
from pod_proto.settings import Settings
from podsim._connection.client import Client
from podsim._connection.controller import Controller
from podsim._frameworks import tensorflow
from podsim._jax import flags, patches, target, trees
from podsim._report import Report

_starting = threading.Lock()
_service: tuple[Controller, Client] | None = None


def estimate(
    function: Callable[..., Any],
    *arguments: Any,
    slice: str,
    num_slices: int = 1,
    chip: str | os.PathLike[str] | None = None,
) -> Report:
    """Reports what one call of `function` would cost on a slice, without running it.

    Args:
        function: A `jax.jit` function, with any shardings and donation that it has. Or a
            `tf.function` with `jit_compile=True`, which also takes tensors and `tf.TensorSpec`s.
        arguments: Arrays or `jax.ShapeDtypeStruct`s, which may be sharded over an `AbstractMesh`.
            The mesh is placed on the slice as `jax.make_mesh` would place it.
        slice, num_slices, chip: As for `launch`.

    Raises:
        ValueError: The slice describes no hardware, or has too few devices for the mesh. Or
            the function uses a mesh that none of its arguments is on.
        PodsimError: The program cannot be compiled, for instance for an unsupported op.
    """
    slice_ = parse_slice(slice, num_slices, chip)
    if tensorflow.is_function(function):
        function, arguments = tensorflow.for_estimate(function, arguments)
    request = request_on_mesh(function, arguments, slice_)
    for name, array in _small_arguments(function, arguments):
        kind = ArrayType(dtype=array.dtype.name, shape=array.shape)
        request.arguments[name].CopyFrom(Tensor(type=kind, data=array.tobytes()))
    return client().estimate(request)


def _small_arguments(
    function: Callable[..., Any], arguments: Sequence[Any]
) -> Iterator[tuple[str, Any]]:
    """Those that may decide a loop or a branch, by the names that JAX gives them in the program."""
    names = api_util.debug_info("jit", function, arguments, {}).arg_names
    for name, leaf in zip(names or (), jax.tree.leaves(arguments), strict=False):
        has_values = isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)
        if has_values and getattr(leaf, "nbytes", 0) <= marks.MOST_KNOWN_BYTES:
            array = np.asarray(jax.random.key_data(leaf) if trees.is_key(leaf) else leaf)
            yield name, array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def request_on_mesh(
    function: Callable[..., Any], arguments: Sequence[Any], slice_: Slice
) -> CompileRequest:
    with target.lowering_for(slice_.chip):
        lowered = _lowered(function, arguments)
    mesh = _mesh_of(lowered)
    # JAX counts devices by the shardings of arguments and results, and by no mesh inside.
    inner = next((x for x in _meshes_in(lowered) if math.prod(x.values()) > 1), None)
    if inner and math.prod(mesh.values()) == 1:
        raise ValueError(
            f"The function uses the mesh {inner}, but no argument that it reads is on it, so JAX "
            "lowers it for one device. Give jax.jit out_shardings, or an argument a sharding, "
            "as in jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))."
        )
    if (size := math.prod(mesh.values())) > slice_.devices:
        raise ValueError(
            f"The mesh {dict(mesh)} has {size} devices, and {slice_.name} has {slice_.devices}. "
            "Use a smaller mesh, a larger slice, or num_slices."
        )
    request = request_for(_serialized(lowered), slice_, [])
    request.mesh.extend(MeshAxis(name=name, size=size) for name, size in mesh.items())
    return request


def lower(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[bytes, dict[str, int]]:
    """The program for a TPU, and the sizes of its mesh's axes."""
    lowered = _lowered(function, arguments)
    mesh = _mesh_of(lowered)
    return _serialized(lowered), mesh


def _lowered(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
    # A kernel's tables have to be in the program, or what it does with them could not be known.
    with patches.lowering_callbacks(), patches.embedding_constants(marks.MOST_KNOWN_BYTES):
        return jitted.trace(*arguments).lower(lowering_platforms=("tpu",))


def _mesh_of(lowered: Any) -> dict[str, int]:
    partitions = lowered.compiler_ir().operation.attributes["mhlo.num_partitions"].value
    whole = (x for x in _meshes_in(lowered) if x and math.prod(x.values()) == partitions)
    return next(whole, {"devices": partitions})


def _meshes_in(lowered: Any) -> Iterator[dict[str, int]]:
    for op in lowered.compiler_ir().body.operations:
        if op.operation.name == "sdy.mesh":
            described: Any = sdy.MeshAttr(op.attributes["mesh"])
            yield {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, described.axes)}


def _serialized(lowered: Any) -> bytes:
    return serialize(lowered.compiler_ir(), patches.compiler_options(lowered))


def serialize(module: Any, compiler_options: Iterable[tuple[str, Any]]) -> bytes:
    flags.mark(module, compiler_options)
    return bytes(mlir.serialize_portable_artifact(module, stablehlo.get_current_version(), True))


def request_for(module: bytes, slice_: Slice, devices: Sequence[int]) -> CompileRequest:
    # Newer JAX keeps the option that turns Shardy off, and ignores it.
    build = backend.get_compile_options(num_replicas=1, num_partitions=1).executable_build_options
    return CompileRequest(
        module=module,
        slice=slice_.to_json(),
        devices=devices,
        use_shardy=build.use_shardy_partitioner,
        # What has no sharding gets the one that suits the program, as under jit.
        propagate_to_parameters=[True],
        propagate_to_results=[True],
    )


def client() -> Client:
    """One controller without chips serves every estimate of this process."""
    global _service
    with _starting:
        if not _service or _service[0].process.poll() is not None:
            # Any slice will do, since each request has its own.
            slice_ = named_slices(next(iter(tpus().values())))[0]
            controller = Controller(Settings(slice_.to_json(), estimating=True))
            atexit.register(controller.stop)
            _service = controller, Client(controller.address, controller.token)
        return _service[1]
