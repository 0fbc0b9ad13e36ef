"""The custom calls in JAX's programs for a TPU, as ops of our own."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from chip_worker.errors import Code, PodError, unsupported, used_at
from pod_controller.compiler.frontend import modules
from pod_controller.compiler.frontend.sources import user_line
from pod_proto import marks

Described = tuple[str, dict[str, Any]]  # An op's name and attributes.

# These only advise XLA, and return their operand.
ANNOTATIONS = ("MoveToDevice", "MoveToHost")


# XLA's partitioner would call Python objects for these, and those are in the client.
_NEED_THE_CLIENT = {
    "CustomSPMDPartitioning": "`custom_partitioning`{}. Use jax.shard_map",
    "InspectSharding": "inspecting a sharding under jit{}. Return the array, and look at it then",
}


def refuse_what_needs_the_client(module: Any, artifact: bytes) -> None:
    """`artifact` is `module` serialized, and far quicker to search."""
    for target, advice in _NEED_THE_CLIENT.items():
        if target.encode() not in artifact:
            continue
        for call in calls_of(module, target):
            what = advice.format(used_at(user_line(call.location)))
            raise PodError(Code.UNIMPLEMENTED, f"podsim does not support {what}.")


def calls_of(module: Any, target: str) -> list[Any]:
    calls = modules.find_ops(module.operation, ["stablehlo.custom_call"])
    return [call for call in calls if call.attributes["call_target_name"].value == target]


def describe(call: Any, symbols: Any, source: str) -> Described:
    target = call.attributes["call_target_name"].value
    if target not in _RULES:
        raise unsupported(f"the custom call `{target}`", source)
    name, attributes = _RULES[target](call, symbols)
    if "has_side_effect" in call.attributes and call.attributes["has_side_effect"].value:
        attributes["has_side_effect"] = 1
    return name, attributes


def _settings(call: Any) -> Any:
    name = "mhlo.backend_config" if "mhlo.backend_config" in call.attributes else "backend_config"
    return call.attributes[name]


def _callback(call: Any, symbols: Any) -> Described:
    """The client lowers a callback as for the CPU (see `podsim._jax.patches`)."""
    return "callback", {"function": _settings(call)["index"].value}


def _ragged_all_to_all(call: Any, symbols: Any) -> Described:
    return "ragged_all_to_all", {"groups": np.array(_settings(call)["replica_groups"])}


def _partial_reduce(call: Any, symbols: Any) -> Described:
    """The first half of `approx_max_k` and `approx_min_k`."""
    comparator = symbols[call.attributes["called_computations"][0].value]
    comparison = comparator.entry_block.operations[0].attributes["comparison_direction"]
    dimension = json.loads(call.attributes["backend_config"].value)["reduction_dim"]
    return "partial_reduce", {"dimension": dimension, "largest": "GT" in str(comparison)}


def _layout_constraint(call: Any, symbols: Any) -> Described:
    """`with_layout_constraint` is a reshape to the same shape, whose layout is not free."""
    (layout,) = call.attributes["result_layouts"]
    return "reshape", {"layout": tuple(int(axis) for axis in layout)}


def _unknown_constant(call: Any, symbols: Any) -> Described:
    return "unknown", {"array": call.attributes["backend_config"].value}


_RULES: dict[str, Callable[[Any, Any], Described]] = {
    marks.UNKNOWN_CONSTANT: _unknown_constant,
    "LayoutConstraint": _layout_constraint,
    "LuDecomposition": lambda call, symbols: ("lu", {}),
    "PartialReduce": _partial_reduce,
    "ragged_all_to_all": _ragged_all_to_all,
    "xla_ffi_python_cpu_callback": _callback,
}
