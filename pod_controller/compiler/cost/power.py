"""The power limit: a chip whose MXUs stay busy slows them down."""

import dataclasses

from chip_worker.hardware import Slice

# Assumed. Published matmuls of 0.6 ms show no loss, and one of 5 ms shows it in full.
_BURST_SECONDS = 1.5e-3
_LONG = 50  # So many bursts, beside which the first is not worth counting.


def share_of(mxu_seconds: float, slice_: Slice) -> float:
    """The mean share of their rate that MXUs keep, in a program with so much work for them."""
    sustained = slice_.chip.power_share
    if mxu_seconds > _LONG * _BURST_SECONDS:
        return sustained
    throttled = max(0, 1 - _BURST_SECONDS / mxu_seconds) if mxu_seconds else 0
    return 1 / (1 + throttled * (1 / sustained - 1))


def limited(slice_: Slice, share: float) -> Slice:
    chip = dataclasses.replace(slice_.chip, mxu_share=share * slice_.chip.mxu_share)
    return slice_ if share == 1 else dataclasses.replace(slice_, chip=chip)
