"""The flags that a script gives the TPU's compiler, and what they change."""

import dataclasses
from collections.abc import Mapping

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Chip, Gpu, Slice
from pod_controller.compiler.cost.target import Options

Flags = Mapping[str, str]

SCOPED_VMEM = "xla_tpu_scoped_vmem_limit_kib"
SHARDED_RANDOM_BITS = "xla_tpu_spmd_rng_bit_generator_unsafe"
_SCHEDULER_LIMIT = "xla_tpu_scheduler_percent_shared_memory_limit"
_WINDOWED = "xla_jf_spmd_threshold_for_windowed_einsum_mib"

# For each op, the switches that let it run beside the core. Any one that is off stops that.
_FUSION = "xla_tpu_enable_async_collective_fusion"
_ASYNCHRONOUS = {
    "all_gather": ("xla_enable_async_all_gather", _FUSION, f"{_FUSION}_fuse_all_gather"),
    "all_reduce": ("xla_enable_async_all_reduce", _FUSION, f"{_FUSION}_fuse_all_reduce"),
    "collective_permute": ("xla_enable_async_collective_permute",),
    "reduce_scatter": (_FUSION, f"{_FUSION}_fuse_reduce_scatter"),
}

# The same, for running during another iteration of a loop.
_PIPELINER = "xla_tpu_enable_collective_pipeliner"
_PIPELINED = {
    "all_gather": (_PIPELINER, "xla_tpu_enable_ag_backward_pipelining"),
    "all_reduce": (_PIPELINER, "xla_tpu_enable_data_parallel_all_reduce_opt"),
    "reduce_scatter": (_PIPELINER,),
}

# These are what MaxText's library of flags turns on.
_OFF_BY_DEFAULT = (f"{_FUSION}_fuse_all_reduce", f"{_FUSION}_fuse_reduce_scatter")

_OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload"
_ON_SPARSE_CORES = {
    "all_gather": f"{_OFFLOAD}_all_gather",
    "all_reduce": f"{_OFFLOAD}_all_reduce",
    "gather": "xla_tpu_enable_offloading_gather_to_sparsecore",
    "reduce_scatter": f"{_OFFLOAD}_reduce_scatter",
}

MODELLED = {
    SCOPED_VMEM,
    SHARDED_RANDOM_BITS,
    _SCHEDULER_LIMIT,
    _WINDOWED,
    *(name for table in (_ASYNCHRONOUS, _PIPELINED) for names in table.values() for name in names),
    *_ON_SPARSE_CORES.values(),
}

# Some are plain booleans to XLA, and some have a third state.
_STATES = {"true": True, "1": True, "enabled": True, "false": False, "0": False, "disabled": False}


def is_on(flags: Flags, name: str, *, default: bool = False) -> bool:
    text = flags.get(name, "auto").lower()
    if text not in (*_STATES, "auto"):
        raise _invalid(name, "true or false", flags[name])
    return _STATES.get(text, default)


def options(flags: Flags, chip: Chip) -> Options:
    if isinstance(chip, Gpu):  # As the published recipes have it: all collectives run beside it.
        return Options()

    def switched_off(table: Mapping[str, tuple[str, ...]]) -> frozenset[str]:
        return frozenset(
            op
            for op, names in table.items()
            if not all(is_on(flags, x, default=x not in _OFF_BY_DEFAULT) for x in names)
        )

    offloaded = frozenset(
        op
        for op, name in _ON_SPARSE_CORES.items()
        if is_on(flags, name, default=chip.offloads_by_default) and chip.sparse_cores
    )
    chosen = Options(switched_off(_ASYNCHRONOUS) - offloaded, switched_off(_PIPELINED), offloaded)
    if (mebibytes := _number(flags, _WINDOWED, least=0)) is not None:
        chosen = dataclasses.replace(chosen, least_windowed_bytes=mebibytes << 20)
    if (percent := _number(flags, _SCHEDULER_LIMIT, least=0)) is not None:
        chosen = dataclasses.replace(chosen, scheduler_share=percent / 100)
    return chosen


def with_scoped_vmem(slice_: Slice, flags: Flags) -> Slice:
    """The flag sets what any one kernel may take of VMEM, which leaves less for whole arrays."""
    if slice_.is_of_gpus or (kibibytes := _number(flags, SCOPED_VMEM, least=1)) is None:
        return slice_
    chip = dataclasses.replace(slice_.chip, kernel_vmem_mib=kibibytes / 1024)
    return dataclasses.replace(slice_, chip=chip)


def ignored(flags: Flags, slice_: Slice) -> list[str]:
    """As a report's assumptions: one for them all."""
    if not (
        names := sorted(flags.keys() - ({SHARDED_RANDOM_BITS} if slice_.is_of_gpus else MODELLED))
    ):
        return []
    return [f"These compiler flags are not modelled, and are ignored: {', '.join(names)}."]


def _number(flags: Flags, name: str, least: int) -> int | None:
    text = flags.get(name, "-1")
    if text == "-1":  # XLA's own spelling of the default.
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) >= least):
        raise _invalid(name, f"a whole number from {least}", text)
    return int(text)


def _invalid(name: str, wanted: str, text: str) -> PodError:
    return PodError(
        Code.INVALID_ARGUMENT,
        f"--{name} must be {wanted}, not {text[:40]!r}. It comes from LIBTPU_INIT_ARGS or "
        "compiler_options.",
    )
