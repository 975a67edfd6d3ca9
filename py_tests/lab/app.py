"""An Agent Kernel application, in this process or in another."""

import os
import subprocess
import sys
import textwrap
import uuid

import yaml
from agentkernel.core.base import Session
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.factory import SandboxProviderFactory


def sandbox_block(profile=None, *, flavor="embedded", **keys):
    profiles = {"default": profile} if profile else {}
    return {"enabled": "requires-ak-sandbox", "broker": {"flavor": flavor}, "profiles": profiles, **keys}


def write_config(directory, sandbox):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.yaml").write_text(yaml.safe_dump({"sandbox": sandbox}, sort_keys=False))
    return directory / "config.yaml"


def run_python(source, directory, *, python=sys.executable, **environment):
    """Runs `source` in a new interpreter, which reads the config.yaml in `directory`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AK_")}
    return subprocess.run(
        [python, "-c", textwrap.dedent(source)],
        cwd=directory,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )


def reset_host():
    for singleton in (AKConfig, ExecutionManager, SandboxProviderFactory):
        singleton._reset()


class App:
    """Loads a config into this process's host, and destroys its sandboxes afterwards."""

    def __init__(self, directory):
        self.directory = directory
        self.conversations = []

    def load(self, profile=None, **keys):
        write_config(self.directory, sandbox_block(profile, **keys))
        reset_host()
        return AKConfig.get().sandbox

    def start(self, profile=None, **keys):
        self.load(profile, **keys)
        self.new_user()
        return ExecutionManager.get()

    def new_user(self):
        """Makes a new conversation the current one, in the calling task."""
        self.conversations.append(Session(uuid.uuid4().hex))
        Session.current_session.set(self.conversations[-1])
        return self.conversations[-1]

    async def close(self):
        if manager := ExecutionManager._instance:
            for conversation in self.conversations:
                Session.current_session.set(conversation)
                for session in manager.list_sessions():
                    await manager.destroy_session(session.sandbox_session_id)
            await manager._broker.close()
        reset_host()
