"""The config as it was written, which has what loading it loses: lines, variables, repeated keys and bare keys."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from dotenv import dotenv_values

type KeyPath = tuple[str | int, ...]

_MERGE_TAG = "tag:yaml.org,2002:merge"


class Mistake(NamedTuple):
    """A key of the config that would have no effect. One that `is_stale` was not meant to restrict anything."""

    path: tuple[Any, ...]
    problem: str
    is_stale: bool = False


class Source:
    """One config file. It is read only if it is asked about, so an application with no sandbox pays nothing."""

    def __init__(self, file: Path | None) -> None:
        self._file = file

    @functools.cached_property
    def _root(self) -> yaml.Node | None:
        if self._file is None or not self._file.is_file():
            return None
        root: yaml.Node | None = yaml.compose(self._file.read_text("utf-8"), yaml.SafeLoader)
        return root

    @functools.cached_property
    def variables(self) -> list[str]:
        """The names of the host's variables that have a value, from the environment and from `.env`."""
        given = {} if self._file is None else dotenv_values(".env") | os.environ
        return [name.upper() for name, value in given.items() if value and name.upper().startswith("AK_")]

    def is_overridden(self, path: KeyPath) -> bool:
        """Whether a variable takes the place of what the file has, or would give by default, for this key."""
        return _variable(path) in self.variables

    def _follow(self, path: KeyPath) -> list[tuple[yaml.Node, yaml.Node]]:
        """The key and the value of each part of `path` that the file has."""
        node, found = self._root, []
        for part in path:
            if entry := _entries(node).get(str(part)):
                found.append(entry)
                node = entry[1]
            elif not isinstance(part, str) or part not in ("entry", "list"):  # The tags of a union.
                break
        return found

    def is_written(self, path: KeyPath) -> bool:
        """Whether the file has this key."""
        return len(self._follow(path)) == len(path)

    def is_bare(self, path: KeyPath) -> bool:
        """Whether the file has this key with nothing after it."""
        return self.is_written(path) and self._follow(path)[-1][1].value == ""

    def place(self, path: KeyPath, message: str = "") -> str | None:
        """Where `path` was written. If it is a block, this is the key in it that `message` names first."""
        wanted, found = _variable(path), self._follow(path)
        for variable in self.variables:
            # A variable may hold the whole block as JSON, or be the only mention of a key that is below `path`.
            is_related = wanted.startswith(f"{variable}__") or variable.startswith(f"{wanted}__")
            if variable == wanted or (is_related and len(found) < len(path)):
                return f"variable {variable}"
        if not found:
            return None
        below = {name: key for name, key in reversed(list(_keys_below(found[-1][1], set())))}
        named = [below[word] for word in re.findall(r"\w+", message) if word in below]
        # A dotted name goes from the outside in.
        leading = re.match(r"[\w.]*", message)
        dotted = [below[word] for word in (leading[0] if leading else "").split(".") if word in below]
        key = (dotted[-1:] or named or [found[-1][0]])[0]
        return f"{self._file}, line {key.start_mark.line + 1}"

    def repeats(self) -> Iterator[tuple[KeyPath, int, int]]:
        """Each key of `sandbox` that a block has twice, with both its lines."""
        for path, first, second in _repeats(self._root, (), set()):
            if path[0] == "sandbox":
                yield path, first, second

    def beside_sandbox(self) -> Iterator[tuple[str, set[str], int]]:
        """The file's other top-level keys, each with the keys below it and its line. One that `sandbox` reuses is left out."""
        entries = _entries(self._root)
        reused = set(map(id, _nodes_below(entries["sandbox"][1], set()))) if "sandbox" in entries else set()
        for name, (key, value) in entries.items():
            if reused.isdisjoint(map(id, _nodes_below(value, set()))):
                yield name, {below for below, _ in _keys_below(value, set())}, key.start_mark.line + 1


def _variable(path: KeyPath) -> str:
    return "AK_" + "__".join(map(str, path)).upper()


def _nodes_below(node: yaml.Node, seen: set[int]) -> Iterator[yaml.Node]:
    if id(node) not in seen:
        seen.add(id(node))
        yield node
        for _, value in _entries(node).values():
            yield from _nodes_below(value, seen)


def _entries(node: yaml.Node | None) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """The keys and values of a block, with those that it merges in, or the items of a list."""
    if isinstance(node, yaml.SequenceNode):
        return {str(index): (item, item) for index, item in enumerate(node.value)}
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    own = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.tag != _MERGE_TAG:
            own[str(key.value)] = (key, value)
            continue
        for block in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
            merged |= _entries(block) if block is not node else {}
    return merged | own


def _keys_below(node: yaml.Node, seen: set[int]) -> Iterator[tuple[str, yaml.Node]]:
    if id(node) not in seen:
        seen.add(id(node))
        for name, (key, value) in _entries(node).items():
            if isinstance(node, yaml.MappingNode):
                yield name, key
            yield from _keys_below(value, seen)


def _repeats(node: yaml.Node | None, path: KeyPath, seen: set[int]) -> Iterator[tuple[KeyPath, int, int]]:
    if id(node) in seen or (path and path[0] != "sandbox"):
        return
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _repeats(item, (*path, index), seen)
    lines: dict[str, int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            yield (*path, name), lines[name], line
        lines[name] = line
        yield from _repeats(value, path if key.tag == _MERGE_TAG else (*path, name), seen)
