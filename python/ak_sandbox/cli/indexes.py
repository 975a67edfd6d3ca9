"""The indexes that this machine's own pip, npm and conda use, as those programs tell them."""

import ast
import base64
import contextlib
import http.client
import json
import netrc
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ak_sandbox.providers.bubblewrap import find_pip

_TIMEOUT_SECONDS = 60
_PROBE_SECONDS = 10


@dataclass
class Index:
    """An index, with its login kept apart. `login` is `None` if it has none, and empty if it is not known."""

    url: str
    login: str | None = field(default=None, repr=False)
    packages: list[str] | None = None
    # Whether its path or its query may be a secret.
    has_token: bool = False
    # The public index that it stands in for, whose address projects' lock files have.
    mirror_of: str | None = None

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


def _output(*argv: str | Path, **variables: str) -> str:
    try:
        # Wide, so that help text is not wrapped in the middle of an address.
        environment = os.environ | {"COLUMNS": "1000"} | variables
        ran = subprocess.run(argv, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, env=environment)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return ran.stdout if ran.returncode == 0 else ""


def of_pip() -> list[Index]:
    """pip's indexes, with the private ones first, since the first that has a name serves it. Empty if there is no pip."""
    if not (found := find_pip()):
        return []
    pip = (sys.executable, "-I", found[0] / "pip" if found[0].is_file() else found[0])
    settings = dict(re.findall(r"(?m)^(\S+?)=(.*)$", _output(*pip, "config", "list")))

    def setting(key: str) -> str:
        written = (settings.get(f"{section}.{key}") for section in (":env:", "install", "global"))
        return str(ast.literal_eval(next(filter(None, written), "''")))

    main = setting("index-url") or os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    # With no settings, the help shows the index that pip was built with.
    usage = _output(*pip, "--isolated", "install", "--help", PIP_CONFIG_FILE=os.devnull)
    defaults = re.findall(r"--index-url.*?\(default\s+(http\S+)\)", usage, re.S)[:1]
    urls = [*([main] if main else defaults), *setting("extra-index-url").split()]
    indexes = [Index.at(url) for url in dict.fromkeys(urls) if url.startswith("http")]
    public_hosts = {urlsplit(url).hostname for url in defaults}
    if len(indexes) > 1:
        indexes.sort(key=lambda index: urlsplit(index.url).hostname in public_hosts or _has_pip(index))
    _stand_in(indexes, defaults[0] if defaults else None)
    return indexes


def _stand_in(indexes: list[Index], public: str | None) -> None:
    """Have the last of `indexes`, which may have any name, answer for the `public` one, unless that is among them."""
    is_listed = any(index.url.rstrip("/") == (public or "").rstrip("/") for index in indexes)
    if indexes and not indexes[-1].packages and not is_listed:
        indexes[-1].mirror_of = public


def _has_pip(index: Index) -> bool:
    """Whether an index has pip itself, as the public one and its mirrors do."""
    request = urllib.request.Request(index.url.rstrip("/") + "/pip/")
    if index.login:
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(index.login.encode()).decode()}"
        )
    try:
        with urllib.request.urlopen(request, timeout=_PROBE_SECONDS):
            return True
    except (OSError, ValueError, http.client.HTTPException):
        return False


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
    # With no settings, npm shows the registry that it was built with.
    unset = (f"--userconfig={os.devnull}", f"--globalconfig={os.devnull}/none", "--global")
    built_in = _output(
        "env", "-i", f"PATH={os.environ.get('PATH', '')}", "npm", "config", "get", "registry", *unset
    )
    _stand_in(indexes, built_in.strip() or None)
    for place, key, value in re.findall(r"(?m)^\s*(//\S+?):(_authToken|_auth|_password)\s*=\s*(\S+)", text):
        for index in indexes:
            address = "//" + index.url.partition("//")[2].rstrip("/") + "/"
            if index.login is None and address.startswith(place):
                index.login = os.path.expandvars(value.strip("\"'")) if key == "_authToken" else ""
    return indexes


def of_conda() -> list[Index]:
    """The channels of micromamba, mamba or conda, in their order. Empty unless its settings say which to use."""
    tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if tool is None:
        return []
    settings = _output(tool, "config", "--show-sources" if tool == "conda" else "list", "--json")
    if not re.search(r'"(\w*channels|channel_alias)":', settings):
        return []
    listed = json.loads(_output(tool, "info", "--json") or "{}").get("channels", ())
    # Each is listed once for each platform. Anaconda's own have terms of use that the operator must choose to accept.
    urls = dict.fromkeys(url.rstrip("/").rpartition("/")[0] for url in listed)
    found = [
        Index.at(url)
        for url in urls
        if url.startswith("http") and not re.search(r"/pkgs/(main|r|msys2)$", url)
    ]
    for index in found:
        # The tool hides passwords and tokens.
        index.login = "" if index.login and index.login.endswith("*") else index.login
        index.has_token |= "/t/" in index.url
    return found
