"""Every change that podsim makes to JAX, so that scripts written for a TPU run as they are."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax._src import callback, config, dispatch, pjit
from jax._src.array import ArrayImpl
from jax._src.interpreters import mlir, pxla
from jax._src.lax import lax
from jax.extend import backend
from jaxlib import utils, xla_client

from podsim import _plugin

if TYPE_CHECKING:
    from podsim._client import Client

_FATAL = 3

CALLBACK_TARGET = b"xla_ffi_python_cpu_callback"

# Programs name these by index. None is dropped, since a run can outlive its jitted function.
host_functions: list[Callable[..., Sequence[Any]]] = []

_TABLE_BYTES = 1 << 20
_tables: dict[int, Any] = {}  # By the id of the JAX array that was made of each.

_embed_as_read = mlir.get_constant_handler(ArrayImpl)
_originals: dict[tuple[Any, str], Any] = {}


def skip_distributed_start() -> None:
    """Scripts call `initialize` to find their other hosts. It would search the network for them."""

    def initialize(original: Callable[..., None]) -> Callable[..., None]:
        return functools.wraps(original)(lambda *arguments, **keywords: None)

    _patch(jax.distributed, "initialize", initialize)


def install(client: "Client", on_callback: Callable[[], None]) -> None:
    skip_distributed_start()
    _patch(callback, "emit_python_callback", functools.partial(_as_custom_call, on_callback))
    _patch(jax.Device, "memory_stats", functools.partial(_memory_stats, client))
    _patch(xla_client, "batched_device_put", _copying_host_arrays)
    _patch(lax, "stage", _keeping_tables)
    mlir.register_constant_handler(ArrayImpl, _embed)
    _patch(xla_client, "batched_copy_array_to_devices_with_sharding", _crossing_backends)
    _patch(pjit, "_get_fastpath_data", _unless_arguments_are_on_host)
    # The C++ path of an ahead-of-time executable is chosen before any argument is seen.
    _patch(pxla.MeshExecutable, "create_cpp_call", lambda original: lambda *arguments: None)
    if os.environ.get(_plugin.SYNCHRONOUS_VARIABLE):
        # Or a script would run on past its last allowed step, which the pod never answers.
        _patch(pjit, "_get_fastpath_data", lambda original: lambda *arguments, **options: None)
        _patch(pxla.ExecuteReplicated, "__call__", _waiting)


def _waiting(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        results = original(*arguments)
        jax.block_until_ready(results[:1])
        return results

    return call


@contextlib.contextmanager
def lowering_callbacks() -> Iterator[None]:
    """For programs that are lowered while no pod may be attached."""
    before = callback.emit_python_callback
    callback.emit_python_callback = _as_custom_call(lambda: None, before)
    try:
        yield
    finally:
        callback.emit_python_callback = before


def _as_custom_call(
    on_callback: Callable[[], None], original: Callable[..., Any]
) -> Callable[..., Any]:
    """The proxy client cannot answer a TPU's sends and receives. On the CPU a callback is one call
    that names its function by an index, which a chip can pass back to `_callbacks`.
    """

    def emit(context: Any, *arguments: Any, **options: Any) -> Any:
        module = context.module_context
        if tuple(module.platforms) == ("tpu",) and not options.get("partitioned"):
            on_callback()
            cpu = backend.get_backend("cpu")
            module = module.replace(platforms=("cpu",), backend=cpu, host_callbacks=host_functions)
        first = len(host_functions)
        emitted = original(context.replace(module_context=module), *arguments, **options)
        # They are called on another thread, which lacks this one's settings.
        with_types = functools.partial(_with_x64, bool(config.enable_x64.value))
        host_functions[first:] = map(with_types, host_functions[first:])
        return emitted

    return emit


def _with_x64(is_on: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with jax.enable_x64(is_on):
            return function(*arguments)

    return call


def remove() -> None:
    dispatch.runtime_tokens.clear()  # JAX would wait at exit for effects on a pod that has gone.
    mlir.register_constant_handler(ArrayImpl, _embed_as_read)
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)


@contextlib.contextmanager
def disconnecting() -> Iterator[None]:
    """The proxy client logs an error for each thing it holds when a pod ends, even by design."""
    utils.absl_set_min_log_level(_FATAL)
    try:
        yield
    finally:
        utils.absl_set_min_log_level(int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", 1)))


def embedding_constants() -> contextlib.AbstractContextManager[Any]:
    """JAX would turn the larger arrays that a function closes over into hidden arguments."""
    embedding: contextlib.AbstractContextManager[Any] = config.embedded_constants_max_bytes(1 << 60)
    return embedding


def _patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    setattr(owner, name, wrap(_originals.setdefault((owner, name), getattr(owner, name))))


def _memory_stats(client: "Client", original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The proxy protocol has no request for this, so the Pod API answers."""

    def memory_stats(device: Any) -> Any:
        if device.platform != "tpu":
            return original(device)
        # JAX sends requests and deletions without waiting. A round trip puts them all behind us.
        with jax.ensure_compile_time_eval():
            jax.device_put(np.zeros(0, np.float32), device).block_until_ready()
        memory = client.memory(device.id)
        return {
            "num_allocs": memory.allocations,
            "bytes_in_use": memory.used_bytes,
            "peak_bytes_in_use": memory.peak_bytes,
            "largest_alloc_size": memory.largest_allocation_bytes,
            "bytes_limit": memory.limit_bytes,
            "bytes_reserved": 0,
            "peak_bytes_reserved": 0,
            "bytes_reservable_limit": memory.limit_bytes,
            "largest_free_block_bytes": memory.limit_bytes - memory.used_bytes,
        }

    return memory_stats


