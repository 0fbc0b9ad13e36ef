"""Ahead-of-time compilation for a slice that is named: `topologies.get_topology_desc`.

JAX would ask libtpu for devices that can only be compiled for. It gets those of a pod that
estimates.
"""

import atexit
import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax

from chip_worker.hardware import Slice, parse_slice, tpus
from pod_proto.report import OVERFLOWS
from pod_proto.settings import Settings
from podsim import _environment
from podsim._connection import folders
from podsim._connection.client import Client
from podsim._connection.controller import Controller, say
from podsim._jax import attachment, patches


@dataclasses.dataclass(frozen=True)
class Topology:
    devices: list[Any]

    def _make_compile_only_devices(self) -> list[Any]:
        return self.devices


def describe(
    topology_name: str = "",
    *,
    num_slices: int = 1,
    wrap: Sequence[bool] | None = None,
    chip_config_name: str | None = None,
    chips_per_host_bounds: Sequence[int] | None = None,
) -> Topology:
    """The last two change nothing: a generation has one kind of device, and hosts cost nothing."""
    slice_ = parse_slice(_slice_name(topology_name), num_slices)
    if wrap is not None:
        rings = tuple(bool(each) for each, _ in zip(wrap, slice_.topology, strict=False))
        slice_ = dataclasses.replace(slice_, wraparound=rings)
    devices = jax.devices("tpu")  # This attaches the script's pod, if it has not used that yet.
    if os.environ.get(_environment.ESTIMATING_VARIABLE) and _is_attached(slice_):
        return Topology(devices)  # So the program is in the script's report, and in its status.
    return Topology(_devices_of(slice_))


def _slice_name(topology_name: str) -> str:
    """libtpu also knows a generation by its devices' kind, as MaxText's v5:2x4x4 is of a TPU v5."""
    kind, colon, shape = topology_name.replace("=", ":").partition(":")
    by_kind = {chip.device_kind: name for name, chip in tpus().items()}
    return by_kind.get(f"TPU {kind}", kind) + colon + shape


def _is_attached(slice_: Slice) -> bool:
    address = os.environ[_environment.ADDRESS_VARIABLE]
    with contextlib.closing(Client(address, folders.find_token(address))) as client:
        own = client.report().slice
    theirs = own.generation, tuple(own.topology), tuple(own.wraparound), own.num_slices
    ours = slice_.chip.generation, slice_.topology, slice_.wraparound, slice_.num_slices
    return theirs == ours and own.twisted == slice_.is_twisted


@functools.cache
def _devices_of(slice_: Slice) -> list[Any]:
    controller = Controller(Settings(slice_.to_json(), estimating=True))
    client = Client(controller.address, controller.token)
    atexit.register(_end, controller, client)
    backend = attachment.connect(client)
    patches.after_compiling[backend] = functools.partial(_refuse_overflows, client, set())
    devices: list[Any] = backend.devices()
    return devices


def _refuse_overflows(client: Client, seen: set[str]) -> None:
    """As a TPU's compiler does. The script's exit status knows nothing of this other pod."""
    findings = client.report().findings
    new = {each.message for each in findings if each.code in OVERFLOWS} - seen
    seen |= new
    if new:
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {' '.join(sorted(new))}")


def _end(controller: Controller, client: Client) -> None:
    if (report := client.report()).programs:
        for line in str(report).splitlines():
            say(line)
    patches.silence_proxy()  # For good: the script's executables are freed only after this.
    controller.stop()
