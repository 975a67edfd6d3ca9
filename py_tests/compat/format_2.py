"""The deployment in which format 2 was made, and the names that it gave to the cache's records.

A record's name is a hash of facts about the machine, so it cannot be pinned. Its recipe is here instead, and
record.py has checked that recipe against the release.
"""

import base64
import hashlib
import json

from lab.backends import docker_cli
from lab.projects import SEALED

PLATFORM = """
import json, os, platform, sys
print(json.dumps({"abi_tag": "cp%d%d" % sys.version_info[:2], "glibc": os.confstr("CS_GNU_LIBC_VERSION").split()[1],
    "platform_machine": platform.machine(), "python_full_version": platform.python_version()}))
"""


def profile(backend, upstream, cache, install=None, **block):
    block |= {"package_registries": {"python": f"{upstream.url}/simple/"}, "package_cache_dir": str(cache)}
    policy = SEALED | {"package_install": {"timeout": 120} | (install or {})}
    return backend.profile(policy, **block) | {"idle_timeout": 100 * 365 * 24 * 3600}


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def file_name(prefix, key):
    return prefix + hashlib.sha256(key.encode()).hexdigest()


def record_names(listing, image):
    """The file of each record that installing lab-source and lab-big leaves."""
    image_id = docker_cli("image", "inspect", "--format", "{{.Id}}", image)
    target = json.loads(docker_cli("run", "--rm", "--network=none", image, "python", "-c", PLATFORM))
    source, wheel = (f"sha256:{listing[name][0]['hashes']['sha256']}" for name in ("lab-source", "lab-big"))
    build = compact(["python", "lab-source", "1.0", source, image_id, target])
    keys = {
        "tools of the build": build,
        "built wheel": compact([build, [], []]),
        "bytecode": compact(["compiled-1", wheel, f'("{image_id}", ["python", "-I", "-S", "-c"], None)']),
    }
    return {role: file_name("build-1-", key) for role, key in keys.items()}


def pack(folder, pattern="**/*"):
    """The files below `folder`, by their relative paths."""
    files = sorted(path for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): base64.b64encode(path.read_bytes()).decode() for path in files}


def unpack(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(base64.b64decode(content))
