"""Compiled programs on disk."""

import asyncio
import os
import stat

import pytest

from pod_controller.compiler import cache
from pod_controller.compiler.process import Compiler
from pod_proto.compiler_pb2 import Compiled, CompileRequest


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "programs"


def is_compiled_afresh(folder, module=b"a", *, is_ieee=False, **request):
    """By a new pod's compiler, whose process is left out."""
    compiler, seen = Compiler(folder / "log", cache.Cache(folder), is_ieee=is_ieee), []

    async def compile_(request):
        seen.append(request)
        return Compiled(program=request.module)

    compiler._compile = compile_
    assert asyncio.run(compiler.compile(CompileRequest(module=module, **request))).program == module
    return bool(seen)


def test_a_program_is_compiled_again_only_if_something_differs(folder, monkeypatch):
    assert is_compiled_afresh(folder)
    assert not is_compiled_afresh(folder)
    assert is_compiled_afresh(folder, b"b")
    assert is_compiled_afresh(folder, slice="another")
    assert is_compiled_afresh(folder, flags={"xla_tpu_scoped_vmem_limit_kib": "1"})
    assert is_compiled_afresh(folder, is_ieee=True)
    monkeypatch.setattr(cache, "_release", lambda: b"the next")
    assert is_compiled_afresh(folder)


def test_only_its_owner_can_read_it(folder):
    is_compiled_afresh(folder)
    assert [stat.S_IMODE(x.stat().st_mode) for x in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"z"])
def test_a_damaged_entry_is_replaced(folder, damage):
    is_compiled_afresh(folder)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert is_compiled_afresh(folder)
    assert not is_compiled_afresh(folder)


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("A file is in the way.")
    assert is_compiled_afresh(folder)
    assert is_compiled_afresh(folder)


def test_the_least_recent_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    first, second, third = (bytes([n]) * 1000 for n in range(3))
    for module in (first, second):
        is_compiled_afresh(folder, module)
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    assert not is_compiled_afresh(folder, first)
    assert is_compiled_afresh(folder, third)
    assert not is_compiled_afresh(folder, first)
    assert is_compiled_afresh(folder, second)


def test_it_knows_when_podsim_has_changed_under_it(folder, monkeypatch):
    running = cache.Cache(folder)
    assert not running.is_outdated()
    monkeypatch.setattr(cache, "_release", lambda: b"the next")
    assert running.is_outdated()
