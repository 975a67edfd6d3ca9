"""The indexes that this machine's own pip and npm use, as those programs tell them."""

import ast
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ak_sandbox.providers.bubblewrap import find_pip

_TIMEOUT_SECONDS = 60


@dataclass
class Index:
    """An index, with its login kept apart. `login` is `None` if it has none, and empty if it is not known."""

    url: str
    login: str | None = field(default=None, repr=False)
    packages: list[str] | None = None

    @classmethod
    def at(cls, url: str, packages: list[str] | None = None) -> "Index":
        """The index at `url`, which may have a login in it."""
        parts = urlsplit(url.strip())
        _, has_login, host = parts.netloc.rpartition("@")
        login = unquote(f"{parts.username}:{parts.password or ''}") if has_login else None
        return cls(parts._replace(netloc=host, query="", fragment="").geturl(), login, packages)


def _output(*argv: str | Path) -> str:
    try:
        # Wide, so that help text is not wrapped in the middle of an address.
        environment = os.environ | {"COLUMNS": "1000"}
        ran = subprocess.run(argv, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, env=environment)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return ran.stdout if ran.returncode == 0 else ""


def of_pip() -> list[Index]:
    """pip's extra indexes, and then its main one. Empty if there is no pip."""
    if not (found := find_pip()):
        return []
    pip = (sys.executable, "-I", found[0] / "pip" if found[0].is_file() else found[0])
    settings = dict(re.findall(r"(?m)^(\S+?)=(.*)$", _output(*pip, "config", "list")))

    def setting(key: str) -> str:
        written = (settings.get(f"{section}.{key}") for section in (":env:", "install", "global"))
        return str(ast.literal_eval(next(filter(None, written), "''")))

    main = setting("index-url") or os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    defaults = (
        []
        if main
        else re.findall(r"--index-url.*?\(default\s+(http\S+)\)", _output(*pip, "install", "--help"), re.S)
    )
    urls = [*setting("extra-index-url").split(), *([main] if main else defaults[:1])]
    return [Index.at(url) for url in dict.fromkeys(urls) if url.startswith("http")]


def of_npm() -> list[Index]:
    """npm's registries for scopes, and then its main one. Empty if there is no npm."""
    settings = json.loads(_output("npm", "config", "list", "--json") or "{}")
    scoped = [
        Index.at(url, [f"{key.removesuffix(':registry')}/*"])
        for key, url in settings.items()
        if key.endswith(":registry")
    ]
    indexes = scoped + ([Index.at(settings["registry"])] if settings.get("registry") else [])
    # npm does not show its logins.
    files = [
        Path(path) for path in (".npmrc", settings.get("userconfig"), settings.get("globalconfig")) if path
    ]
    text = "\n".join(file.read_text(errors="replace") for file in files if os.access(file, os.R_OK))
    for place, key, value in re.findall(r"(?m)^\s*(//\S+?):(_authToken|_auth|_password)\s*=\s*(\S+)", text):
        for index in indexes:
            address = "//" + index.url.partition("//")[2].rstrip("/") + "/"
            if index.login is None and address.startswith(place):
                index.login = os.path.expandvars(value.strip("\"'")) if key == "_authToken" else ""
    # npm may show an address with its password blotted out.
    for index in indexes:
        index.login = "" if (index.login or "").endswith(":***") else index.login
    return indexes
