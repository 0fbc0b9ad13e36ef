"""Every change that podsim makes to JAX, so that scripts written for a TPU run as they are."""

import contextlib
import contextvars
import functools
import importlib
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax._src import callback, compiler, config, dispatch, pjit, shard_map, xla_bridge
from jax._src.array import ArrayImpl
from jax._src.interpreters import mlir, pxla
from jax.extend import backend, source_info_util
from jax.extend.mlir import ir
from jaxlib import _jax, utils, xla_client

from pod_proto import channels, marks
from pod_proto import devices as pod_devices
from podsim import _environment
from podsim._jax import closures, flags

if TYPE_CHECKING:
    from podsim._connection.client import Client

_FATAL = 3

CALLBACK_TARGET = b"xla_ffi_python_cpu_callback"

HostFunction = Callable[..., Sequence[Any]]

# Takes a function and the number that a program calls it by. It returns something that JAX keeps
# for as long as it may compile or launch that program.
Adopt = Callable[[int, HostFunction], object]

after_compiling: dict[Any, Callable[[], None]] = {}  # By JAX's backend.

_host_function_numbers = itertools.count()
_is_for_tpu = contextvars.ContextVar("is_for_tpu", default=False)  # Of the module being lowered.

_JAX_FOLDER = Path(jax.__file__).parent

# What these make of a user's function has their source file, and not the function's.
_TRANSFORMATIONS = ("api.py", "checkify.py", "export", "lax/control_flow", "pmap.py")

_embed_as_read = mlir.get_constant_handler(ArrayImpl)
_originals: dict[tuple[Any, str], Any] = {}
_settings: dict[str, Any] = {}  # JAX's, as they were.

source_info_util.register_exclusion(__file__)  # Or a patch could pass for the user's line.


def install_early() -> None:
    """For what scripts call before any backend starts."""

    def ignore(original: Callable[..., None]) -> Callable[..., None]:
        """It would search the network for the script's other hosts."""
        return functools.wraps(original)(lambda *arguments, **keywords: None)

    def describe_topology(*arguments: Any, **options: Any) -> Any:
        topologies = importlib.import_module("podsim._jax.topologies")  # It imports this module.
        return topologies.describe(*arguments, **options)

    _patch(xla_bridge, "make_pjrt_tpu_topology", lambda original: describe_topology)
    if not _environment.Host.read().is_one_of_several:
        _patch(jax.distributed, "initialize", ignore)
        return
    hosts = importlib.import_module("podsim._jax.hosts")  # Other scripts need no plugin.
    _patch(sys, "exit", importlib.import_module("podsim._pjrt.endings").noting)
    _patch(jax.distributed, "initialize", hosts.initializing)
    _patch(jax.distributed, "shutdown", hosts.shutting_down)
    _patch(_jax, "make_gloo_tcp_collectives", _on_loopback)


def _on_loopback(original: Callable[..., Any]) -> Callable[..., Any]:
    """The hosts' CPU devices would listen on the address of the machine's name."""
    return functools.partial(original, hostname=channels.LOOPBACK)


def plugin_backend(library_path: str) -> Any:
    return xla_bridge.make_tpu_client(library_path)


def install(adopt: Adopt) -> None:
    install_early()
    _patch(callback, "emit_python_callback", functools.partial(_as_custom_call, adopt))
    _patch(mlir, "lower_jaxpr_to_module", _marking_eager_ops)
    _patch(compiler, "compile_or_get_cached", _marking_flags)
    # A kernel's tables have to be in the program, or its plan would be made for assumed ones.
    limit = config.embedded_constants_max_bytes
    _settings.setdefault(limit.name, limit.get_global())
    jax.config.update(limit.name, max(limit.get_global(), marks.MOST_KNOWN_BYTES))
    if os.environ.get(_environment.ESTIMATING_VARIABLE):
        mlir.register_constant_handler(ArrayImpl, _embed_in_estimate)


def install_for_proxy(client: "Client") -> None:
    """What JAX's proxy client lacks, and its client for plugins has."""
    _patch(jax.Device, "memory_stats", functools.partial(_memory_stats, client))
    _patch(xla_client, "batched_device_put", _copying_host_arrays)
    _patch(xla_client, "batched_copy_array_to_devices_with_sharding", _crossing_backends)
    _patch(pjit, "_get_fastpath_data", _unless_arguments_are_on_host)
    # The C++ path of an ahead-of-time executable is chosen before any argument is seen.
    _patch(pxla.MeshExecutable, "create_cpp_call", lambda original: lambda *arguments: None)
    if os.environ.get(_environment.SYNCHRONOUS_VARIABLE):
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
    callback.emit_python_callback = _as_custom_call(lambda number, function: None, before)
    try:
        yield
    finally:
        callback.emit_python_callback = before


