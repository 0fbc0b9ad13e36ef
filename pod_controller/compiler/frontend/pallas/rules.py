"""Every op of a kernel that podsim takes."""

from typing import Any

from chip_worker.ir.program import Value
from pod_controller.compiler.frontend.pallas import arithmetic, arrays, memory
from pod_controller.compiler.frontend.pallas.builder import Builder, Rule, setting

_RENAMED = {
    "memref.alloca": "allocate",
    "scf.for": "for",
    "scf.if": "if",
    "scf.while": "while",
    "tpu.core_id": "core_id",
    "tpu.delay": "delay",
    "tpu.device_id": "device_id",
    "tpu.memref_bitcast": "ref_bitcast",
    "tpu.memref_pad": "ref_pad",
    "tpu.memref_reshape": "ref_reshape",
    "tpu.prng_random_bits": "random_bits",
    "tpu.prng_set_seed_32": "seed",
    "tpu.region": "scope",
    "tpu.sem_alloc": "allocate",
    "tpu.sem_read": "semaphore_read",
    "tpu.sem_wait": "wait",
}

# These only advise the TPU's compiler, and return their operand.
_HINTS = """memref.cast memref.memory_space_cast tpu.annotate tpu.assume_layout tpu.assume_multiple
    tpu.erase_memref_layout"""

# A TPU too drops these, unless it is asked for a log or a profile.
_DROPPED = """tpu.log tpu.log_buffer tpu.request_p_state tpu.trace_start tpu.trace_stop
    tpu.trace_value"""


def _renamed(name: str) -> Rule:
    def rule(b: Builder, view: Any, *operands: Value) -> Any:
        regions = [b.region(region) for region in view.regions]
        return b.add(name, operands, [b.like(result) for result in view.results], regions)

    return rule


RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **arrays.RULES,
    **memory.RULES,
    **{theirs: _renamed(ours) for theirs, ours in _RENAMED.items()},
    **dict.fromkeys(_HINTS.split(), lambda b, view, x: x),
    **dict.fromkeys(_DROPPED.split(), lambda b, view, *operands: ()),
    "cf.assert": lambda b, view, holds: b.add("assert", [holds], message=setting(view, "msg")),
    "tpu.iteration_bound": lambda b, view: b.emit(
        "grid_side", (), b.like(view.result), axis=setting(view, "dim")
    ),
}
