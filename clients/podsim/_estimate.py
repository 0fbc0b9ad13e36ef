"""`podsim.estimate`: what one function would cost on a slice of any size."""

import atexit
import dataclasses
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.extend import mlir
from jax.extend.mlir.dialects import sdy, stablehlo

from chip_worker.hardware import Slice, parse_slice
from pod_proto.compiler_pb2 import CompileRequest
from podsim._client import Client
from podsim._controller import Controller
from podsim._report import Report

_starting = threading.Lock()
_service: tuple[Controller, Client] | None = None


@dataclasses.dataclass(frozen=True)
class _Device:
    """As much of a device as `mesh_utils` reads."""

    id: int
    device_kind: str
    coords: tuple[int, ...]
    core_on_chip: int
    slice_index: int
    platform: str = "tpu"
    process_index: int = 0


def estimate(
    function: Callable[..., Any],
    *arguments: Any,
    slice: str,
    num_slices: int = 1,
    chip: str | os.PathLike[str] | None = None,
) -> Report:
    """Reports what one call of `function` would cost on a slice, without running it.

    Args:
        function: A `jax.jit` function, with any shardings and donation that it has.
        arguments: Arrays or `jax.ShapeDtypeStruct`s, which may be sharded over an `AbstractMesh`.
            The mesh is placed on the slice as `jax.make_mesh` would place it.
        slice, num_slices, chip: As for `launch`.

    Raises:
        ValueError: The slice describes no hardware, or has too few devices for the mesh.
        PodsimError: The program cannot be compiled, for instance for an unsupported op.
    """
    pod = parse_slice(slice, num_slices, chip)
    module, mesh = lower(function, arguments)
    return estimate_module(module, pod, _place(mesh, pod))


def lower(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[bytes, dict[str, int]]:
    """The program for a TPU, and the sizes of its mesh's axes."""
    jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
    module = jitted.trace(*arguments).lower(lowering_platforms=("tpu",)).compiler_ir()
    partitions = module.operation.attributes["mhlo.num_partitions"].value
    mesh = {"devices": partitions}
    for op in (op for op in module.body.operations if op.operation.name == "sdy.mesh"):
        described: Any = sdy.MeshAttr(op.attributes["mesh"])
        sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, described.axes)}
        if sizes and math.prod(sizes.values()) == partitions:
            mesh = sizes
            break
    return mlir.serialize_portable_artifact(module, stablehlo.get_current_version(), True), mesh


def estimate_module(module: bytes, pod: Slice, devices: Sequence[int]) -> Report:
    return _client().estimate(request_for(module, pod, devices))


def request_for(module: bytes, pod: Slice, devices: Sequence[int]) -> CompileRequest:
    return CompileRequest(
        module=module,
        slice=pod.to_json(),
        devices=devices,
        use_shardy=jax.config.values["jax_use_shardy_partitioner"],
        # What has no sharding gets the one that suits the program, as under jit.
        propagate_to_parameters=[True],
        propagate_to_results=[True],
    )


def _place(mesh: Mapping[str, int], pod: Slice) -> list[int]:
    shape, size = tuple(mesh.values()), math.prod(mesh.values())
    if size > pod.devices:
        raise ValueError(
            f"The mesh {dict(mesh)} has {size} devices, and {pod.name} has {pod.devices}. "
            "Use a smaller mesh, a larger slice, or num_slices."
        )
    if size < pod.devices or size == 1:
        return list(range(size))  # A part of a slice need not be a torus.
    core, *position, slice_index = pod.device_position(np.arange(size))
    coords = np.stack([*position, 0 * core][:3], 1).tolist()
    devices = [
        _Device(at, pod.chip.device_kind, tuple(coords[at]), int(core[at]), int(slice_index[at]))
        for at in range(size)
    ]
    try:
        if pod.num_slices == 1:
            placed = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        else:
            across = _across_slices(mesh, pod.num_slices)
            within = [side // slices for side, slices in zip(shape, across, strict=True)]
            placed = mesh_utils.create_hybrid_device_mesh(
                within, across, devices, allow_split_physical_axes=True
            )
    except (AssertionError, NotImplementedError, ValueError):
        return list(range(size))  # JAX knows only the shapes that Google rents out.
    return [device.id for device in placed.flat]


def _across_slices(mesh: Mapping[str, int], slices: int) -> list[int]:
    """How many slices each axis spans: first any axes named `dcn...`, then the leading ones."""
    spans = {}
    for name in sorted(mesh, key=lambda name: not name.startswith("dcn")):
        spans[name] = math.gcd(mesh[name], slices)
        slices //= spans[name]
    return [spans[name] for name in mesh]


def _client() -> Client:
    """One controller without chips serves every estimate of this process."""
    global _service
    with _starting:
        if not _service or _service[0].process.poll() is not None:
            controller = Controller(parse_slice("v5e-1"), estimating=True)
            atexit.register(controller.stop)
            _service = controller, Client(controller.address, controller.token)
        return _service[1]
