"""The compiler's use of XLA. These fail when a new JAX changes what it relies on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import sharding
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context
from jax.sharding import AbstractMesh, AxisType

from chip_worker.errors import PodError
from chip_worker.hardware import generations, parse_slice
from chip_worker.ir import encoding
from chip_worker.ops import collectives
from pod_controller.compiler import worker
from pod_controller.compiler.frontend import importer, partition, repairs, sources
from pod_controller.compiler.frontend.canonical import Grid
from pod_proto.compiler_pb2 import CompileRequest


def compile_sharded(function, shape, *spec, **sizes):
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P(*spec)))
    module = jax.export.export(jax.jit(function), platforms=["tpu"])(x).mlir_module_serialized
    pod = parse_slice("v5p-512").to_json()
    request = CompileRequest(module=module, slice=pod, devices=range(mesh.size), use_shardy=True)
    return worker.compile_program(request)


def test_xla_still_partitions_with_the_passes_that_we_name():
    compiled = compile_sharded(lambda x: x.T @ x, (4096, 64), "a", a=256)
    program = encoding.decode(compiled.program)
    assert str(program.parameters[0]) == "bfloat16[16,64]"
    (total,) = [op for op in program.walk() if op.name == "all_reduce"]
    assert total["groups"].tolist() == [list(range(256))]
    tiles = sharding.get_hlo_sharding_from_serialized_proto(compiled.parameters[0].op_sharding)
    assert list(tiles.tile_assignment_dimensions()) == [256, 1]


def test_a_renamed_hook_is_reported(monkeypatch):
    monkeypatch.setattr(partition, "_HOOK_PASSES", ())
    with pytest.raises(PodError, match="never ran podsim's hook"):
        compile_sharded(jnp.negative, (8,), a=1)


def test_an_ordinary_program_needs_no_repair(monkeypatch):
    def step(x):
        def layer(table, row):
            return table, jax.grad(lambda table: table[row.astype(int)].sum())(table)

        return jax.lax.scan(layer, x[0], x.transpose(1, 0, 2))[1]

    repaired = compile_sharded(step, (8, 4, 16), "a", None, "b", a=4, b=2)
    monkeypatch.setattr(repairs, "repair", lambda module, artifact, use_shardy: artifact)
    assert compile_sharded(step, (8, 4, 16), "a", None, "b", a=4, b=2).parts == repaired.parts


@pytest.mark.parametrize("spec", [("a",), ("a", "b")])
def test_a_depthwise_convolution_and_its_gradients_move_only_the_kernel(spec):
    def gradients(x):
        def convolve(x, kernel):
            return jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", feature_group_count=8)

        result, backward = jax.vjp(convolve, x, jnp.ones((8, 1, 3), x.dtype))
        return backward(result)

    program = encoding.decode(compile_sharded(gradients, (16, 8, 64), *spec, a=4, b=2).program)
    (total,) = [op for op in program.walk() if op.name in collectives.OPS]
    assert (total.name, total.result.size) == ("all_reduce", 24 // len(spec))
    assert total["groups"].tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]


def import_text(text, partitions=1):
    with make_ir_context():
        return importer.import_module(ir.Module.parse(text), Grid(partitions), generations()["v5e"])


@pytest.mark.parametrize(
    ("axes", "groups"),
    [
        ('name = "b"', [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ('name = "b">, #stablehlo.axis_ref<name = "a"', [[0, 2, 4, 6, 1, 3, 5, 7]]),
        ('name = "a", sub_axis_info = (1)2', [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ('name = "a", sub_axis_info = (2)2', [[0, 2], [1, 3], [4, 6], [5, 7]]),
    ],
)
def test_replica_groups_given_as_mesh_axes(axes, groups):
    main = import_text(
        f"""
        sdy.mesh @mesh = <["a"=4, "b"=2]>
        func.func @main(%x: tensor<1xf32>) -> tensor<{len(groups[0])}xf32> {{
          %y = "stablehlo.all_gather"(%x) <{{
            all_gather_dim = 0 : i64, use_global_device_ids,
            channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>,
            replica_groups = #stablehlo.replica_group_mesh_axes<
              mesh = @mesh, axes = [#stablehlo.axis_ref<{axes}>]>
          }}> : (tensor<1xf32>) -> tensor<{len(groups[0])}xf32>
          return %y : tensor<{len(groups[0])}xf32>
        }}""",
        partitions=8,
    )
    assert main.ops[0]["groups"].tolist() == groups


@pytest.mark.parametrize(
    ("literal", "kind", "expected"),
    [
        ("[1.5, 0xFF80, -0.0]", "3xbf16", [1.5, -np.inf, -0.0]),
        ("[[-8], [7]]", "2x1xi4", [[-8], [7]]),
        ("[true, false]", "2xi1", [True, False]),
        ("[(1.0, -2.0), (0x7F800000, 0.0)]", "2xcomplex<f32>", [1 - 2j, np.inf]),
        ("3", "1000xui8", 3),
    ],
)
def test_constants(literal, kind, expected):
    main = import_text(
        f"""func.func @main() -> tensor<{kind}> {{
          %x = stablehlo.constant dense<{literal}> : tensor<{kind}>
          return %x : tensor<{kind}>
        }}"""
    )
    assert encoding.decode(encoding.encode(main)).ops[0]["value"].tolist() == expected


def test_the_users_line_may_be_in_an_installed_package():
    def line(*callers):
        files = "/env/site-packages/flax/linear.py", "/env/site-packages/mine/model.py", *callers
        with ir.Context():
            callee, *frames = (ir.Location.file(name, 5, 1) for name in files)
            return sources.user_line(ir.Location.callsite(callee, frames))

    assert line() == "/env/site-packages/mine/model.py:5"
    assert line("/home/train.py") == "/home/train.py:5"
    assert line("/env/bin/podsim").endswith("mine/model.py:5")
