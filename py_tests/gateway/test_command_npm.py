"""What npm and its like do in a command, with their scripts above all."""

import json

import pytest
import test_commands

from lab import installers
from lab.projects import output, put

start = test_commands.start


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker"], indirect=True)
async def test_npm_keeps_true_addresses_and_runs_only_the_projects_scripts(start, upstream, each_provider):
    upstream.add_npm("lab-tool", "1.0.0", bin={"lab-tool": "cli.js"}, scripts={"postinstall": "touch /workspace/ran"},
                     members={"cli.js": "#!/usr/bin/env node\nconsole.log('tool')"})  # fmt: skip
    manager = start(
        backend=each_provider,
        **{"hardened": True, "workspace_mb": 64} if each_provider.type == "docker" else {},
    )
    scripts = {"pretest": "echo before", "test": "echo during", "posttest": "echo after"}
    await put(manager, {"package.json": {"dependencies": {"lab-app": "1"}, "scripts": scripts}})

    await output(manager, "npm install && cp package-lock.json first && rm -r node_modules ~/.npm && npm ci")
    tool = await manager.execute(command="cmp first package-lock.json && npm exec --yes lab-tool && ls")

    lock = json.loads(await manager.download("package-lock.json"))["packages"]
    assert lock["node_modules/lab-lib"]["resolved"] == "https://npm.example.com/lab-lib/-/lab-lib-2.0.0.tgz"
    assert tool.stdout.startswith("tool\n") and "ran" not in tool.stdout.split(), tool
    assert "lab-tool: its install script was skipped" in tool.notice
    assert (await output(manager, "npm test --silent")).split() == ["before", "during", "after"]


@pytest.mark.parametrize("tool", ["npm-oldest", "npm-newest"])
async def test_npm_runs_every_script_of_the_projects_own(start, upstream, tool):
    upstream.add_npm("lab-tool", "1.0.0", scripts={"postinstall": "touch /workspace/ran"})
    upstream.add_npm("lab-listed", "1.0.0", scripts={"postinstall": "touch /workspace/listed"})
    upstream.add_npm("lab-fetched", "1.0.0", scripts={"postinstall": "touch /workspace/ran"})
    manager = start({"allow_scripts": {"node": ["lab-listed"]}}, read_only_paths=[str(installers.DIRECTORY)])
    npm = installers.argv(tool)[0]
    scripts = {
        "postinstall": "cd node_modules/lab-tool && sh -c 'touch ../../own'",
        "prepack": "touch built.js",
        "preversion": "false",
    }
    manifest = {"name": "app", "version": "1.0.0", "dependencies": {"lab-tool": "1"}, "scripts": scripts}
    await put(manager, {"package.json": manifest})

    packed = await output(manager, f"{npm} install --silent && tar tf $({npm} pack --silent)")
    assert {"package/own", "package/built.js"} <= set(packed.split())
    assert (await manager.execute(command=f"{npm} version patch")).exit_code != 0
    rebuilt = await manager.execute(command=f"{npm} rebuild lab-tool --dangerously-allow-all-scripts")
    assert rebuilt.exit_code != 0 and "install scripts are off" in rebuilt.stderr
    await output(manager, f"{npm} exec --yes --cache /tmp/other --package lab-fetched --call true")
    await manager.install_packages(["lab-listed"], ecosystem="node")
    assert {"ran", "listed"} & set((await output(manager, "ls")).split()) == {"listed"}


@pytest.mark.parametrize("tool", ["pnpm", "yarn"])
async def test_other_node_installers_run_no_packages_script(start, upstream, tool):
    upstream.add_npm("lab-tool", "1.0.0", scripts={"postinstall": "touch /workspace/ran"})
    manager = start(read_only_paths=[str(installers.DIRECTORY)])
    permission = {"pnpm-workspace.yaml": "dangerouslyAllowAllBuilds: true\n"}
    await put(manager, {"package.json": {"dependencies": {"lab-tool": "1"}}} | permission)

    program = installers.folder(tool) / "bin" / tool
    for command in ("", "install", "add lab-tool") if tool == "yarn" else ("install",):
        await output(
            manager, f"rm -rf node_modules; {program} {command} && ls node_modules/lab-tool && test ! -e ran"
        )


async def test_a_global_install_that_cannot_be_written_is_told_what_works(start, upstream):
    upstream.add_npm(
        "lab-tool", "1.0.0", bin={"lab-tool": "cli.js"}, members={"cli.js": "#!/bin/sh\necho tool"}
    )
    manager = start()

    refused = await manager.execute(command="npm install -g lab-tool")

    assert refused.exit_code != 0 and "npm install -g --prefix ~/.local" in refused.notice
    assert await output(manager, "npm install -g --prefix ~/.local lab-tool >&2 && lab-tool") == "tool"
