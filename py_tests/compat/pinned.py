"""Reads what was recorded, and says how the current build falls short of it."""

import json
from pathlib import Path
from string import Template

DATA = Path(__file__).with_name("format-1")
FORMAT_2 = DATA.with_name("format-2")


def load(name, folder=DATA, **places):
    """`places` fill in what differs from run to run, such as ${workdir}."""
    return json.loads(Template((folder / f"{name}.json").read_text()).safe_substitute(places))


def breaks(old, new, path=""):
    """Lists what `new` has lost or changed of `old`. It may add keys, and require less."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = []
        for key, value in old.items():
            if key not in new:
                found.append(f"{path}/{key} is gone")
            elif key in ("required", "abstract"):
                found += [f"{path}/{name} is now {key}" for name in new[key] if name not in value]
            elif key != "signature" or not takes_every_call(value, new[key]):
                found += breaks(value, new[key], f"{path}/{key}")
        return found
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]


def takes_every_call(old, new):
    old, new = parameters(old), parameters(new)
    kept = all(
        name in new and position in (None, new[name][0]) and default in ("", new[name][1])
        for name, (position, default) in old.items()
    )
    return kept and all(name in old or name[0] == "*" or default for name, (_, default) in new.items())


def parameters(signature):
    """Maps each name to its position, if it has one, and its default. A positional-only name is its position."""
    found, is_positional = {}, True
    by_position, _, by_name = signature[1:-1].rpartition(", /")
    unnamed = by_position.split(", ") if by_position else []
    for position, parameter in enumerate(filter(None, unnamed + by_name.split(", "))):
        name, _, default = parameter.partition("=")
        is_positional = is_positional and name[0] != "*"
        if name != "*":
            key = str(position) if position < len(unnamed) else "*" * name.count("*") or name
            found[key] = (position if is_positional else None, default)
    return found


def shape(value):
    """A JSON document's fields and their types, without the wording. A list stands for its first object."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"[0]": shape(value[0])}
    return "number" if type(value) in (int, float) else type(value).__name__
