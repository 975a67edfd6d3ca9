"""Writes format-1/*.json. With release 0.1.0 installed, run `pytest py_tests/compat/record.py`.

A file that exists is never replaced, so that a later build cannot record over the release.
"""

import base64
import inspect
import json

import pytest
from pydantic import BaseModel

import ak_sandbox
from ak_sandbox import errors, providers
from compat import stored, surface
from compat.pinned import DATA
from lab.app import run_python
from lab.backends import docker_cli
from lab.servers import serve
from lab.upstream import Upstream

RULES = "PackageSpecRule PythonPackageSpecRule NodePackageSpecRule PackageSpecRuleFactory"
MODULES = {
    "ak_sandbox": " ".join(ak_sandbox.__all__),
    "ak_sandbox.providers": " ".join(providers.__all__),
    "ak_sandbox.config": "PackageInstallConfig RegistryConfig",
    "ak_sandbox.errors": " ".join(errors.__all__),
    "ak_sandbox.model": "PackageInstallPolicy InstalledPackage",
    "ak_sandbox.packages": "PackageInstaller",
    "ak_sandbox.permission": "SandboxPermissionGuard PermissionAuditContext",
    "ak_sandbox.rules": RULES,
    "agentkernel.core.config": "_SandboxPackageInstallConfig",
    "agentkernel.sandbox": "PackageSpecRule PackageInstallPolicy",
    "agentkernel.sandbox.base": "Sandbox Sandbox.install_packages",
    "agentkernel.sandbox.broker.worker": "BrokerWorkerCore BrokerWorkerCore.BACKSTOP_GRACE_SECONDS",
    "agentkernel.sandbox.errors": "SandboxPermissionDeniedError",
    "agentkernel.sandbox.manager": "ExecutionManager ExecutionManager.install_packages",
    "agentkernel.sandbox.model": "PackageInstallPolicy SandboxPolicy SandboxPolicy.effective_timeout "
    "SandboxCapabilities SandboxCapabilities.derive SandboxResult",
    "agentkernel.sandbox.packages": f"{RULES} PackageInstaller",
    "agentkernel.sandbox.permission": "SandboxPermissionGuard PermissionAuditContext",
    "agentkernel.sandbox.providers.process": "ProcessKiller",
    "agentkernel.sandbox.tools": "install_packages",
}

# Prints what an agent sent and stored. The last call is left pending.
AGENT = """
import asyncio, contextlib, json
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager

async def main():
    manager, user, sent = ExecutionManager.get(), Session({conversation!r}), []
    Session.current_session.set(user)
    transport = manager._broker._get_transport()
    send = transport.send
    transport.send = lambda queue, message: (sent.append(json.loads(message.body)), send(queue, message))
    cache = lambda: json.loads(json.dumps(user.get_non_volatile_cache().get("sandbox")))

    task = await manager.execute(command="echo kept > file", wait=0)
    pending = cache()
    while (await manager.task_status(task.task_id)).status == "pending":
        await asyncio.sleep(0.05)
    await manager.upload("bytes", b"\\xff\\x00")
    await manager.download("bytes")
    if hasattr(manager, "install_packages"):
        await manager.install_packages(["lab-words"])
    with contextlib.suppress(Exception):
        await manager.execute(code="1", language="ruby")
    await manager.execute(code="print(6 * 7)")
    session, requests = cache(), list(sent)
    await manager.execute(command="true", profile="brief")
    await asyncio.sleep(0.5)
    print(json.dumps({{"pending session": pending, "session": session, "requests": requests}}))

asyncio.run(main())
"""


def write(name, document, **places):
    text = json.dumps(document, indent=1) + "\n"
    for place, value in places.items():
        text = text.replace(str(value), f"${{{place}}}")
    with (DATA / f"{name}.json").open("x") as file:
        file.write(text)


def test_record_names():
    names = [f"{module}:{name}" for module, listed in MODULES.items() for name in listed.split()]
    built = [getattr(providers, name) for name in providers.__all__ if name.endswith("Provider")]
    names += [f"{provider.__module__}:{provider.__name__}" for provider in built]
    described, aliases, first_names = {}, {}, {}
    for name in names:
        value = surface.find(name)
        assert value is not None, name
        if (first := first_names.setdefault(id(value), name)) != name:
            aliases[name] = first
            continue
        entry = described[name] = surface.describe(value)
        if not inspect.isclass(value):
            continue
        public = {"Exception", "BaseModel", *(each.partition(":")[2] for each in names)}
        entry["is"] = {
            base.__name__: True
            for base in value.__mro__[1:]
            if base.__name__ in public or base.__module__.startswith("agentkernel.")
        }
        is_ours = not value.__module__.startswith("agentkernel.")
        if not is_ours or issubclass(value, ak_sandbox.Sandbox):
            entry.pop("signature", None)  # The host's own, or a handle's, which only its provider calls.
        if is_ours and not issubclass(value, BaseModel | Exception):
            for member in (member for member in dir(value) if member[0] != "_"):
                found = getattr(value, member)
                described[f"{name}.{member}"] = {} if inspect.isclass(found) else surface.describe(found)
    exports = {module.__name__: module.__all__ for module in (ak_sandbox, providers, errors)}
    write("names", {"__all__": exports, "aliases": aliases, "names": described})


async def test_record_config(app, monkeypatch):
    defaults, full = surface.config_defaults(app), surface.full_config(monkeypatch)
    write("config", {"defaults": defaults, "every key": full})


async def test_record_interfaces(app, local, tmp_path):
    found = {"flags": surface.flags(), "tools": surface.agent_tools(app, local)}
    write("interfaces", found | {"replies": await surface.replies(app, local, tmp_path / "cache")})


@pytest.mark.parametrize("writer", ["released", "stock"])
def test_record_queue(fleet, local, workdir, tmp_path, writer):
    upstream, cache = Upstream(), tmp_path / "cache"
    upstream.add_wheel("lab-words", "1.0")
    with serve(upstream.handler()) as upstream.url:
        profiles = stored.profiles(local, upstream.url, cache)
        fleet.start_worker(profiles, stock=writer == "stock")
        run = run_python(
            AGENT.format(conversation=stored.CONVERSATION),
            fleet.config(profiles, tmp_path / "agent").parent,
            AK_SANDBOX_AUTO_ACTIVATE=str(int(writer == "released")),
        )
    assert run.returncode == 0, run.stderr
    keys = sorted(fleet.redis.keys(f"{fleet.prefix}*"))
    store = {key.removeprefix(fleet.prefix): json.loads(fleet.redis.get(key)) for key in keys}
    write(writer, json.loads(run.stdout) | {"store": store}, workdir=workdir)
    if writer == "released":
        files = {file.name: base64.b64encode(file.read_bytes()).decode() for file in cache.iterdir()}
        write("cache", {"listing": upstream.projects, "files": files})


async def test_record_container(engine, app, deployment):
    manager = app.start(stored.container_profile())
    await manager.execute(command="true")
    container = manager.list_sessions()[0].sandbox_id
    config = json.loads(docker_cli("inspect", container))[0]["Config"]
    stamps = docker_cli("exec", container, "find", "/dev/shm", "-type", "f").split()
    made = {key: config[key] for key in ("Labels", "Cmd", "WorkingDir")}
    made["stamps"] = {path: docker_cli("exec", container, "cat", path) for path in stamps}
    docker_cli("exec", container, "touch", "-d", "1 hour ago", *stamps)
    made["ps"] = surface.outline(*surface.cli("ps"))
    made["gc --dry-run"] = surface.outline(*surface.cli("gc", "--dry-run"))
    write("container", made, deployment=deployment)
