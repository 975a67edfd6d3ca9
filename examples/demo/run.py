"""Fits config.yaml to this machine, and runs the application with it."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from ak_sandbox.cli import indexes
from ak_sandbox.cli.init import entries, try_bubblewrap
from ak_sandbox.errors import SandboxError

here = Path(__file__).parent
config, arguments = yaml.safe_load((here / "config.yaml").read_text()), []
profile = config["sandbox"]["profiles"]["default"]
profile["bubblewrap"]["package_registries"]["python"] = entries("python", indexes.of_pip(), [])
try:
    asyncio.run(try_bubblewrap())
    print("The sandbox is bubblewrap's, with no network.\n", flush=True)
except SandboxError as error:
    print(f"{error}\nSo the demo runs on the local provider, which isolates NOTHING.\n", flush=True)
    profile |= {"type": "local_subprocess", "local_subprocess": profile.pop("bubblewrap")}
    del profile["policy"]["network_egress"]
    arguments.append("--has-network")
with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
    yaml.safe_dump(config, file)
    environment = os.environ | {"AK_CONFIG_PATH_OVERRIDE": file.name}
    sys.exit(subprocess.run([sys.executable, here / "app.py", *arguments], env=environment).returncode)
