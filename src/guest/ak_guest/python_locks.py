"""Puts source archives back in the lock files where an agent's own tool has named what was built from them.

Such a wheel exists only at the gateway, so the file would work nowhere else.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import sys
from typing import Iterator

from ak_guest.places import replace

LOCK_FILE = re.compile(
    r"/(uv|poetry|pdm|Pipfile)\.lock$|/pylock\.([^./]+\.)?toml$|(?i:requirements|constraints).*\.(txt|lock)$"
)
BUILT = r"[\w.!+]+-[\w.!+]+-0built-py3-none-any\.whl"
MAX_FOLDERS = 2000
MAX_BYTES = 16 << 20


def is_readable(entry: os.DirEntry[str]) -> bool:
    is_small_file = entry.is_file(follow_symlinks=False) and entry.stat().st_size <= MAX_BYTES
    return is_small_file and os.access(entry.path, os.R_OK)


def lock_files() -> Iterator[str]:
    """Those of the workspace, the shallowest first."""
    folders = ["."]
    for folder in itertools.islice(folders, MAX_FOLDERS):
        for entry in os.scandir(folder) if os.access(folder, os.R_OK | os.W_OK | os.X_OK) else ():
            if entry.is_dir(follow_symlinks=False):
                if not entry.name.startswith(".") and entry.name not in ("node_modules", "site-packages"):
                    folders.append(entry.path)
            elif LOCK_FILE.search(entry.path) and is_readable(entry):
                yield entry.path


def with_archive(text: str, wheel: str, archive: dict[str, str]) -> str:
    """`text`, with `archive` wherever it has `wheel` by name."""
    digest = json.dumps(archive["hash"])
    algorithm, _, value = archive["hash"].partition(":")

    def address(folder: str) -> str:
        return json.dumps(archive["url"] or folder + archive["file"], ensure_ascii=False)

    def as_sdist(found: re.Match[str]) -> str:
        """As uv and the standard (PEP 751) have it."""
        # The wheel was listed with the archive's date.
        date = "".join(re.findall(r", upload-time = [^ ,}]+", found["rest"]))
        if "hashes = " in found["rest"]:
            fields = f'{date}, hashes = {{ {algorithm} = "{value}" }}'
        else:
            fields = f", hash = {digest}{date}"
        # Wheels for other platforms stay.
        others = found.groupdict().get("before", "") + found.groupdict().get("after", "")
        wheels = f"wheels = [\n{others}]\n" if others else ""
        return f"sdist = {{ url = {address(found['folder'])}{fields} }}\n{wheels}"

    def as_table(found: re.Match[str]) -> str:
        """As pip has the standard's."""
        fields = f"name = {json.dumps(archive['file'])}\nurl = {address(found['folder'])}\n"
        return f'[packages.sdist]\n{fields}\n[packages.sdist.hashes]\n{algorithm} = "{value}"\n'

    def as_file(found: re.Match[str]) -> str:
        """As Poetry and PDM have it."""
        name = address(found["folder"]) if found["key"] == "url" else json.dumps(archive["file"])
        return f"{{{found['key']} = {name}, hash = {digest}}}"

    own = rf'"(?P<folder>[^"\n]*/|){re.escape(wheel)}"'
    lines, entry = r"(?:    \{.*\n)*", rf"\{{[^{{\n]*url = {own}(?P<rest>.*)"
    text = re.sub(rf"(?m)^wheels = \[{entry}\]\n", as_sdist, text)
    text = re.sub(
        rf"(?m)^wheels = \[\n(?P<before>{lines})    {entry}\n(?P<after>{lines})\]\n", as_sdist, text
    )
    table = rf"\[\[packages\.wheels\]\]\nname = .*\nurl = {own}\n\n\[packages\.wheels\.hashes\]\n.*\n"
    text = re.sub(table, as_table, text)
    return re.sub(rf'\{{(?P<key>file|url) = {own}, hash = "[^"\n]*"\}}', as_file, text)


def main() -> None:
    """Do what `Recipe::lock_program` says."""
    request, named = json.load(sys.stdin), set()
    for path in lock_files():
        with open(path, "rb") as file:
            before = text = os.fsdecode(file.read())
        for wheel, archive in request.get("sources", {}).items():
            text = with_archive(text, wheel, archive) if wheel in text else text
        # Pipenv's file and a requirements file have only the hash.
        for built, archive in request.get("hashes", []):
            text = text.replace(built, archive)
        if text != before:
            replace(path, os.fsencode(text), os.stat(path).st_mode & 0o777)
        if "-0built-" in text:
            named.update(re.findall(rf'["/]({BUILT})"', text))
    json.dump(sorted(named), sys.stdout)
