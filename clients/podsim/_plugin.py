"""What JAX and torch_xla call in every program. It does nothing unless `podsim run` asks."""

import importlib
import os


def initialize() -> None:
    # This is `_environment.ADDRESS_VARIABLE`. Any import here would slow every JAX program.
    if address := os.environ.get("PODSIM_ADDRESS"):
        from podsim._jax import attachment

        attachment.register_unless_attached(address)


def for_torch_xla() -> object:
    """It must return a kind of device, though the one that it changes is torch_xla's own TPU."""
    if "PODSIM_SLICE" in os.environ:
        from podsim._frameworks import torch_xla

        torch_xla.install()
    return importlib.import_module("torch_xla.experimental.plugins").DevicePlugin()
