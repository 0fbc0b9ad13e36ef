"""What a framework may ask about a compiled program, for one device and under XLA's names."""

from pod_controller.reporting.programs import ProgramRecord
from pod_proto.compiler_pb2 import Compiled, MemoryPlan


def costs(compiled: Compiled) -> dict[str, float]:
    program = ProgramRecord(compiled).to_report(limit=0)
    return {
        "flops": program.flops,
        "bytes accessed": program.hbm_traffic_bytes,
        "optimal_seconds": program.seconds,
    }


def temporary_bytes(plan: MemoryPlan) -> int:
    return plan.peak_bytes - (plan.argument_bytes + plan.output_bytes - plan.aliased_bytes)
