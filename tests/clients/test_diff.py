"""`podsim diff`, on reports of scripts in different folders."""

import json

import pytest

from helpers import podsim_command, write_script

SCRIPT = """{top}
import jax, jax.numpy as jnp

@jax.jit
def step(x, w):
    y = jnp.tanh(x @ w)
    z = {change}
    return jnp.sort(z @ w, 0)

step(jnp.ones((4096, 4096)), jnp.ones((4096, 4096)))
"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    def report(top, change):
        folder = tmp_path_factory.mktemp("checkout")
        script = write_script(folder, SCRIPT.format(top=top, change=change), "train.py")
        podsim_command("estimate", "--slice", "v5e-1", "--report", folder / "r.json", script)
        return folder / "r.json"

    return report("", "y"), report("# More.\n", "y"), report("# More.\n", "jnp.tile(y, (2, 1)) @ w")


def test_the_same_program_in_another_checkout_and_on_other_lines_is_unchanged(reports):
    result = podsim_command("diff", *reports[:2], "--max-slowdown", 0, "--max-memory-growth", 0)
    assert (result.returncode, "->" in result.stdout) == (0, False), result.stdout


def test_a_change_is_given_by_its_line_and_is_held_to_the_limits(reports):
    old, _, new = reports
    result = podsim_command("diff", old, new)
    assert result.returncode == 0
    assert any(" 0 " in x and "train.py:8" in x for x in result.stdout.splitlines()), result.stdout
    assert "train.py:7" not in result.stdout.split("memory")[0]
    for option in ("--max-slowdown", "--max-memory-growth"):
        assert podsim_command("diff", old, new, option, 1000).returncode == 0
        assert podsim_command("diff", new, old, option, 0).returncode == 0
        result = podsim_command("diff", old, new, option, 5)
        assert (result.returncode, f"past {option} 5" in result.stderr) == (3, True)


def test_a_renamed_file_is_followed_and_a_new_program_must_fit(reports, tmp_path):
    (new := tmp_path / "r.json").write_text(reports[1].read_text().replace("train.py", "main.py"))
    assert "->" not in podsim_command("diff", reports[0], new).stdout
    new.write_text(
        new.read_text().replace("jit_step", "other").replace('"fits": true', '"fits": false', 1)
    )
    result = podsim_command("diff", reports[0], new, "--max-slowdown", 5)
    assert (result.returncode, "other does not fit" in result.stderr) == (3, True)


def test_a_step_under_a_new_name_is_still_held_to_the_limit(reports, tmp_path):
    renamed = tmp_path / "r.json"
    renamed.write_text(reports[2].read_text().replace("jit_step", "jit_other"), "utf-16")
    result = podsim_command("diff", reports[0], renamed, "--max-slowdown", 5)
    assert (result.returncode, "jit_other is new" in result.stdout) == (3, True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("<html>", "not a report in JSON"),
        ("[]", "it is not a dict"),
        ("{}", "no programs"),
        (json.dumps({"programs": [{"seconds": "1"}]}), "programs[0].seconds is not a number"),
        ('{"programs": [{"seconds": NaN}]}', "programs[0].seconds is not a number"),
    ],
)
def test_what_is_not_a_report_passes_no_gate(reports, tmp_path, text, complaint):
    (tmp_path / "r.json").write_text(text)
    result = podsim_command("diff", reports[0], tmp_path / "r.json")
    assert (result.returncode, complaint in result.stderr) == (2, True), result.stderr


def test_a_summary_shows_the_program_that_ran_most_often(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, jax.numpy as jnp
        for side in range(4096, 4102):
            jax.jit(lambda: jnp.ones((side, side)) @ jnp.eye(side))()

        def decode(x):
            return x @ x
        for _ in range(3):
            jax.jit(decode)(jnp.ones((8, 8)))
        """,
    )
    assert (
        "jit_decode, 3 executions" in podsim_command("estimate", "--slice", "v5e-1", script).stderr
    )
