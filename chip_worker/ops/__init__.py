"""What each op computes. A rule takes an op and returns the function that performs it.

Elementwise ops have their own table, `elementwise.RULES`, because they run only inside kernels
and regions. Control flow is in the executor, and collectives are in `network`.
"""

from chip_worker.ops import indexing, movement, mxu, numerical, reductions, sorting
from chip_worker.ops.regions import Rule

# These functions take and return arrays in their stored types: one array, or a list of several.
RULES: dict[str, Rule] = {
    **movement.VIEWS,
    **movement.COPIES,
    **indexing.RULES,
    **reductions.RULES,
    **sorting.RULES,
    **numerical.RULES,
    **mxu.RULES,
}
