"""Shared memory: what is on loan never changes, and what is not is used again or given back."""

import os

import numpy as np
import pytest

from chip_worker.network import arena as arenas
from chip_worker.network.arena import LEAST_BYTES, Arena, Window

BYTE = np.dtype(np.uint8)


def filled(arena, size, value):
    array = arena.empty(size, BYTE)
    array[:] = value
    return array


def test_arrays_and_loans_never_overlap_and_all_memory_comes_back():
    arena, random, alive = Arena(), np.random.default_rng(0), []
    window = Window(arena.invitation)
    for turn in range(600):
        size, value = int(random.integers(LEAST_BYTES, 5 * LEAST_BYTES)), turn % 255 + 1
        array = filled(arena, size, value) if turn % 3 else np.full(size, value, BYTE)
        if turn % 2:
            array = np.asarray(window.borrow(arena.lend(array.data, "reader"), size))
        alive.append((array, value))
        while len(alive) > random.integers(30):
            array, value = alive.pop(random.integers(len(alive)))
            assert (array == value).all()
        if turn % 100 == 0:
            arena.trim()
    assert arena.held_bytes() < 30 * 5 * LEAST_BYTES
    del alive, array
    arena.trim()
    assert arena.held_bytes() <= 64 << 10


def test_its_own_arrays_are_lent_without_a_copy_and_cannot_be_written():
    arena = Arena()
    array = filled(arena, 2 * LEAST_BYTES, 1)
    seen = Window(arena.invitation).borrow(arena.lend(array[8:].data, "reader"), LEAST_BYTES)
    array[8] = 2
    assert list(seen[:2]) == [2, 1]
    assert seen.readonly


def test_a_dead_readers_loans_are_written_off():
    arena = Arena()
    for reader in ("dead", "alive"):
        arena.lend(bytes(1 << 20), reader)
    arena.write_off("dead")
    arena.trim()
    assert arena.held_bytes() >> 20 == 1


def test_a_full_arena_lends_nothing_and_still_gives_arrays(monkeypatch):
    monkeypatch.setattr(arenas, "RAM_BYTES", 1 << 20)
    arena = Arena()
    assert arena.lend(filled(arena, 2 << 20, 1).data, "reader") is None


def test_an_invitation_from_another_host_opens_nothing(tmp_path):
    name = Arena().invitation.split()[-1]
    with (tmp_path / "unrelated").open("wb") as file, pytest.raises(FileNotFoundError):
        Window(f"{os.getpid()} {file.fileno()} {name}")
