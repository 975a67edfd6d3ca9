"""An Agent Kernel application, in this process or in another."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap
import uuid

import yaml
from agentkernel.core.base import Session
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import ExecutionManager, SandboxPolicy, SandboxPrincipal, SandboxSession
from agentkernel.sandbox.broker.base import ExecutionRequest
from agentkernel.sandbox.broker.wire import BrokerWireCodec
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.sharing import DEPLOYMENT


def sandbox_block(profile=None, *, flavor="embedded", **keys):
    profiles = {"default": profile} if profile else {}
    defaults = {"enabled": "requires-ak-sandbox", "deployment": DEPLOYMENT, "broker": {"flavor": flavor}}
    return {**defaults, "profiles": profiles, **keys}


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


def unchecked_request(operation, payload, **policy):
    """A request as it reaches a worker from an agent that checked nothing."""
    session = SandboxSession(
        sandbox_session_id="s", profile="default", provider_type="x", created_at=0, last_used_at=0
    )
    built = ExecutionRequest(
        task_id=uuid.uuid4().hex,
        operation=operation,
        payload=payload,
        profile="default",
        principal=SandboxPrincipal(subject="someone"),
        policy=SandboxPolicy(**policy),
        sandbox_session=session,
        ak_session_id="conversation",
        agent="analyst",
    )
    return BrokerWireCodec.decode_request(BrokerWireCodec.encode_request(built))


async def finished(manager, task):
    while (status := await manager.task_status(task.task_id)) is None or status.status == "pending":
        await asyncio.sleep(0.02)
    return status


def reset_host():
    for singleton in (AKConfig, ExecutionManager, SandboxProviderFactory):
        singleton._reset()


class AuditLog:
    def __init__(self, path):
        self.path, self.keys = path, {"audit_log": str(path)}

    def events(self, name=None):
        events = map(json.loads, self.path.read_text().splitlines())
        return [event for event in events if name in (None, event["event"])]

    def outline(self):
        return [f"{event['event']} {event['outcome']}" for event in self.events()]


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
        self.switch_to(self.conversations[-1])
        return self.conversations[-1]

    def switch_to(self, conversation):
        Session.current_session.set(conversation)

    async def close(self):
        if manager := ExecutionManager._instance:
            for conversation in self.conversations:
                self.switch_to(conversation)
                for session in manager.list_sessions():
                    await manager.destroy_session(session.sandbox_session_id)
            await manager._broker.close()
        for provider in list(SandboxProviderFactory._cache.values()):
            if hasattr(provider, "shut_down"):
                await provider.shut_down()
        reset_host()
