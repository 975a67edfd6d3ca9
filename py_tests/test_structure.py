"""Python and Rust agree on the config's keys, and imports run one way in both."""

import ast
import graphlib
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
from agentkernel.sandbox import SandboxPolicy

from ak_sandbox import _native, config, model
from ak_sandbox.providers import BY_TYPE

ROOT = Path(__file__).parents[1]
DEFAULTS = _native.defaults()


def dumped(block):
    return json.loads(block.model_dump_json())


def test_the_policy_has_the_same_keys_and_defaults_in_both_languages():
    assert dumped(SandboxPolicy()) == DEFAULTS["policy"]
    assert (
        config.PolicyKeys.model_fields.keys() | {"provider_keys", "install_project"}
        == model.PolicyFields.model_fields.keys()
    )
    assert dumped(config.PackageInstallConfig()) == dumped(model.PackageInstallPolicy())
    assert dumped(model.PackageInstallPolicy()) == DEFAULTS["package_install"]
    assert config.RegistryConfig(url="x").model_dump(exclude={"url"}) == DEFAULTS["registry"]


def test_provider_blocks_have_the_same_keys_and_defaults_in_both_languages():
    taken = set()
    for name, provider in BY_TYPE.items():
        ours, native = dumped(provider.config_model.__bases__[0]()), _native.defaults(name)["settings"]
        # The host's key, of which the core has no default to show.
        assert ours.pop("network_policy", None) is None
        assert ours == {key: native[key] for key in ours}, name
        taken |= ours.keys()

    assert taken == DEFAULTS["settings"].keys()
    assert {"attach_to", "create_timeout"} <= BY_TYPE["kubernetes"].config_model.model_fields.keys()


def python_imports():
    """Each of the package's modules, with those of them that it imports."""
    paths = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "python/ak_sandbox").rglob("*.py")
    }
    graph = defaultdict(set)
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom | ast.Import) else ():
                parent = getattr(node, "module", alias.name)
                if alias.name != "_native":
                    graph[module] |= set(
                        [name for name in (f"{parent}.{alias.name}", parent) if name in paths][:1]
                    )
    return graph


def folder(module):
    """The folder that `module` is in. Modules directly under the package or under `host` stand alone."""
    found = re.match(
        r"ak_sandbox\.(cli|deployment|fleet|providers|tasks|host\.(activation|broker|queue))\b", module
    )
    return found[0] if found else module


def rust_imports():
    graph = defaultdict(set)
    for path in (ROOT / "src").glob("*/**/*.rs"):
        module = path.relative_to(ROOT / "src").parts[0]
        used = re.findall(r"crate::(\w+|\{[^}]*\})", path.read_text())
        graph[module] |= set(re.findall(r"\w+", " ".join(used))) - {module}
    return graph


def between_folders(graph):
    folders = defaultdict(set)
    for module, imported in graph.items():
        folders[folder(module)] |= set(map(folder, imported)) - {folder(module)}
    return folders


@pytest.mark.parametrize("read", [python_imports, lambda: between_folders(python_imports()), rust_imports])
def test_no_imports_form_a_circle(read):
    assert len(list(graphlib.TopologicalSorter(read()).static_order())) > 10


def test_the_gateway_names_no_ecosystem():
    for path in (path for path in (ROOT / "src/gateway").rglob("*.rs") if path.name != "tests.rs"):
        code = path.read_text().partition("#[cfg(test)]")[0]
        assert not re.search(r"(?i)\b(python|node|pip|npm)\b", re.sub(r"//.*", "", code)), path


def test_the_gateways_vetting_neither_fetches_nor_waits():
    for path in (ROOT / "src/gateway/vet").rglob("*.rs"):
        assert not re.search(
            r"\b(async|tokio|reqwest|upstream::|serve::)", re.sub(r"//.*", "", path.read_text())
        ), path