def _copying_host_arrays(original: Callable[..., Any]) -> Callable[..., Any]:
    """The proxy client reads a NumPy array some time after the call, when a data loader may have
    refilled it. It also refuses reversed and broadcast ones, such as `images[:, ::-1]`.
    """

    def put(aval: Any, sharding: Any, shards: Any, devices: Any, *rest: Any, **options: Any) -> Any:
        if devices and devices[0].platform == "tpu":
            # One copy serves all replicas, so that the client still sends it only once.
            distinct = {id(shard): shard for shard in shards}
            copies = {key: _own_copy(shard) for key, shard in distinct.items()}
            shards = [copies[id(shard)] for shard in shards]
        return original(aval, sharding, shards, devices, *rest, **options)

    return put


def _keeping_tables(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`stage` is what `jnp.array` and `jnp.asarray` call when they convert nothing."""

    def stage(x: Any) -> Any:
        array = original(x)
        is_new = isinstance(x, int | np.generic | np.ndarray) and type(array) is ArrayImpl
        if is_new and array.dtype.kind in "biu" and array.nbytes <= _TABLE_BYTES:
            _tables[id(array)] = np.array(x).astype(array.dtype)
            weakref.finalize(array, _tables.pop, id(array))
        return array

    return stage


def _embed(val: Any, aval: Any) -> Any:
    """JAX reads back the arrays that a function closes over, and an estimate answers zeros. Those
    that can change the cost (flags and masks) are embedded as they were sent instead.
    """
    return mlir.ir_constant(_tables[id(val)]) if id(val) in _tables else _embed_as_read(val, aval)


def _own_copy(shard: Any) -> Any:
    return np.array(shard, order="C") if _is_on_host(shard) else shard


def _is_on_host(argument: Any) -> bool:
    if isinstance(argument, jax.Array):
        return not isinstance(argument, jax.core.Tracer) and _platform(argument) == "cpu"
    return hasattr(argument, "strides") and not isinstance(argument, np.generic)


def _platform(array: Any) -> str:
    return str(next(iter(array.sharding.device_set)).platform)


def _unless_arguments_are_on_host(original: Callable[..., Any]) -> Callable[..., Any]:
    """JAX's C++ path for a repeated call would send them without the patches here."""

    def fast_path(executable: Any, tree: Any, arguments: Any, *rest: Any, **options: Any) -> Any:
        if any(map(_is_on_host, arguments)):
            return None
        return original(executable, tree, arguments, *rest, **options)

    return fast_path


def _crossing_backends(original: Callable[..., Any]) -> Callable[..., Any]:
    """Neither the CPU client nor the proxy client can copy an array to the other."""

    def copy(arrays: Any, devices: Any, shardings: Any, semantics: Any) -> Any:
        crosses = [_platform(x) != to[0].platform for x, to in zip(arrays, devices, strict=True)]
        if not any(crosses):
            return original(arrays, devices, shardings, semantics)
        return [
            jax.device_put(np.asarray(x), sharding)
            if crossing
            else original([x], [to], [sharding], [how])[0]
            for crossing, x, to, sharding, how in zip(
                crosses, arrays, devices, shardings, semantics, strict=True
            )
        ]

    return copy
