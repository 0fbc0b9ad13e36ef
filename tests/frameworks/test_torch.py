"""Unmodified torch_xla scripts. docs/frameworks.md says how to make the environment for these."""

import json
import re
import runpy
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

from helpers import PODSIM, ROOT, eventually, is_alive, line_of, podsim_command, write_script
from safety import LOOPBACK, contacts_beyond_loopback, killed_afterwards, listening

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

SCRIPTS = Path(__file__).parent / "scripts"
EXAMPLE, BENCHMARK = ROOT / "examples" / "finetune_torch.py", ROOT / "benchmarks" / "pytorch.py"

LAUNCHED = """
import sys, time
import torch, torch_xla, torch.distributed as dist, torch_xla.core.xla_model as xm

def main(rank):
{}

if __name__ == "__main__":
    torch_xla.launch(main)
"""


def launched(folder, *lines):
    return write_script(folder, LAUNCHED.format("\n".join(f"    {line}" for line in lines)))


@pytest.fixture
def run(pods):
    def run(*arguments):
        result = podsim_command("run", "--address", pods("v5e-4").address, *arguments)
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout

    return run


def estimate(folder, *arguments, slice_name="v5e-4"):
    file = folder / "report.json"
    result = podsim_command("estimate", "--slice", slice_name, "--report", file, *arguments)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(file.read_text())


@pytest.mark.parametrize(
    ("way", "count"),
    [pytest.param("one", 1, marks=pytest.mark.thorough), ("spmd", 2), ("launch", 2)],
)
def test_a_cnn_with_batch_norm_follows_the_cpu(run, way, count):
    losses = json.loads(run(SCRIPTS / "cnn.py", way))
    expected = losses.pop("cpu")
    assert expected[-1] < 0.8 * expected[0]
    np.testing.assert_allclose(list(losses.values()), [expected] * count, rtol=0.01)


@pytest.mark.parametrize("way", ["spmd", "launch"])
def test_distilgpt2_follows_the_cpu(run, way):
    arguments = "--steps", "3", "--batch", "4", "--length", "16"
    losses = re.findall(r"loss (\S+)", run(EXAMPLE, "--by", way, *arguments))
    example = runpy.run_path(str(EXAMPLE))
    options = example["parse"](arguments)
    expected = example["train"](*example["load"](options), options, lambda x: x.step())
    np.testing.assert_allclose(np.array(losses, float), [x.item() for x in expected], rtol=0.01)


def test_ops_and_their_gradients_match_the_cpu(run):
    assert run(SCRIPTS / "ops.py") == "all alike\n"


def test_collectives_between_replicas_whose_programs_differ(run, tmp_path):
    script = launched(
        tmp_path,
        "x, row = torch.ones(2, device='xla') * rank, torch.arange(4.0).to('xla') + 10 * rank",
        "assert xm.all_reduce('sum', x).tolist() == [6, 6]",
        "assert xm.all_reduce('max', x, groups=[[0, 1], [2, 3]]).tolist() == [rank | 1] * 2",
        "assert xm.all_gather(x[:1]).tolist() == [0, 1, 2, 3]",
        "assert xm.reduce_scatter('sum', row, 1.0, 0, 4).tolist() == [60 + 4 * rank]",
        "assert xm.all_to_all(row, 0, 0, 4).tolist() == [rank + 10 * x for x in range(4)]",
        "ring = [[at, (at + 1) % 4] for at in range(4)]",
        "assert xm.collective_permute(x, ring).tolist() == [(rank - 1) % 4] * 2",
        "total = xm.all_reduce('sum', x.exp() if rank == 2 else x)",
        "own = total.sum() + torch.tensor(5.0).to('xla') if rank == 0 else total[0]",
        "torch_xla.sync()",
        "assert abs(own.item() - (27.778 if rank == 0 else 11.389)) < 0.01",
        "xm.master_print(xm.mesh_reduce('ranks', rank, list))",
    )
    assert run(script) == "[0, 1, 2, 3]\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("assert rank != 2", "needs process 2 too, and that has failed with 'AssertionError' at"),
        ("if rank == 2: xm.all_reduce('max', x).item()", "Their collectives differ"),
    ],
)
def test_a_replica_that_strays_is_named(tmp_path, line, message):
    lines = "x = torch.ones(1, device='xla')", line, "xm.all_reduce('sum', x).item()  # waits"
    result = podsim_command("estimate", "--slice", "v5e-4", launched(tmp_path, *lines))
    assert result.returncode == 1
    assert f"0, 1 and 3 launched torch_main at {line_of(tmp_path, '# waits')}" in result.stderr
    assert message in result.stderr