def _as_custom_call(adopt: Adopt, original: Callable[..., Any]) -> Callable[..., Any]:
    """The proxy client cannot answer a TPU's sends and receives. On the CPU a callback is one call
    that names its function by an index, which a chip can pass back to `_callbacks`.
    """

    def emit(context: Any, *arguments: Any, **options: Any) -> Any:
        module = context.module_context
        if tuple(module.platforms) != ("tpu",) or options.get("partitioned"):
            return original(context, *arguments, **options)
        slot, cpu = _Slot(next(_host_function_numbers)), backend.get_backend("cpu")
        as_cpu = module.replace(platforms=("cpu",), backend=cpu, host_callbacks=slot)
        emitted = original(context.replace(module_context=as_cpu), *arguments, **options)
        # It is called on another thread, which lacks this one's settings.
        function = _with_x64(bool(config.enable_x64.value), slot.function)
        module.add_keepalive(adopt(slot.number, function))
        return emitted

    return emit


class _Slot:
    """Stands for a module's list of callbacks. JAX appends one, and takes its index from `len`."""

    def __init__(self, number: int) -> None:
        self.number = number

    def append(self, function: HostFunction) -> None:
        self.function = function

    def __len__(self) -> int:
        return self.number + 1


def _with_x64(is_on: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with jax.enable_x64(is_on):
            return function(*arguments)

    return call


def remove() -> None:
    dispatch.runtime_tokens.clear()  # JAX would wait at exit for effects on a pod that has gone.
    mlir.register_constant_handler(ArrayImpl, _embed_as_read)
    while _settings:
        jax.config.update(*_settings.popitem())
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)


def apply_log_level() -> None:
    """JAX reads the variable only as it is imported."""
    utils.absl_set_min_log_level(int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", 1)))


def silence_proxy() -> None:
    """The proxy client logs an error for each thing it holds when a pod ends, even by design."""
    utils.absl_set_min_log_level(_FATAL)


@contextlib.contextmanager
def disconnecting() -> Iterator[None]:
    silence_proxy()
    try:
        yield
    finally:
        apply_log_level()


def embedding_constants(most_bytes: int = 1 << 60) -> contextlib.AbstractContextManager[Any]:
    """JAX would turn the larger arrays that a function closes over into hidden arguments."""
    limit = max(most_bytes, config.embedded_constants_max_bytes.value)
    embedding: contextlib.AbstractContextManager[Any] = config.embedded_constants_max_bytes(limit)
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
        return pod_devices.memory_stats(client.memory(device.id))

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


def _embed_in_estimate(val: Any, aval: Any) -> Any:
    is_unknown = _is_for_tpu.get() and _platform(val) == "tpu" and not closures.is_known(val)
    return closures.unknown_constant(val) if is_unknown else _embed_as_read(val, aval)


def _marking_eager_ops(original: Callable[..., Any]) -> Callable[..., Any]:
    """A name cannot tell them: users call their functions `gradient` and `scan` too."""

    def lower(name: str, jaxpr: Any, *rest: Any, **options: Any) -> Any:
        earlier = _is_for_tpu.set(tuple(options["platforms"]) == ("tpu",))
        try:
            lowered = original(name, jaxpr, *rest, **options)
        finally:
            _is_for_tpu.reset(earlier)
        if _holds_ops(Path(jaxpr.jaxpr.debug_info.func_filename or "")) or _is_in_eager_shard_map():
            mark = ir.BoolAttr.get(True, lowered.module.context)
            lowered.module.operation.attributes[marks.EAGER] = mark
        return lowered

    return lower


def _marking_flags(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile_(
        client: Any, module: Any, devices: Any, options: Any, *rest: Any, **more: Any
    ) -> Any:
        if client.platform == "tpu":
            flags.mark(module, options.env_option_overrides)
        executable = original(client, module, devices, options, *rest, **more)
        if client in after_compiling:
            after_compiling[client]()
        return executable

    return compile_


def compiler_options(lowered: Any) -> Sequence[tuple[str, Any]]:
    """Those that were given to `jax.jit`."""
    options: Sequence[tuple[str, Any]] = lowered._lowering._compiler_options_kvs
    return options


def _holds_ops(file: Path) -> bool:
    wraps = any(file.is_relative_to(_JAX_FOLDER / "_src" / name) for name in _TRANSFORMATIONS)
    return file.is_relative_to(_JAX_FOLDER) and not wraps


def _is_in_eager_shard_map() -> bool:
    """That compiles each op of its body as a function with no source."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_filename == shard_map.__file__ for frame, _ in frames)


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
