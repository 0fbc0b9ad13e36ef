"""Merging the programs of replicas that differ, checked by each replica's own values."""

import numpy as np
import pytest
from jaxlib import _hlo

from chip_worker.errors import PodError
from chip_worker.hardware import parse_slice
from pod_controller.compiler import worker
from pod_controller.compiler.small_values import SmallValues
from pod_proto.compiler_pb2 import CompileRequest

SUM = """
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
"""
PLAIN = """
  x = f32[2] parameter(0)
  total = f32[2] all-reduce(x), replica_groups={}, to_apply=add
  ROOT results = (f32[2]) tuple(total)
"""
SCALED = """
  scale = f32[2] parameter(0)
  x = f32[2] parameter(1)
  scaled = f32[2] multiply(x, scale)
  total = f32[2] all-reduce(scaled), replica_groups={}, to_apply=add
  own = f32[2] negate(scaled)
  ROOT results = (f32[2], f32[2]) tuple(own, total)
"""


def hlo(body):
    module = _hlo.hlo_module_from_text(f"HloModule m\n{SUM}\nENTRY main {{{body}}}")
    return module.as_serialized_hlo_module_proto()


def compile_replicas(body, *others):
    request = CompileRequest(
        module=hlo(body),
        is_hlo=True,
        is_replicated=True,
        devices=range(4),
        slice=parse_slice("v5e-4").to_json(),
        variants=[{"module": hlo(text), "replicas": replicas} for text, replicas in others],
    )
    return worker.compile_program(request)


def test_each_replica_gets_the_results_of_its_own_program():
    compiled = compile_replicas(PLAIN, (SCALED, [1, 3]))
    given = [[[1, 2]], [[10, 10], [3, 4]], [[5, 6]], [[-1, 0], [7, 8]]]
    places = list(compiled.places) * 2
    arguments = np.zeros((len(compiled.parameters), 4, 2), np.float32)
    for replica, own in enumerate(given):
        arguments[list(places[replica].parameters), replica] = own
    results = SmallValues(compiled).results(dict(enumerate(map(tuple, arguments))))
    got = [
        [results[at][replica % len(results[at])].tolist() for at in places[replica].results]
        for replica in range(4)
    ]
    total = [1 + 30 + 5 - 7, 2 + 40 + 6]
    assert got == [[total], [[-30, -40], total], [total], [[7, 0], total]]
    assert [each.op for each in compiled.parts[0].collectives] == ["all_reduce"]
    assert "2 different programs" in compiled.assumptions[0]


def test_collectives_that_differ_are_refused():
    with pytest.raises(
        PodError, match=r"one has `all_reduce` of float32\[2\].*another has no more"
    ):
        compile_replicas(PLAIN, ("ROOT x = f32[2] parameter(0)", [2]))


def test_a_replica_with_no_collective_needs_no_other_device():
    assert len(compile_replicas("ROOT x = f32[2] parameter(0)").devices) == 1
    assert len(compile_replicas(PLAIN).devices) == 4


def test_a_batch_norm_is_expanded():
    compiled = compile_replicas(
        """
        x = f32[2,1] parameter(0)
        one = f32[1] constant({1})
        ROOT y = (f32[2,1], f32[1], f32[1]) batch-norm-training(x, one, one),
          epsilon=0, feature_index=1
        """
    )
    results = SmallValues(compiled).results({0: (np.array([[2], [6]], np.float32),)})
    assert [results[at][0].ravel().tolist() for at in range(3)] == [[0, 2], [4], [4]]
