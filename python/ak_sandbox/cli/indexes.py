"""The indexes that this machine's own pip and npm use, as those programs tell them."""

import ast
import contextlib
import json
import netrc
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
    # Whether its path or its query may be a secret.
    has_token: bool = False

    @classmethod
    def at(cls, url: str, packages: list[str] | None = None) -> "Index":
        """The index at `url`, which may have a login in it."""
        parts = urlsplit(url.strip())
        _, has_login, host = parts.netloc.rpartition("@")
        login = unquote(f"{parts.username}:{parts.password or ''}") if has_login else None
        # pip also takes logins from ~/.netrc.
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if login is None and (known := netrc.netrc().hosts.get(parts.hostname or "")):
                login = f"{known[0]}:{known[2]}"
        has_token = bool(parts.query or re.search(r"/(?=\w*\d)(?=\w*[A-Za-z])\w{16,}(/|$)", parts.path))
        return cls(parts._replace(netloc=host, query="", fragment="").geturl(), login, packages, has_token)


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
    # npm does not show its logins, or an address that has one.
    places = (settings.get("globalconfig"), settings.get("userconfig"), ".npmrc") if settings else ()
    text = "\n".join(
        Path(place).read_text(errors="replace") for place in places if place and os.access(place, os.R_OK)
    )
    written = dict(re.findall(r"(?m)^\s*((?:@[^:\s]+:)?registry)\s*=\s*[\"']?([^\s\"']+)", text))
    if settings and (url := os.environ.get("npm_config_registry", os.environ.get("NPM_CONFIG_REGISTRY"))):  # noqa: SIM112
        written["registry"] = url
    shown = {
        key: url
        for key, url in settings.items()
        if key.endswith("registry") and isinstance(url, str) and ":***@" not in url
    }
    urls = {key: os.path.expandvars(url) for key, url in written.items()} | shown
    indexes = [
        Index.at(url, [f"{key.removesuffix(':registry')}/*"])
        for key, url in urls.items()
        if key.startswith("@")
    ]
    indexes += [Index.at(urls["registry"])] if "registry" in urls else []
    for place, key, value in re.findall(r"(?m)^\s*(//\S+?):(_authToken|_auth|_password)\s*=\s*(\S+)", text):
        for index in indexes:
            address = "//" + index.url.partition("//")[2].rstrip("/") + "/"
            if index.login is None and address.startswith(place):
                index.login = os.path.expandvars(value.strip("\"'")) if key == "_authToken" else ""
    return indexes
