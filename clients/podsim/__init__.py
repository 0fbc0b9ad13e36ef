"""podsim: a TPU pod that starts on a laptop, and runs unmodified JAX programs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from podsim._errors import PodsimError
    from podsim._plan.step import plan
    from podsim._report import Report
    from podsim._sdk.estimates import estimate
    from podsim._sdk.job import Job
    from podsim._sdk.pod import Pod, connect, launch

__all__ = ["Job", "Pod", "PodsimError", "Report", "connect", "estimate", "launch", "plan"]

_MODULES = {
    "Job": "_sdk.job",
    "Pod": "_sdk.pod",
    "PodsimError": "_errors",
    "Report": "_report",
    "connect": "_sdk.pod",
    "estimate": "_sdk.estimates",
    "launch": "_sdk.pod",
    "plan": "_plan.step",
}


def __getattr__(name: str) -> Any:
    # JAX imports every installed plugin, so this package must cost nothing until it is used.
    if name == "models":
        return importlib.import_module("podsim.models")
    if name not in _MODULES:
        raise AttributeError(f"module 'podsim' has no attribute {name!r}")
    return getattr(importlib.import_module(f"podsim.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
