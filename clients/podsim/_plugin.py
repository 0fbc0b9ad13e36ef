"""The JAX plugin. JAX calls it in every program, and it does nothing unless `podsim run` asks."""

import os

ADDRESS_VARIABLE = "PODSIM_ADDRESS"
SYNCHRONOUS_VARIABLE = "PODSIM_SYNCHRONOUS"


def initialize() -> None:
    if address := os.environ.get(ADDRESS_VARIABLE):
        from podsim import _attach

        _attach.register_unless_attached(address)
