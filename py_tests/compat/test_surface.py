"""Code, configs and scripts that were written for a release keep working."""

import hashlib
import socket

import pytest

from compat import surface
from compat.pinned import breaks, load, takes_every_call
from lab.app import run_python, sandbox_block, write_config


def test_names_keep_their_signatures_bases_and_values():
    pinned = load("names")["names"]

    found = {name: value for name in pinned if (value := surface.find(name)) is not None}

    assert breaks(pinned, {name: surface.describe(value) for name, value in found.items()}) == []


def test_each_name_is_exported_and_is_one_object_by_every_path():
    pinned = load("names")

    for module, names in pinned["__all__"].items():
        assert set(names) - set(surface.find(module).__all__) == set(), module
    for alias, name in pinned["aliases"].items():
        assert surface.find(alias) is surface.find(name) is not None, alias


def test_both_dotted_paths_of_a_provider_load_as_ours(app):
    paths = [
        name.replace(":", ".")
        for pair in load("names")["aliases"].items()
        for name in pair
        if name.endswith("SandboxProvider")
    ]
    assert len(paths) == 2 * len(surface.BLOCKS)

    # The params of anyone else's provider are not checked.
    for path in paths:
        with pytest.raises(ValueError, match="max_output_bytes"):
            app.load({"type": path, "params": {"max_output_bytes": -1}})


def test_config_keys_keep_their_defaults(app):
    assert breaks(load("config")["defaults"], surface.config_defaults(app)) == [
        "/kubernetes/network_policy was False, and is None"
    ]


@pytest.mark.parametrize("from_variables", [False, True], ids=["file", "variables"])
def test_a_config_with_every_key_means_the_same(app, monkeypatch, from_variables):
    loaded = surface.full_config(monkeypatch, from_variables=from_variables)

    assert breaks(load("config")["every key"], loaded) == [
        "/profiles/kubernetes/kubernetes/network_policy was False, and is None",
        "/profiles/plain_kubernetes/kubernetes/network_policy was False, and is None",
        "/profiles/short/policy/strict was True, and is False",
    ]


def test_the_switch_leaves_the_host_stock(tmp_path):
    source = "import agentkernel.sandbox as host; print(hasattr(host, 'PackageSpecRule'))"

    assert run_python(source, tmp_path, AK_SANDBOX_AUTO_ACTIVATE="0").stdout == "False\n"


async def test_a_local_call_is_told_its_directory_and_its_marker(app, local):
    manager = app.start(local.profile())

    result = await manager.execute(command="echo $AK_SANDBOX_DIRECTORY ${AK_EXEC_ID:+marked}")

    assert result.stdout == f"{manager.list_sessions()[0].sandbox_id} marked\n"


def test_an_unnamed_deployment_keeps_the_label_that_its_containers_have(app, local, monkeypatch):
    monkeypatch.delenv("AK_SANDBOX__DEPLOYMENT", raising=False)
    path = write_config(app.directory, sandbox_block(local.profile(), deployment=None))
    origin = f"('{socket.gethostname()}', '{path.resolve()}')"

    assert surface.cli("ps")[1]["deployment"] == f"auto-{hashlib.sha256(origin.encode()).hexdigest()[:12]}"


def test_commands_keep_their_flags():
    assert breaks(load("interfaces")["flags"], surface.flags()) == []


def test_the_agent_keeps_its_tools(app, local):
    assert breaks(load("interfaces")["tools"], surface.agent_tools(app, local)) == []


async def test_tools_and_commands_keep_their_reply_fields(app, local, tmp_path):
    found = breaks(load("interfaces")["replies"], await surface.replies(app, local, tmp_path / "cache"))

    # The changelog has these: a model gets no hashes, and none of an installer's chatter. The host leaves out a task's empty stream.
    assert found == [
        "/install_packages/installed/[0]/hash is gone",
        "/check_sandbox_task/result/stderr is gone",
    ]


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("(a, b=1, *, c=2)", "(a=0, b=1, c=2, d=3, *more, e=4, **rest)", True),
        ("(*, a, b)", "(*, b, a)", True),
        ("(a, /, **rest)", "(b, /, **others)", True),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, c=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, b)", "(a, *, b)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, **rest)", "(a)", False),
    ],
)
def test_a_signature_may_only_grow(old, new, is_compatible):
    assert takes_every_call(old, new) == is_compatible
