"""What a framework may ask about a compiled program, for one device and under XLA's names."""

from pod_proto.compiler_pb2 import Compiled, MemoryPlan

_COSTS = {"flops": "flops", "bytes accessed": "hbm_bytes", "optimal_seconds": "seconds"}


def costs(compiled: Compiled) -> dict[str, float]:
    return {
        name: sum(part.assumed_count * getattr(part, field) for part in compiled.parts)
        for name, field in _COSTS.items()
    }


def temporary_bytes(plan: MemoryPlan) -> int:
    return plan.peak_bytes - (plan.argument_bytes + plan.output_bytes - plan.aliased_bytes)
