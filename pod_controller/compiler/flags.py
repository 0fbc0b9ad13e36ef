"""The flags that a script gives the TPU's compiler, and what they change."""

import dataclasses
from collections.abc import Mapping

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice

SCOPED_VMEM = "xla_tpu_scoped_vmem_limit_kib"


def with_scoped_vmem(slice_: Slice, flags: Mapping[str, str]) -> Slice:
    """The flag sets what any one kernel may take of VMEM, which leaves less for whole arrays."""
    text = flags.get(SCOPED_VMEM, "-1")
    if text == "-1":  # XLA's own spelling of the default.
        return slice_
    if not (text.isascii() and text.isdigit() and 0 < len(text.lstrip("0")) < 10):
        raise PodError(
            Code.INVALID_ARGUMENT,
            f"--{SCOPED_VMEM} must be a positive whole number of KiB, such as 65536, not "
            f"{text[:40]!r}. It comes from LIBTPU_INIT_ARGS or compiler_options.",
        )
    chip = dataclasses.replace(slice_.chip, kernel_vmem_mib=int(text) / 1024)
    return dataclasses.replace(slice_, chip=chip)
