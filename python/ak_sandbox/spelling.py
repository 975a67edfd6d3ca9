"""Config as people write it: other spellings that work, and mistakes that would be ignored."""

import difflib
import json
import shlex
from collections.abc import Callable, Iterable
from typing import Any

_ECOSYSTEMS = {
    "python": "python",
    "pip": "python",
    "pypi": "python",
    "node": "node",
    "npm": "node",
    "nodejs": "node",
}
_LANGUAGES = {name: name for name in ("python", "node", "bash")}


def decode_json(value: Any) -> Any:
    """Older pydantic-settings leaves lists and maps in `AK_*` variables as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return json.loads(value)
    return value


def ecosystem(name: Any) -> Any:
    """`Python` and `npm` are taken for `python` and `node`."""
    return _ECOSYSTEMS.get(name.lower(), name) if isinstance(name, str) else name


def language(name: Any) -> Any:
    """`Python` is taken for `python`."""
    return _LANGUAGES.get(name.lower(), name) if isinstance(name, str) else name


def names(spell: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Reads a list of names, or a string of them."""

    def read(value: Any) -> Any:
        value = decode_json(value)
        value = value.replace(",", " ").split() if isinstance(value, str) else value
        return [spell(name) for name in value] if isinstance(value, list) else value

    return read


def keys(spell: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Reads a map whose keys are names."""

    def read(value: Any) -> Any:
        value = decode_json(value)
        if not isinstance(value, dict):
            return value
        respelt = {spell(name): entry for name, entry in value.items()}
        if len(respelt) < len(value):
            raise ValueError(f"two of {list(value)} mean the same; merge them")
        return respelt

    return read


def entries(value: Any) -> Any:
    """A single string is a list of one. It is not split, since a version range has commas."""
    value = decode_json(value)
    return [value] if isinstance(value, str) else value


def argv(value: Any) -> Any:
    """A string is split as a shell would split it."""
    value = decode_json(value)
    if isinstance(value, str):
        return shlex.split(value)
    if (
        isinstance(value, list)
        and value
        and isinstance(value[0], str)
        and " " in value[0].strip()
        and "/" not in value[0]
    ):
        raise ValueError("the program and its arguments are separate entries, as in [pip, install]")
    return value


def unknown_keys(block: Any, known: Iterable[str]) -> list[str]:
    """A sentence for each key of `block` that is not `known`, with the nearest that is."""
    known = list(known)
    problems = []
    for key in block if isinstance(block, dict) else ():
        if key not in known:
            nearest = difflib.get_close_matches(str(key).lower(), known, n=1)
            hint = f"did you mean '{nearest[0]}'?" if nearest else f"the keys are {', '.join(known)}"
            problems.append(f"unknown key {key!r}; {hint}")
    return problems
