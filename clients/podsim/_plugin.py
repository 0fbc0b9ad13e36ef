"""The JAX plugin. JAX calls it in every program, and it does nothing unless `podsim run` asks."""

import os

ADDRESS_VARIABLE = "PODSIM_ADDRESS"
ESTIMATING_VARIABLE = "PODSIM_ESTIMATING"
JOB_VARIABLE = "PODSIM_JOB"
SYNCHRONOUS_VARIABLE = "PODSIM_SYNCHRONOUS"


def job_at(address: str) -> str:
    """The job that this process is the script of, if it is one on the pod at `address`."""
    port = os.environ.get(ADDRESS_VARIABLE, "").rpartition(":")[2]
    return os.environ.get(JOB_VARIABLE, "") if port == address.rpartition(":")[2] else ""


def initialize() -> None:
    if address := os.environ.get(ADDRESS_VARIABLE):
        from podsim import _attach

        _attach.register_unless_attached(address)
