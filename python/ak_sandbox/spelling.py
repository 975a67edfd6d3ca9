"""Config as people write it: other spellings that work, and mistakes that would be ignored."""

import difflib
import json
import os
import shlex
from collections.abc import Callable, Iterable

from dotenv import dotenv_values

from ak_sandbox import _native


def decode_json(value: object) -> object:
    """Older pydantic-settings leaves lists and maps in `AK_*` variables as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return json.loads(value)
    return value


def ecosystem[Name](name: Name) -> Name | str:
    """`Python` and `npm` are taken for `python` and `node`."""
    return _native.canonical_ecosystem(name) or name


def language[Name](name: Name) -> Name | str:
    """`Python` is taken for `python`. Other names are kept, since a config may define `javascript`."""
    is_built_in = isinstance(name, str) and name.lower() in (*_native.ECOSYSTEMS, "bash")
    return str(name).lower() if is_built_in else name


def names(spell: Callable[[object], object]) -> Callable[[object], object]:
    """Reads a list of names, or a string of them."""

    def read(value: object) -> object:
        value = decode_json(value)
        value = value.replace(",", " ").split() if isinstance(value, str) else value
        return [spell(name) for name in value] if isinstance(value, list) else value

    return read


def keys(spell: Callable[[object], object]) -> Callable[[object], object]:
    """Reads a map whose keys are names."""

    def read(value: object) -> object:
        value = decode_json(value)
        if not isinstance(value, dict):
            return value
        respelt = {spell(name): entry for name, entry in value.items()}
        if len(respelt) < len(value):
            raise ValueError(f"two of {list(value)} mean the same; merge them")
        return respelt

    return read


def secret_names(value: object) -> object:
    """A key that an `AK_` variable gives arrives in lower case, and a secret's name is a variable's, whose case matters."""
    if not isinstance(value := decode_json(value), dict) or not any(str(name).islower() for name in value):
        return value
    given = [
        f"{name.upper()}__" for name in dotenv_values(".env") | os.environ if name.upper().startswith("AK_")
    ]
    respelt: dict[object, object] = {}
    # Those of variables come last, so that they win.
    for written, entry in sorted(value.items(), key=lambda item: str(item[0]).islower()):
        is_of_a_variable = str(written).islower() and any(
            f"__SECRETS__{written.upper()}__" in name for name in given
        )
        name = written.upper() if is_of_a_variable else written
        earlier, block = respelt.get(name), decode_json(entry)
        respelt[name] = earlier | block if isinstance(earlier, dict) and isinstance(block, dict) else block
    return respelt


def entries(value: object) -> object:
    """A single string is a list of one. It is not split, since a version range has commas."""
    value = decode_json(value)
    return [value] if isinstance(value, str) else value


def flag_or_argv(value: object) -> object:
    """A string that does not spell true or false is a command line."""
    return argv(value) if isinstance(choice(value), list) else value


def choice(value: object) -> object:
    """A string that does not spell true or false is a list of one."""
    is_flag = isinstance(value, str) and value.lower() in (
        "true",
        "false",
        "yes",
        "no",
        "on",
        "off",
        "1",
        "0",
    )
    return value if is_flag else entries(value)


def variable(value: object) -> object:
    """YAML reads `1` and `true` as a number and a boolean, which a variable holds as they were written."""
    return json.dumps(value) if isinstance(value, int | float) else value


def argv(value: object) -> object:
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


def suggest(written: object, known: list[str], kind: str) -> str:
    """Name the nearest of `known`, or all of them if none is near."""
    nearest = difflib.get_close_matches(str(written).lower(), known, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"the {kind} are {', '.join(known)}"


def unknown_keys(block: object, known: Iterable[str]) -> list[str]:
    """A sentence for each key of `block` that is not `known`, with the nearest that is."""
    known = list(known)
    problems = []
    for key in block if isinstance(block, dict) else ():
        if key not in known:
            problems.append(f"unknown key {key!r}; {suggest(key, known, 'keys')}")
    return problems


def known_keys(block: object, known: Iterable[str]) -> object:
    """`block`, decoded. Raise `ValueError` if it has a key that is not `known`."""
    block = decode_json(block)
    if problems := unknown_keys(block, known):
        raise ValueError(" ".join(problems))
    return block
