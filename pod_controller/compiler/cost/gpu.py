"""Cycles of a GPU's tensor cores.

A thread block makes one tile of the result on one SM, and goes through the whole depth for it
(NVIDIA, "Matrix Multiplication Background"). So work is rounded up to whole tiles and whole waves.
"""

import math

from chip_worker.hardware import Gpu
from chip_worker.ir import dtypes, layouts
from chip_worker.ir.program import Op
from pod_controller.compiler.cost import instructions

_STEP = 32  # Of the depth, that a block takes at once.
_NARROWEST = 16  # Of the tiles that cuBLAS has for a short side.
_LEAST_SPLIT = 256  # Of the depth, when blocks share a tile to fill the last wave.


def speed(op: Op, gpu: Gpu) -> float:
    """How fast a matmul's types and precision go, where bf16 is 1."""
    dtype = max((value.dtype for value in op.operands[:2]), key=dtypes.bits)
    is_complex, is_integer = dtypes.kind(dtype) == "c", dtypes.kind(dtype) in "biu"
    bits = dtypes.bits(dtype) // (1 + is_complex)
    on_cuda_cores = instructions.lanes(gpu) / (
        gpu.mxus_per_core * gpu.mxu_side**2 * gpu.mxu_products_per_cell
    )
    if bits <= 4 and not is_integer:
        return gpu.fp4_speedup
    if bits <= 8:
        return gpu.int8_speedup if is_integer else gpu.fp8_speedup
    if is_integer or bits == 64:  # Those have half of the rate of f32.
        real = on_cuda_cores / 2
    elif bits == 16:
        real = 1
    else:
        real = on_cuda_cores if "HIGHEST" in op.get("precision_config", ()) else gpu.tf32_speedup
    return real / (4 if is_complex else 1)


def cycles(product: tuple[int, int, int, int], speed: float, gpu: Gpu) -> float:
    batch, rows, depth, columns = product
    sides = [min(gpu.mxu_side, layouts.round_up(side, _NARROWEST)) for side in (rows, columns)]
    tiles = batch * math.ceil(rows / sides[0]) * math.ceil(columns / sides[1])
    # Stream-K shares the last wave's depth out among all SMs (Osama et al., arXiv 2301.03598).
    waves, left = divmod(tiles, gpu.mxus_per_core)
    last = max(left * depth / gpu.mxus_per_core, min(depth, _LEAST_SPLIT)) if left else 0
    steps = waves * math.ceil(depth / _STEP) + math.ceil(last / _STEP)
    return steady_cycles(2 * steps * _STEP * math.prod(sides) * gpu.mxus_per_core, speed, gpu)


def steady_cycles(flops: int, speed: float, gpu: Gpu) -> float:
    """With every SM busy."""
    each_cycle = 2 * gpu.mxus_per_core * gpu.mxu_side**2 * gpu.mxu_products_per_cell
    return flops / (each_cycle * speed * (gpu.narrow_share if speed > 1 else 1))
