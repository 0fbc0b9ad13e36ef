"""Tensor parallelism as in Megatron-LM (Shoeybi et al., arXiv:1909.08053, section 3).

A dimension that one matmul produces and a later one sums over is split. The first weight is then
split by column and the second by row, and the pair needs one all-reduce each way.
"""

import collections
from typing import Any, NamedTuple

from pod_controller.compiler.sharding.graph import MATMULS, Class, Classes, Graph


class _Layer(NamedTuple):
    """The first matmul of a weight with an activation. Later ones are the backward pass."""

    summed: list[Class]
    produced: list[Class]


def split_dimensions(graph: Graph, classes: Classes) -> set[Class]:
    layers, unsplittable = _layers(graph, classes)
    neighbours = collections.defaultdict(set)
    candidates: dict[Class, None] = {}
    for at, layer in enumerate(layers):
        summed_later = {each for later in layers[at + 1 :] for each in later.summed}
        candidates |= dict.fromkeys(each for each in layer.produced if each in summed_later)
        for ones, others in (layer, layer[::-1]):
            for each in ones:
                neighbours[each].update(others)

    weights = [each.summed + each.produced for each in layers] + list(map(classes.of, graph.state))
    chosen: set[Class] = set()
    # The residual stream borders on every layer. Splitting what borders on it needs fewer sums.
    for candidate in sorted(candidates, key=lambda each: len(neighbours[each])):
        trial = chosen | {candidate}
        is_alone = all(sum(each in trial for each in weight) <= 1 for weight in weights)
        if is_alone and candidate not in unsplittable:
            chosen = trial
    return chosen


def _layers(graph: Graph, classes: Classes) -> tuple[list[_Layer], set[Class]]:
    """Also what two activations are summed over, such as a head's width."""
    layers: dict[frozenset[int], _Layer] = {}
    unsplittable: set[Class] = set()
    for op in (op for op in graph.ops if op.name in MATMULS):
        result = classes.of(op.results[0])
        activations = [x for x in op.operands if graph.depends_on_batch(x)]
        weights = [x for x in op.operands if graph.weights_in(x)]
        if len(activations) == 2:
            left, right = map(classes.of, activations)
            unsplittable |= set(left).intersection(right).difference(result)
        elif activations and weights:
            layers.setdefault(
                graph.weights_in(weights[0]), _layer(classes, op, *activations, *weights)
            )
    return list(layers.values()), unsplittable


def _layer(classes: Classes, op: Any, activation: Any, weight: Any) -> _Layer:
    before, after = classes.of(activation), classes.of(op.results[0])
    return _Layer(
        summed=[each for each in classes.of(weight) if each in before and each not in after],
        produced=[each for each in classes.of(weight) if each in after and each not in before],
    )
