"""The examples in the README and the manual."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from agentkernel.sandbox import tools

import ak_sandbox
from ak_sandbox import config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(block, id=page.name)
        for page in PAGES
        for block in blocks(page, "yaml")
        if block.startswith("sandbox:")
    ],
)
def test_a_config_example_loads_with_no_warning(app, logs, example):
    app.load(**yaml.safe_load(example)["sandbox"])

    assert tools.get_sandbox_tools() and logs("ak.sandbox") == []


async def test_the_examples_of_a_rule_an_approver_and_a_provider_work():
    names = {}
    for example in blocks(ROOT / "docs/extending.md", "python"):
        exec(example, names)

    class Echo:
        async def execute_command(self, command, timeout):
            return command

    with pytest.raises(ValueError, match="package 1: pin"):
        names["Pinned"]().validate(["a==1", "b"])
    asker = SimpleNamespace(principal=SimpleNamespace(groups=["data-science"]))
    assert await names["Desk"]().approve(asker) is True
    assert await names["AcmeSandbox"].install_packages(Echo(), ["a>=1"]) == "pip install 'a>=1'"


def test_the_reference_has_every_key():
    reference = (ROOT / "docs/configuration.md").read_text()
    keys = {
        *config.PolicyKeys.model_fields,
        *config.KubernetesKeys.model_fields,
        *config.DockerKeys.model_fields,
        *config.LocalKeys.model_fields,
        *config.BubblewrapPaths.model_fields,
        *config.ProfileKeys.model_fields,
        "attachments",
        "deployment",
        "audit_log",
        "state_dir",
    }
    keys |= {f"package_install.{key}" for key in config.PackageInstallConfig.model_fields}

    rows = "".join(re.findall(r"(?m)^\| `[^|]*", reference))
    assert set(re.findall("`(.*?)`", rows)) == keys


def test_the_reference_has_every_public_name():
    table = (ROOT / "docs/python-api.md").read_text().partition("| In `ak_sandbox` |")[2]

    assert set(re.findall("`(.*?)`", "".join(re.findall(r"(?m)^\| `[^|]*", table)))) == set(
        ak_sandbox.__all__
    )


def test_each_message_under_troubleshooting_is_one_that_the_source_has():
    files = [*ROOT.glob("src/**/*.rs"), *ROOT.glob("python/**/*.py")]
    source = "".join(file.read_text() for file in files)
    table = (ROOT / "docs/troubleshooting.md").read_text().partition("\n## ")[0]

    messages = re.findall(r"(?m)^\| `(.*?)` \|", table)

    assert messages and [message for message in messages if message not in source] == []


def test_links_between_pages_resolve():
    def leads_somewhere(page, path, anchor):
        target = page.parent / (path or page.name)
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.is_file() else []
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        return target.exists() and anchor in ("", *anchors)

    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]

    assert [link for link in links if not leads_somewhere(*link)] == []
