"""An install's temporary folder, and the project's files that it must leave as they were."""

from __future__ import annotations

import filecmp
import os
import shutil

from ak_guest.places import OWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def temporary_folder(request: dict[str, Any]) -> str:
    return f"{OWN}/{request['temporary']}"


def set_up(request: dict[str, Any]) -> None:
    folder = temporary_folder(request)
    os.makedirs(f"{folder}/tmp", exist_ok=True)
    for name, text in request["files"]:
        with open(f"{folder}/{name}", "w", encoding="utf-8") as file:
            file.write(text)
    for number, path in enumerate(request["kept_files"]):
        if os.path.isfile(path):
            shutil.copy2(path, f"{folder}/kept-{number}")
        elif not os.path.lexists(path):
            os.mkdir(f"{folder}/absent-{number}")


def put_back(request: dict[str, Any]) -> None:
    folder = temporary_folder(request)
    for number, path in enumerate(request["kept_files"]):
        copy = f"{folder}/kept-{number}"
        if os.path.isfile(copy) and not (os.path.isfile(path) and filecmp.cmp(copy, path, shallow=False)):
            shutil.copy2(copy, path)
        elif os.path.isdir(f"{folder}/absent-{number}") and os.path.isfile(path):
            os.unlink(path)
    shutil.rmtree(folder, ignore_errors=True)
