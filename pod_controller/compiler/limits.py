"""What a TPU's compiler would refuse, for the cores or the memory that it needs."""

from collections.abc import Iterator

from chip_worker.errors import Code, PodError, used_at
from chip_worker.hardware import Chip, format_bytes, generations
from chip_worker.ir.program import Op
from chip_worker.mosaic.signature import Signature, describe
from pod_controller.compiler.analysis.pallas import footprint
from pod_controller.compiler.analysis.pallas.footprint import Held
from pod_proto.compiler_pb2 import Finding

_MIB = 2**20


def require_sparse_cores(what: str, source: str, chip: Chip) -> None:
    if not chip.sparse_cores:
        able = ", ".join(name for name, each in generations().items() if each.sparse_cores)
        raise PodError(
            Code.INVALID_ARGUMENT,
            f"{what}{used_at(source)} needs SparseCores, and {chip.generation} has none that JAX "
            f"can use. Choose a slice of {able}, or use jnp.take and .at[].add on the TensorCore.",
        )


def check_cores(call: Op, chip: Chip) -> None:
    if (cores := Signature(call).cores) > chip.cores_per_device:
        raise PodError(
            Code.INVALID_ARGUMENT,
            f"The {describe(call)} is for {cores} cores, and a device of {chip.generation} has "
            f"{chip.cores_per_device}. Take the number from pltpu.get_tpu_info().num_cores.",
        )


def overflows(call: Op, chip: Chip) -> Iterator[Finding]:
    asked = call.get("vmem_limit_bytes", chip.kernel_vmem_bytes)
    if call["vmem_bytes"] > (limit := min(asked, chip.vmem_bytes)):
        advice = "Use smaller blocks"
        if call["vmem_bytes"] <= chip.vmem_bytes:
            advice += (
                f", or pass pltpu.CompilerParams(vmem_limit_bytes={-(-call['vmem_bytes'] // _MIB)} "
                f"* 2**20). A core has {format_bytes(chip.vmem_bytes)}"
            )
        yield _overflow(call, "VMEM", footprint.vmem(call), limit, advice)
    if footprint.total(held := footprint.smem(call)) > chip.smem_bytes:
        advice = "Use shorter tables or a narrower type, or copy pieces of them in from HBM"
        yield _overflow(call, "SMEM", held, chip.smem_bytes, advice)


def _overflow(call: Op, memory: str, held: list[Held], limit: int, advice: str) -> Finding:
    size, largest = footprint.total(held), max(held, key=lambda each: each.size)
    kinds = dict.fromkeys(each.what for each in held)
    sums = (f"{format_bytes(sum(x.size for x in held if x.what == y))} of {y}" for y in kinds)
    return Finding(
        code=f"{memory.lower()}-overflow",
        message=f"Out of {memory}: the {describe(call)} needs {format_bytes(size)} and the limit "
        f"is {format_bytes(limit)}, so it is over by {format_bytes(size - limit)}. That is "
        f"{', '.join(sums)}. The most goes to {largest.value}{used_at(largest.source)}, with "
        f"{format_bytes(largest.size)}. {advice}.",
        source=call.source,
    )
