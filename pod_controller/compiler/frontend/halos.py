"""Which splits of an op that slides or spaces out elements XLA's partitioner gets wrong.

It exchanges halos between neighbouring shards, and for these it cuts them at the wrong places.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pod_controller.compiler.frontend import splits
from pod_controller.compiler.frontend.splits import Split


class Risks(NamedTuple):
    """Dimensions of an op."""

    if_split: set[int]
    if_uneven: set[int]


def wrong_dimensions(op: Any, given: Sequence[Split]) -> set[int]:
    risks, arrays = RULES[op.name](op), [split for split in given if split.shape]
    split = {at for at in risks.if_split if any(x.axes[at] for x in arrays)}
    # Any of the arrays may be given the split of another.
    uneven = {
        at
        for at in risks.if_uneven
        if any(x.shape[at] % splits.parts(y.axes[at]) for x in arrays for y in arrays)
    }
    return split | uneven


def padding(op: Any) -> list[list[int]]:
    """Before and after each dimension. It is empty if the op has none."""
    return list(np.array(op.attributes["padding"]).tolist()) if "padding" in op.attributes else []


def _other_than(plain: int, op: Any, name: str) -> set[int]:
    amounts = op.attributes[name] if name in op.attributes else ()  # noqa: SIM401
    return {at for at, amount in enumerate(amounts) if amount != plain}


def _select_and_scatter(op: Any) -> Risks:
    """Only windows that lie side by side need no halo."""
    sizes = list(op.attributes["window_dimensions"])
    has_strides = "window_strides" in op.attributes
    strides = list(op.attributes["window_strides"]) if has_strides else [1] * len(sizes)
    irregular = {at for at, size in enumerate(sizes) if size != strides[at]}
    padded = {at for at, edges in enumerate(padding(op)) if any(edges)}
    return Risks(irregular | padded, _other_than(1, op, "window_dimensions"))


def _pad(op: Any) -> Risks:
    edges = zip(op.attributes["edge_padding_low"], op.attributes["edge_padding_high"], strict=True)
    cropped = {at for at, both in enumerate(edges) if min(both) < 0}
    return Risks(cropped | _other_than(0, op, "interior_padding"), set())


RULES: dict[str, Callable[[Any], Risks]] = {
    "stablehlo.pad": _pad,
    "stablehlo.reduce_window": lambda op: Risks(
        _other_than(1, op, "base_dilations"), _other_than(1, op, "window_strides")
    ),
    "stablehlo.select_and_scatter": _select_and_scatter,
    "stablehlo.slice": lambda op: Risks(set(), _other_than(1, op, "strides")),
}
