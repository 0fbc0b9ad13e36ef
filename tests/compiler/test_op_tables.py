"""Every op has a value and a cost, and no table names an op that does not exist."""

import pytest

from chip_worker.ir import text
from chip_worker.ir.program import PALLAS_CALL
from chip_worker.ir.traits import Kind, Traits, Unit
from chip_worker.ops import OPS, inlining
from compiling import target_of
from pod_controller.compiler import pipeline
from pod_controller.compiler.cost import instructions, kernels, network, vector
from pod_controller.compiler.timing.timing import Timer

FOR_ESTIMATES_ONLY = {"unknown"}


def cost_table(row):
    """Where an op's cost stands, unless it has none of its own."""
    if row.kind is Kind.COLLECTIVE:
        return network.RULES
    if row.kind is Kind.ELEMENTWISE:
        return instructions.COUNTS
    if row.kind is Kind.OPAQUE:
        return kernels.OPAQUE_RULES
    if row.kind in (Kind.PALLAS, Kind.EXCHANGE):  # `timing.steered` times these from their tables.
        return None
    if row.unit is Unit.NONE or (row.rule is None and row.kind in (Kind.KERNEL, Kind.START)):
        return None
    return vector.RULES


@pytest.mark.parametrize("name", OPS)
def test_an_op_has_a_value(name):
    has_value = OPS[name].rule is not None or inlining.is_inlined(OPS[name]) or name == PALLAS_CALL
    assert has_value == (name not in FOR_ESTIMATES_ONLY)


@pytest.mark.parametrize("name", [name for name, row in OPS.items() if cost_table(row)])
def test_an_op_has_a_cost(name):
    assert name in cost_table(OPS[name])


@pytest.mark.parametrize(
    "table", [network.RULES, instructions.COUNTS, vector.RULES, kernels.OPAQUE_RULES]
)
def test_every_cost_is_an_ops(table):
    assert all(name in OPS and cost_table(OPS[name]) is table for name in table)


def test_an_op_without_a_cost_is_not_taken_for_a_move(monkeypatch):
    monkeypatch.setitem(OPS, "shuffle", Traits(lambda op: lambda x: x, Kind.ARRAY))
    program = text.parse("(%x: float32[8]) {\n %y: float32[8] = shuffle(%x)\n return %y\n}")
    with pytest.raises(KeyError, match="shuffle"):
        Timer(target_of()).seconds(pipeline.make_plan(program, target_of()))
