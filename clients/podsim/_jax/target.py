"""Tells JAX which chip a function is lowered for, when none of its devices is one.

Kernels ask, to choose their blocks or to refuse a CPU. JAX's own way, an `AbstractDevice` on the
current mesh, is lost inside `shard_map` and is not where libraries look.
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import backend

from chip_worker.hardware import Chip, Gpu, tpus

# JAX keeps this in the keys of its caches, so a function is traced again for another chip.
_device = jax.make_user_context()

# These only read a device's kind. Any other caller may want to use the devices.
_ASKING_THE_KIND = ("jax.experimental.pallas.", "jax_tpu_embedding.sparsecore.utils.")


@contextlib.contextmanager
def lowering_for(chip: Chip) -> Iterator[None]:
    _install()
    if isinstance(chip, Gpu):  # JAX lowers kernels only for a TPU: the latest with one core.
        chip = next(tpu for tpu in reversed(tpus().values()) if tpu.cores_per_device == 1)
    with _device(jax.sharding.AbstractDevice(chip.device_kind, chip.cores_per_device, "tpu")):
        yield


@functools.cache
def _install() -> None:
    """For good: outside `lowering_for`, and on other threads, nothing changes."""
    moved = importlib.util.find_spec("jax._src.tpu_info")  # Since JAX 0.11.
    tpu_info = importlib.import_module(moved.name if moved else "jax._src.pallas.mosaic.tpu_info")
    _answer(tpu_info, "get_device_kind", lambda device: device.device_kind)
    _answer(tpu_info, "get_num_device_cores", lambda device: device.num_cores)
    _answer(backend, "get_default_device", lambda device: device)
    _answer(jax, "default_backend", lambda device: device.platform)
    real_devices = jax.devices

    @functools.wraps(real_devices)
    def devices(*arguments: Any, **options: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if _device.value and caller.startswith(_ASKING_THE_KIND):
            return [_device.value]
        return real_devices(*arguments, **options)

    jax.devices = devices


def _answer(owner: Any, name: str, answer: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    patched = functools.wraps(original)(
        lambda: answer(_device.value) if _device.value else original()
    )
    setattr(owner, name, patched)
