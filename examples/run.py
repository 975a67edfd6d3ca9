"""Runs the example that is named, as in `python examples/run.py analyst`, with this machine's package index."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import crm
import yaml

from ak_sandbox.cli import indexes
from ak_sandbox.cli.compose import Remarks, entries
from ak_sandbox.cli.machine import try_bubblewrap
from ak_sandbox.errors import SandboxError

here = Path(__file__).parent
example = here / (sys.argv[1:] or ["demo"])[0]
config, arguments = yaml.safe_load((example / "config.yaml").read_text()), [example / "steps.yaml"]
profiles = config["sandbox"]["profiles"]
profile = profiles["default"]
profile["bubblewrap"]["package_registries"]["python"] = entries("python", indexes.of_pip(), Remarks())
try:
    asyncio.run(try_bubblewrap())
    print("The sandbox is bubblewrap's, with no network of its own.\n", flush=True)
except SandboxError as error:
    if example.name != "demo":
        sys.exit(str(error))
    print(f"{error}\nSo the demo runs on the local provider, which isolates NOTHING.\n", flush=True)
    profile |= {"type": "local_subprocess", "local_subprocess": profile.pop("bubblewrap")}
    del profile["policy"]["network_egress"], profile["policy"]["package_install"]["commands"], profiles["crm"]
    arguments.append("--no-isolation")
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "config.yaml")
    environment = os.environ | {"AK_CONFIG_PATH_OVERRIDE": str(path)}
    if "crm" in profiles:
        url, variables = crm.start(Path(folder))
        profiles["crm"]["bubblewrap"]["env"] = {"CRM_URL": url}
        environment |= variables
    path.write_text(yaml.safe_dump(config))
    sys.exit(subprocess.run([sys.executable, here / "app.py", *arguments], env=environment).returncode)
