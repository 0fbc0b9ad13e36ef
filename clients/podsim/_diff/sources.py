"""Finds an old report's source lines in a new one, though files have moved and lines shifted."""

import collections
import difflib
import itertools
import re
from collections.abc import Mapping

# What each source has: its rows' names, and their figures.
Contents = Mapping[str, tuple[tuple[str, ...], tuple[float, ...]]]

_LINE = re.compile(r"(.+):(\d{1,9})")


def renames(old: Contents, new: Contents) -> dict[str, str]:
    """The new name of each old source that has one."""
    before, after = _by_file(old), _by_file(new)
    found: dict[str, str] = {}
    for file, other in _same_files(list(before), list(after)).items():
        found |= _align(before[file], after[other], old, new, exactly=True)
    # A line that is gone must not pass for the one that now has its number.
    taken = set(found.values())
    return {source: f"{source} (old)" for source in old if source in taken} | found


def _by_file(contents: Contents) -> dict[str, list[str]]:
    files = collections.defaultdict(list)
    for match in sorted(filter(None, map(_LINE.fullmatch, contents)), key=lambda x: int(x[2])):
        files[match[1]].append(match[0])
    return files


def _same_files(old: list[str], new: list[str]) -> dict[str, str]:
    """Those whose paths end alike, the most alike first."""

    def ending(first: str, second: str) -> int:
        parts = zip(first.split("/")[::-1], second.split("/")[::-1], strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], parts)))

    found: dict[str, str] = {}
    for length, first, second in sorted(
        ((ending(x, y), x, y) for x in old for y in new), reverse=True
    ):
        if length and first not in found and second not in found.values():
            found[first] = second
    gone, added = set(old) - found.keys(), set(new) - set(found.values())
    if len(gone) == len(added) == 1:  # It was renamed.
        found[gone.pop()] = added.pop()
    return found


def _align(
    ours: list[str], theirs: list[str], old: Contents, new: Contents, *, exactly: bool
) -> dict[str, str]:
    """First by lines that are just as they were, then by their names, and then by their order."""
    before = [old[source] if exactly else old[source][0] for source in ours]
    after = [new[source] if exactly else new[source][0] for source in theirs]
    found: dict[str, str] = {}
    for change, a, b, c, d in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        if change == "replace" and exactly:
            found |= _align(ours[a:b], theirs[c:d], old, new, exactly=False)
        elif b - a == d - c:
            found |= zip(ours[a:b], theirs[c:d], strict=True)
    return found
