"""Clean environments that have our wheel."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lab.servers import unavailable

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def installed_wheel():
    """The wheel that this environment was installed from, so never another checkout's or an older one."""
    origin = importlib.metadata.distribution("ak-sandbox").read_text("direct_url.json") or '{"url": ""}'
    path = Path(unquote(urlsplit(json.loads(origin)["url"]).path))
    return path if path.is_file() else unavailable("the installed wheel's file is not there; run make test")


def environment(path, version, *requirements):
    found = subprocess.run([ROOT / "scripts/find-python", version], capture_output=True, text=True)
    if found.returncode != 0:
        unavailable(found.stderr)
    subprocess.run([UV, "venv", "--quiet", "--python", found.stdout.strip(), path], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--python", path, *requirements], check=True)
    return path / "bin/python"
