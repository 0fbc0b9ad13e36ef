"""TensorFlow's compiled functions, Keras on JAX, and the header that TensorFlow ships."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import podsim
from helpers import ROOT, line_of, podsim_command
from podsim._pjrt import abi, plugin

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore::DeprecationWarning:gast")]

EXAMPLE = ROOT / "examples" / "submit_tensorflow.py"


@pytest.fixture(scope="module")
def tf():
    return importlib.import_module("tensorflow")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def test_a_job_follows_tensorflow_on_the_cpu(service, example):
    step, (weights, data) = example["train_step"], example["weights_and_data"]()
    job = service.submit(step, weights, data, steps=5, batch_size=1024, strategy="fsdp")
    losses = [update.metrics["loss"] for update in job.watch()]
    expected = []
    for _ in losses:
        weights, metrics = step(weights, data)
        expected.append(float(metrics["loss"]))
    assert expected[-1] < 0.95 * expected[0]
    np.testing.assert_allclose(losses, expected, rtol=0.01)
    np.testing.assert_allclose(job.result()["output"], weights["output"], atol=1e-3)


def test_an_estimate_counts_the_products_and_names_their_line(example):
    report = podsim.estimate(example["train_step"], *example["weights_and_data"](), slice="v5e-1")
    (program,) = report.programs
    assert program.flops == 1024 * 512 * (4 * 128 + 6 * 8)
    assert line_of(EXAMPLE, "logits = ") in {each.source for each in program.kernels if each.flops}


@pytest.mark.filterwarnings("error::UserWarning")
def test_variables_are_updated_in_place_in_an_estimate_and_refused_in_a_job(tf, service):
    table, scale = tf.Variable(tf.ones((1024, 1024))), tf.Variable(tf.ones(1024))

    @tf.function(jit_compile=True)
    def step(state, batch):
        table.assign_add(tf.reduce_sum(batch, 0) * scale[:, None])
        return state, tf.reduce_sum(batch)

    (program,) = podsim.estimate(step, 0.0, tf.TensorSpec((8, 1024)), slice="v5e-1").programs
    assert program.peak_hbm_bytes == pytest.approx(4 << 20, rel=0.05)
    with pytest.raises(podsim.PodsimError, match=r"assigns to a tf\.Variable"):
        service.submit(step, 0.0, np.ones((8, 1024), np.float32), steps=1, batch_size=8)


def test_python_numbers_and_variables_may_be_arguments(tf):
    @tf.function(jit_compile=True)
    def step(table, x, rows, rate):
        x = tf.reshape(x, [rows, -1])
        table.assign_sub(rate * tf.matmul(x, x, transpose_a=True))

    arguments = tf.Variable(tf.ones((256, 256))), tf.ones(1024), 4, 2
    assert podsim.estimate(step, *arguments, slice="v5e-1").programs[0].flops == 2 * 4 * 256**2


def test_a_job_keeps_its_64_bits(tf, service):
    @tf.function(jit_compile=True)
    def step(state, batch):
        return (state[0] + 1, state[1] + tf.reduce_sum(batch)), tf.reduce_sum(batch)

    state, data = (np.int64(2**31 - 2), 0.0), np.ones(8, np.float32)
    count, total = service.submit(step, state, data, steps=3, batch_size=8, strategy="dp").result()
    assert (count, total, total.dtype) == (2**31 + 1, 24, np.float32)


def test_a_plan_traces_with_64_bits_too(tf):
    @tf.function(jit_compile=True)
    def step(state, batch):
        return state + tf.constant(1, tf.int64), tf.reduce_sum(batch)

    assert podsim.plan(step, np.int64(0), np.ones(8, np.float32), slices=["v5e-1"])[0].seconds > 0


def test_what_xla_cannot_compile_is_refused(tf):
    function = tf.function(lambda x: tf.strings.length(tf.as_string(x)), jit_compile=True)
    with pytest.raises(podsim.PodsimError, match="could not compile"):
        podsim.estimate(function, tf.ones(4), slice="v5e-1")
    with pytest.raises(podsim.PodsimError, match="one shape"):
        podsim.estimate(function, tf.TensorSpec((None, 4)), slice="v5e-1")


def test_keras_on_jax_follows_the_cpu(service):
    script = ROOT / "examples" / "train_keras.py"
    result = podsim_command("run", "--address", service.address, script)
    assert "all_reduce over 8 devices" in result.stderr
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    expected = subprocess.check_output([sys.executable, script], env=on_cpu, text=True)
    ours, theirs = (
        np.array(re.findall(r"loss (\S+)", x), float) for x in (result.stdout, expected)
    )
    assert theirs[-1] < 0.8 * theirs[0]
    np.testing.assert_allclose(ours, theirs, rtol=0.02)


def test_the_plugins_structs_are_those_of_xlas_header():
    claims = [
        f"offsetof(PJRT_Api, PJRT_{name}) == {8 * (plugin._HEADER_WORDS + slot)}"
        for name, slot in abi.SLOTS.items()
    ]
    claims += [
        f"offsetof(PJRT_Layouts_Extension, PJRT_{name}) == {8 * (plugin._EXTENSION_WORDS + slot)}"
        for name, slot in abi.LAYOUT_SLOTS.items()
    ]
    claims.append(f"PJRT_Extension_Type_Layouts == {plugin._LAYOUTS_EXTENSION}")
    for name in abi.STRUCTS:
        for field, place in abi.ffi.typeof(name).fields:
            claims.append(f"offsetof(PJRT_{name}, {field}) == {place.offset}")
            if place.type.kind != "struct":
                claims.append(
                    f"sizeof(((PJRT_{name} *)0)->{field}) == {abi.ffi.sizeof(place.type)}"
                )
    spellings = {"bool": "PRED", "float32": "F32", "bfloat16": "BF16", "float4_e2m1fn": "F4E2M1FN"}
    claims += [
        f"PJRT_Buffer_Type_{x} == {abi.ELEMENT_TYPES.index(y)}" for y, x in spellings.items()
    ]
    source = '#include "xla/pjrt/c/pjrt_c_api_layouts_extension.h"\n'
    source += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    headers = Path(importlib.util.find_spec("tensorflow").origin).parent / "include"
    command = ["c++", "-fsyntax-only", "-I", headers, "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
