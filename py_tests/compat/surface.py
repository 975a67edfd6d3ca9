"""Describes the installed build as its users see it. The recorder and the tests share it."""

import asyncio
import inspect
import json
import os
import pkgutil
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import yaml
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import tools
from pydantic import BaseModel

from compat.pinned import DATA, shape
from lab.app import reset_host
from lab.servers import serve
from lab.upstream import Upstream

BLOCKS = ["local_subprocess", "docker", "kubernetes", "e2b", "daytona", "ec2_ssm"]
# No caller passes these. `capabilities` is what 0.1.0 calls the `self` of `derive`.
RECEIVERS = ("self", "capabilities")
UV = [str(Path(sys.executable).with_name("uv")), "pip", "install"]


def describe(value):
    if isinstance(value, BaseModel):
        return {"value": value.model_dump(mode="json")}
    if isinstance(value, str | int | float):
        return {"value": value}
    if not inspect.isclass(value):
        return signature(value) if callable(value) else {}
    described = {"is": dict.fromkeys((base.__name__ for base in value.__mro__), True)}
    if issubclass(value, BaseModel):
        described["fields"] = {
            name: "required" if field.is_required() else repr(field.get_default(call_default_factory=True))
            for name, field in value.model_fields.items()
        }
        described["required"] = [
            name for name, default in described["fields"].items() if default == "required"
        ]
    if "__init__" in vars(value) if issubclass(value, BaseModel) else not issubclass(value, Exception):
        described |= signature(value) | {"abstract": sorted(getattr(value, "__abstractmethods__", ()))}
    return described


def signature(function):
    try:
        found = inspect.signature(function)
    except ValueError:
        return {}
    given = [each for each in found.parameters.values() if each.name not in RECEIVERS]
    bare = [each.replace(annotation=each.empty) for each in given]
    return {"signature": str(inspect.Signature(bare)), "async": inspect.iscoroutinefunction(function)}


def find(name):
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def agent_tools(app, local):
    app.start(local.profile({"package_install": {}}, package_installers={"python": ["echo"]}))
    return {tool.name: signature(tool.func) for tool in tools.get_sandbox_tools()}


def config_defaults(app):
    profiles = {name: {"type": name, name: {}} for name in BLOCKS}
    profiles["ec2_ssm"] |= {"environment": "attached", "ec2_ssm": {"attach_to": "i-0"}}
    profiles["installs"] = {"type": "docker", "docker": {}, "policy": {"package_install": {}}}
    loaded = app.load(profiles=profiles, default_profile="docker").model_dump(mode="json")
    return {name: loaded["profiles"][name][name] for name in BLOCKS} | {
        "policy": loaded["profiles"]["docker"]["policy"],
        "package_install": loaded["profiles"]["installs"]["policy"]["package_install"],
    }


def full_config(monkeypatch, *, from_variables=False):
    """Loads every-key.yaml, as a file or as AK_ variables."""

    def set_variables(name, value):
        if isinstance(value, dict) and value:
            for key, item in value.items():
                set_variables(f"{name}__{key.upper()}", item)
        else:
            monkeypatch.setenv(name, value if isinstance(value, str) else json.dumps(value))

    for name in [name for name in os.environ if name.startswith("AK_SANDBOX__")]:
        monkeypatch.delenv(name)
    # The changelog's step for a profile that has `deny` and no gateway.
    monkeypatch.setenv("AK_SANDBOX__PROFILES__SHORT__POLICY__STRICT", "false")
    if from_variables:
        set_variables("AK_SANDBOX", yaml.safe_load((DATA / "every-key.yaml").read_text())["sandbox"])
    else:
        monkeypatch.setenv("AK_CONFIG_PATH_OVERRIDE", str(DATA / "every-key.yaml"))
    reset_host()
    return AKConfig.get().sandbox.model_dump(mode="json", include={"enabled", "deployment", "profiles"})


def flags():
    def of(command):
        described = {"required": []}
        for parameter in (each.to_info_dict() for each in command.params):
            is_option = parameter["param_type_name"] == "option"
            names = parameter["opts"] if is_option else ["arguments"]
            facts = " ".join(
                f"{key}={parameter.get(key)}" for key in ("is_flag", "multiple", "nargs", "default")
            )
            described |= dict.fromkeys(names, facts)
            described["required"] += names if parameter["required"] else []
        return described

    main = entry_points(group="console_scripts")["ak-sandbox"].load()
    return {"ak-sandbox": of(main)} | {name: of(command) for name, command in main.commands.items()}


def cli(command, *arguments):
    """The exit code and the document of a command, under the loaded config."""
    argv = [Path(sys.executable).with_name("ak-sandbox"), command, "--json", *arguments]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def outline(code, document):
    return {"exit code": code, "fields": shape(document)}


def gateway_profile(local, url, cache, **policy):
    return local.profile(
        {"package_install": {"timeout": 60}} | policy,
        package_installers={"python": UV},
        package_registries={"python": f"{url}/simple/"},
        package_cache_dir=str(cache),
    )


async def replies(app, local, cache):
    """The fields of each tool's reply, and of each command that needs no engine."""
    upstream = Upstream()
    upstream.add_wheel("lab-words", "1.0")
    with serve(upstream.handler()) as upstream.url:
        profile = gateway_profile(local, upstream.url, cache)
        app.start(profile, flavor="thread")
        commands = ["check", "check -p absent", "explain lab-words", "explain ./x", "run -i lab-words false"]
        found = {command: outline(*cli(*command.split())) for command in commands}
        said = {
            "install_packages": await tools.install_packages(["lab-words"]),
            "install_packages, refused": await tools.install_packages(["./x"]),
            "run_code": await tools.run_code("1"),
            "run_command, clipped": await tools.run_command("seq 9999"),
            "write_sandbox_file": await tools.write_sandbox_file("file", "text"),
            "read_sandbox_file": await tools.read_sandbox_file("file"),
            "new_sandbox_session": await tools.new_sandbox_session("other"),
            "list_sandbox_sessions": await tools.list_sandbox_sessions(),
        }
        AKConfig.get().sandbox.broker.wait_timeout = 0
        said["install_packages, pending"] = await tools.install_packages(["lab-words"])
        task = json.loads(said["install_packages, pending"])["task_id"]
        while json.loads(polled := await tools.check_sandbox_task(task))["status"] == "pending":
            await asyncio.sleep(0.02)
        said["check_sandbox_task"] = polled
        said["destroy_sandbox_session"] = await tools.destroy_sandbox_session("default:default")
    return found | {name: shape(json.loads(reply)) for name, reply in said.items()}
