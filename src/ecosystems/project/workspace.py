"""Sends the worker the files and folders of a project that it asks for.

It runs with -I -S on Python 3.8 or later, in the workspace.
"""

import base64
import fnmatch
import itertools
import json
import os
import re
import sys

ROOT = os.getcwd()
MAX_DEPTH = 16


def fetch(path, most):
    """What is at `path`, and the bytes of a file if `most` is not 0."""
    real = os.path.realpath(path)
    if os.path.commonpath([ROOT, real]) != ROOT:
        return "outside", b""
    if not os.path.exists(real):
        return "absent", b""
    if not os.path.isfile(real):
        return "folder" if os.path.isdir(real) else "unreadable", b""
    if not most:
        return "file", b""
    try:
        with open(real, "rb") as file:
            content = file.read(most + 1)
    except OSError:
        return "unreadable", b""
    return ("file", content) if len(content) <= most else ("too_large", b"")


def children(folder):
    try:
        names = [entry.name for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
    return sorted(name for name in names if name != "node_modules" and not name.startswith("."))


def alternatives(part):
    found = re.search(r"\{([^{}]*)\}", part)
    if not found:
        return [part]
    return [part[: found.start()] + one + part[found.end() :] for one in found[1].split(",")]


def matches(folder, parts, depth=0):
    if not parts:
        yield os.path.normpath(folder)
    elif not re.search(r"[*?\[{]", parts[0]):
        yield from matches(os.path.join(folder, parts[0]), parts[1:], depth)
    elif depth < MAX_DEPTH:
        is_deep = parts[0] == "**"
        if is_deep:
            yield from matches(folder, parts[1:], depth + 1)
        for name in children(folder):
            if any(fnmatch.fnmatchcase(name, one) for one in alternatives(parts[0])):
                yield from matches(os.path.join(folder, name), parts if is_deep else parts[1:], depth + 1)


def folders(glob, most):
    found = matches(glob["base"] or ".", glob["pattern"].split("/"))
    return list(itertools.islice((one for one in found if os.path.isfile(f"{one}/{glob['manifest']}")), most))


def main():
    request = json.load(sys.stdin)
    fetched = itertools.starmap(fetch, request["paths"])
    answer = {
        "root": ROOT,
        "paths": [[kind, base64.b64encode(content).decode()] for kind, content in fetched],
        "globs": [folders(glob, request["most"]) for glob in request["globs"]],
    }
    sys.stdout.write(json.dumps(answer))


main()
