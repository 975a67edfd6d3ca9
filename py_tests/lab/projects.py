"""Puts projects in a sandbox's workspace."""

import json
import textwrap

SEALED = {"network_egress": "deny"}


async def put(manager, files):
    """Each value is bytes, text that is dedented, or a document for JSON."""
    for path, content in files.items():
        content = json.dumps(content, indent=2) if isinstance(content, dict) else content
        content = textwrap.dedent(content).lstrip("\n").encode() if isinstance(content, str) else content
        await manager.upload(path, content)


async def output(manager, command):
    result = await manager.execute(command=command)
    assert result.exit_code == 0, result
    return result.stdout.strip()


async def refusal(manager, files, path, **options):
    """The class and the text of the error that installing the project gives."""
    await put(manager, files)
    try:
        result = await manager.install_project(path, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError(f"{files} gave {result}")
