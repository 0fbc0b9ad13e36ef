"""Makes a pod torch_xla's TPU. Every use of torch_xla's private names is here.

torch_xla's own support for TPUs does the rest, with podsim's plugin in place of libtpu.
"""

import functools
import importlib
import multiprocessing
import os
import tempfile
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from chip_worker.hardware import format_bytes
from pod_proto import channels
from podsim import _environment
from podsim._connection import folders
from podsim._errors import PodsimError
from podsim._pjrt import lines, plugin
from podsim._pjrt.process import Process

_LEAST_PROCESS_BYTES = 350 << 20  # What importing torch_xla takes.


def install() -> None:
    """While torch_xla is being imported, and before it uses a device."""
    torch_xla, host = importlib.import_module("torch_xla"), Process.of_host()
    _describe_machine(host)
    tpu: Any = importlib.import_module("torch_xla._internal.tpu")
    tpu.num_available_chips = lambda: len(host.devices) // host.slice.chip.devices
    tpu.num_logical_cores_per_chip = lambda: host.slice.chip.devices
    tpu.num_local_processes = functools.partial(_count_processes, host)
    tpu.configure_one_chip_topology = lambda: plugin.act_as(host.alone())
    tpu.configure_topology = functools.partial(_become_replica, host)
    torch_xla._setup_default_env()  # It found no chips the first time, and so set no flags.

    pjrt: Any = importlib.import_module("torch_xla._internal.pjrt")
    pjrt._run_thread_per_device = _saying_goodbye(pjrt._run_thread_per_device)
    _keep_store_in_a_file(importlib.import_module("torch_xla._internal.rendezvous"))
    _wait_for_launches(torch_xla._XLAC)
    torch_xla._XLAC._set_ir_debug(True)  # Ops then carry their Python stacks.


def _describe_machine(host: Process) -> None:
    """What torch_xla would otherwise ask a cloud's metadata server."""
    slice_ = host.slice
    os.environ |= {
        "PJRT_DEVICE": "TPU",
        "TPU_LIBRARY_PATH": plugin.library_path(),
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"{slice_.chip.generation}-{slice_.devices}",
        "TPU_WORKER_ID": str(host.index),
        "TPU_WORKER_HOSTNAMES": ",".join([channels.LOOPBACK] * host.hosts),
    }
    # For a script's own process groups. On the usual port, two runs would find each other.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("MASTER_ADDR", channels.LOOPBACK)
    os.environ.setdefault("MASTER_PORT", str(_environment.Host.read().port))


def _count_processes(host: Process) -> int:
    count, available = host.slice.devices, psutil.virtual_memory().available
    if count * _LEAST_PROCESS_BYTES > available:
        raise PodsimError(
            f"torch_xla.launch starts a process for each of the {count} devices of "
            f"{host.slice.name}, which takes at least {format_bytes(count * _LEAST_PROCESS_BYTES)} "
            f"of RAM, and {format_bytes(available)} is available. Use a smaller slice, or SPMD."
        )
    return len(host.devices)


def _become_replica(host: Process, rank: int, count: int) -> None:
    if count != len(host.devices):
        raise PodsimError(
            f"{count} processes were started on a host with {len(host.devices)} devices. "
            "Start one for each device."
        )
    plugin.act_as(host.of_device(rank))
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: multiprocessing.process.BaseProcess) -> None:
    """A worker of `launch` would wait for ever for its next task."""
    parent.join()
    os._exit(1)


def _saying_goodbye(original: Callable[..., Any]) -> Callable[..., Any]:
    """A worker outlives the function that it ran, so the other replicas would never know."""

    @functools.wraps(original)
    def run(*arguments: Any, **keywords: Any) -> Any:
        try:
            results = original(*arguments, **keywords)
        except BaseException as error:
            plugin.say_goodbye(lines.describe(error))
            raise
        plugin.say_goodbye()
        return results

    return run


def _keep_store_in_a_file(rendezvous: Any) -> None:
    """The store of `init_method="xla://"` would listen on every interface, and ask DNS."""
    distributed = rendezvous.dist

    def store(address: str, port: int, size: int, is_master: bool) -> Any:
        folder = folders.folder_of(os.environ[_environment.ADDRESS_VARIABLE])
        name = f"store-{plugin.connect().group}"
        return distributed.FileStore(str(Path(folder or tempfile.gettempdir(), name)), size)

    rendezvous.dist = types.SimpleNamespace(**vars(distributed) | {"TCPStore": store})


def _wait_for_launches(bindings: Any) -> None:
    """torch_xla launches on a thread of its own, which needs the GIL to call the plugin.

    Some of its functions wait for that thread without releasing the GIL. So the script goes on only
    once the launch has been made, which is long before the program has run.
    """
    mark_step, sync = bindings._xla_step_marker, bindings._xla_sync_multi
    run_graph, mark_sharding = bindings._run_cached_graph, bindings._xla_mark_sharding

    def waiting_mark_step(device: str, devices: Any, wait: bool = True, **more: Any) -> None:
        mark_step(device, devices, True, **more)

    def waiting_sync(tensors: Any, devices: Any, wait: bool = True, **more: Any) -> None:
        sync(tensors, devices, True, **more)

    def waiting_run_graph(*arguments: Any) -> Any:
        results = run_graph(*arguments)
        bindings._xla_wait_device_ops([])
        return results

    def waiting_mark_sharding(*arguments: Any) -> Any:
        if bindings._get_use_eager_mode():  # Then each op launches from C++.
            bindings._xla_wait_device_ops([])
        return mark_sharding(*arguments)

    bindings._xla_step_marker, bindings._xla_sync_multi = waiting_mark_step, waiting_sync
    bindings._run_cached_graph = waiting_run_graph
    bindings._xla_mark_sharding = waiting_mark_sharding