def test_a_step_is_modelled_as_the_same_step_from_jax_is(tmp_path):
    sizes = "--width", 2048, "--layers", 2, "--batch", 16384, "--steps", 3
    theirs, ours = (
        estimate(tmp_path, BENCHMARK, name, *sizes)["programs"][0] for name in ("jax", "torch")
    )
    assert ours["mxu_utilization"] > 0.4
    for figure in ("seconds", "flops", "peak_hbm_bytes"):
        assert ours[figure] == pytest.approx(theirs[figure], rel=0.1), figure


def test_a_report_names_the_users_lines_and_what_is_recompiled(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, torch_xla
        small, large = torch.nn.Linear(128, 512).to("xla"), torch.nn.Linear(512, 8192).to("xla")
        optimizer = torch.optim.SGD([*small.parameters(), *large.parameters()], 0.1)
        for rows in (2048, 2048, 3072, 4096):
            hidden = small(torch.randn(rows, 128).to("xla")).relu()  # small
            loss = large(hidden).square().mean()  # large
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
        """,
    )
    report = estimate(tmp_path, script)
    (step,) = [each for each in report["programs"] if each["executions"] == 2]
    assert step["name"] == "torch_script"
    flops = {line_of(tmp_path, mark): 0 for mark in ("# small", "# large")}
    for kernel in (each for each in step["kernels"] if each["flops"]):
        flops[kernel["source"]] += kernel["flops"]
    assert list(flops.values()) == [4 * 2048 * 128 * 512, 6 * 2048 * 512 * 8192]
    (finding,) = [each for each in report["findings"] if each["code"] == "recompilation"]
    assert "compiled 3 times" in finding["message"]
    assert "float32[2048,128] to float32[3072,128]" in finding["message"]


def test_running_out_of_hbm_is_an_exception_and_donation_frees_it(run, tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        os.environ["XLA_PARAMETER_WRAPPING_THREADSHOLD"] = "1"  # As for very many tensors.
        import torch, torch_xla, torch_xla.core.xla_model as xm
        x = torch.zeros(1024, 1024).to("xla")
        for _ in range(3):
            x += 1
            torch_xla.sync()
        print(x[0, 0].item(), xm.get_memory_info()["bytes_used"] >> 20)
        print(torch.compile(lambda x: x.sum(0), backend="openxla")(x)[0].item())
        try:
            large = x[0].repeat(1 << 23, 1)
            torch_xla.sync()
            large[0, 0].item()
        except RuntimeError as error:
            print("out of HBM" in str(error))
        """,
    )
    assert run(script).split() == ["3.0", "4", "3072.0", "True"]


def test_replicas_contact_nothing_beyond_loopback(tmp_path):
    script = launched(
        tmp_path,
        "dist.init_process_group('xla', init_method='xla://')",
        "dist.all_reduce(x := torch.ones(1, device='xla'))",
        "xm.master_print(x.item(), torch_xla.tpu.version(), torch_xla.runtime.get_master_ip())",
    )
    output, contacts = contacts_beyond_loopback(tmp_path, "--slice", "v5e:2x1", script)
    assert (output, contacts) == ("2.0 5 localhost\n", [])


@pytest.mark.parametrize(
    "ending", [pytest.param(signal.SIGTERM, marks=pytest.mark.thorough), signal.SIGKILL]
)
def test_replicas_listen_on_loopback_alone_and_are_not_left_behind(tmp_path, ending):
    script = launched(
        tmp_path,
        "dist.init_process_group('xla', init_method='xla://')",
        "xm.master_print(xm.mesh_reduce('up', 1, sum), flush=True)",
        "time.sleep(600)",
    )
    arguments = [*PODSIM, "run", "--slice", "v5e:2x1", script]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as command:
        assert command.stdout.readline() == b"2\n"
        family = psutil.Process(command.pid).children(recursive=True)
        with killed_afterwards(family):
            addresses = [address.ip for process in family for address in listening(process)]
            assert all(map(LOOPBACK.fullmatch, addresses)), addresses
            command.send_signal(ending)
            eventually(lambda: not any(map(is_alive, family)), seconds=10)
