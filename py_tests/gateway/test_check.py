"""What the command line says of a gateway, its registries and its image."""

import pytest

from lab import installers, managers
from lab.app import sandbox_block, write_config
from test_cli import run_cli


@pytest.fixture
def check_live(app, local, upstream, cache):
    """Gives the exit code and the errors of `check --live` for one ecosystem."""
    upstream.add_wheel("pip", "1.0")
    upstream.add_npm("is-number", "1.0.0")

    def check(ecosystem, registry=None, install=None, *, backend=local, argv=None, **block):
        keys = {
            "package_installers": {
                ecosystem: argv or {"python": installers.UV, "node": ["npm", "install"]}[ecosystem]
            },
            "package_registries": {ecosystem: registry or upstream.registries[ecosystem]},
            "package_cache_dir": str(cache),
        }
        policy = {"package_install": {"ecosystems": [ecosystem], "timeout": 30} | (install or {})}
        app.load(backend.profile(policy, **keys | block))
        code, report = run_cli(app, "check", "--live")
        return code, " ".join(report["profiles"]["default"]["errors"])

    return check


@pytest.mark.parametrize("ecosystem", ["python", "node"])
def test_a_sound_profile_passes_whatever_its_rules_and_takes_no_file(check_live, upstream, ecosystem):
    upstream.add_wheel("lab-app", "1.0")
    upstream.add_npm("lab-app", "1.0.0")

    assert check_live(ecosystem, install={"min_release_age": "7d", "allow": {ecosystem: ["lab-app"]}}) == (
        0,
        "",
    )
    assert upstream.downloads() == []


def test_a_private_index_is_checked_by_a_name_on_its_root_page(check_live, upstream):
    upstream.projects.clear()
    upstream.add_wheel("acme-billing", "1.0")

    assert check_live("python", install={"min_release_age": "7d"}) == (0, "")


@pytest.mark.parametrize("ecosystem", ["python", "node"])
def test_a_wrong_path_fails_at_any_index(check_live, upstream, ecosystem):
    code, errors = check_live(ecosystem, [upstream.registries[ecosystem], f"{upstream.url}/wrong/"])

    assert code == 1 and f"{ecosystem} registry" in errors and "path" in errors


@pytest.mark.parametrize("ecosystem", ["python", "node"])
def test_no_dates_fail_under_an_age_rule(check_live, upstream, ecosystem):
    upstream.remove_dates()

    code, errors = check_live(ecosystem, install={"min_release_age": "7d"})

    assert code == 1 and "dates_from" in errors


def test_no_hashes_fail_unless_they_are_not_required(check_live, upstream):
    upstream.projects["pip"][0]["hashes"] = {}
    upstream.remove_dates()

    code, errors = check_live("python")

    assert code == 1 and "require_hashes" in errors
    assert check_live("python", {"url": upstream.registries["python"], "require_hashes": False}) == (0, "")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [(["true"], "install"), ([*installers.UV, "--target=/dev/null/site"], "Not a directory")],
    ids=["does-nothing", "cannot-write"],
)
def test_an_installer_that_is_there_but_installs_nothing_fails(check_live, argv, cause):
    code, errors = check_live("python", argv=argv)

    assert code == 1 and cause in errors


@pytest.mark.parametrize(("image", "code", "cause"), [("managed", 0, ""), ("busybox", 1, "pip: not found")])
def test_the_image_is_tried_with_a_real_install(check_live, docker, image, code, cause):
    exit_code, errors = check_live("python", backend=docker, argv=["pip", "install"], image=f"ak-lab/{image}")

    assert exit_code == code and cause in errors, errors


@pytest.mark.parametrize("secret", ["ci:s3cret", "ghp_s3cretA1b2C3d4E5f6G7h8"])
def test_a_secret_in_place_of_a_variables_name_is_not_printed(app, local, upstream, secret):
    registries = {"python": {"url": upstream.registries["python"], "credentials_env": secret}}
    block = local.profile(
        {"package_install": {"timeout": 30}}, package_registries=registries, **installers.block()
    )
    write_config(app.directory, sandbox_block(block))

    for arguments in (["check", "--live"], ["run", "-i", "lab-app"]):
        code, text = run_cli(app, *arguments, as_json=False)
        assert code != 0 and "credentials_env" in text and "s3cret" not in text


def test_check_shows_every_key_of_a_registry_but_no_secret(app):
    private = {
        "url": "https://ci:s3cret@private.example.com/simple/",
        "packages": ["acme-*"],
        "require_hashes": False,
        "dates_from": "https://ci:s3cret@mirror.example.com/simple/",
    }
    other = {"url": "https://mirror.example.com/simple/", "credentials_command": ["print-token", "s3cret"]}
    block = {"package_registries": {"python": [private, other]}}
    app.load({"type": "docker", "policy": {"package_install": {"min_release_age": "7d"}}, "docker": block})

    code, text = run_cli(app, "check", as_json=False)

    assert code == 0
    assert [
        key for key in ("acme-*", "require_hashes", "dates_from", "credentials_command") if key not in text
    ] == []


def test_run_copies_a_project_in_and_installs_it(app, gateway, upstream, docker, tmp_path):
    upstream.add_wheel("lab-test", "1.0")
    project = tmp_path / "project"
    (project / ".venv").mkdir(parents=True)
    (project / "pyproject.toml").write_text(
        '[project]\nname = "own"\nversion = "1"\noptional-dependencies = {test = ["lab-test"]}'
    )
    (project / "own.py").write_text("#!/usr/bin/env python\nimport lab_test; print(lab_test.VERSION)")
    (project / "own.py").chmod(0o755)
    managers.publish_wheels(upstream, "setuptools")
    gateway(
        {"build_from_source": ["docopt"], "allow_scripts": {"node": ["esbuild"]}},
        backend=docker,
        hardened=True,
    )

    code, document = run_cli(app, "run", "--project", project, "--group", "test", "./own.py; ls")

    assert (code, document["result"]["stdout"]) == (0, "1.0\nown.egg-info\nown.py\npyproject.toml\n"), (
        document
    )
    assert [line["name"] for line in document["project"]["installed"]] == ["lab-test"]
    claims = run_cli(app, "check", as_json=False)[1]
    assert "build_from_source: [docopt]" in claims and "allow_scripts: [esbuild]" in claims
