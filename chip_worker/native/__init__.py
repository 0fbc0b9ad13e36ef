"""Machine code for the elementwise loops that a chip runs most.

NumPy defines every op. A `Loop` gives the very same bits or declines, so it never matters to a
result which of the two ran, or when a loop was compiled.
"""

from chip_worker.native.loops import Loop, share_code_in
from chip_worker.native.recipes import Instruction, Recipe

__all__ = ["Instruction", "Loop", "Recipe", "share_code_in"]
