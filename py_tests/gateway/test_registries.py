"""Registries as they are: unsteady, private, several at once, and short of hashes, dates or metadata."""

import base64
import hashlib
import json
import sys

import pytest
from test_installs import blocked, receipt

from lab import installers
from lab.servers import serve
from lab.upstream import Upstream

each_ecosystem = pytest.mark.parametrize("ecosystem", ["python", "node"])


@pytest.fixture
def public():
    """A second index."""
    public = Upstream()
    with serve(public.handler()) as public.url:
        yield public


@pytest.fixture
def start(gateway):
    """Starts the gateway for one ecosystem, whose registry is `entries`. uv is the quicker python installer."""

    def start(ecosystem, entries, **install):
        block = installers.block(python=installers.UV) | {"package_registries": {ecosystem: entries}}
        manager = gateway({"ecosystems": [ecosystem]} | install, **block)
        return lambda *specs: manager.install_packages(list(specs), ecosystem=ecosystem)

    return start


def publish(upstream, name, version="1.0.0", needs=(), **fields):
    """Adds a release to both ecosystems, and gives its hashes."""
    return {
        "python": upstream.add_wheel(name, version, needs, **fields),
        "node": upstream.add_npm(name, version, dependencies=dict.fromkeys(needs, "*"), **fields),
    }


def asked(upstream, part):
    return sum(part in path for path, _ in upstream.requests)


@each_ecosystem
async def test_passing_faults_are_retried(gateway, upstream, ecosystem):
    upstream.add_wheel("lab-app", "1.0.0", ["lab-binary"])
    upstream.add_npm("lab-app", "1.0.0", optionalDependencies={"lab-binary": "1"})
    publish(upstream, "lab-binary")
    upstream.faults |= {"/files/lab_b": ["reset", "cut"], "/files/lab-b": ["reset", "cut"]}
    upstream.faults |= {"/files/": [502], "/lab-app": ["reset", 503], "/lab-binary": [500]}

    result = await gateway().install_packages(["lab-app"], ecosystem=ecosystem)

    assert (receipt(result), result.notice) == (["lab-app 1.0.0", "lab-binary 1.0.0"], None)


async def test_it_tries_as_often_as_pip(start, upstream):
    publish(upstream, "lab-app")
    upstream.faults["/simple/"] = [503] * 5

    assert receipt(await start("python", upstream.registries["python"])("lab-app")) == ["lab-app 1.0.0"]


async def test_retry_after_is_waited_for(start, upstream):
    publish(upstream, "lab-app")
    upstream.faults["/simple/"] = "throttle"

    assert receipt(await start("python", upstream.registries["python"])("lab-app")) == ["lab-app 1.0.0"]
    assert asked(upstream, "/simple/lab-app") == 2


@pytest.mark.parametrize("serves_ranges", [True, False])
async def test_a_cut_download_is_resumed_or_begun_again(gateway, upstream, serves_ranges):
    digest = upstream.add_wheel("lab-app", "1.0", files={"padding": "x" * 400_000})
    upstream.faults["/files/"], upstream.serves_ranges = ["cut", "cut"], serves_ranges
    manager = gateway(max_install_bytes=500_000, **installers.block(python=installers.UV))

    result = await manager.install_packages(["lab-app"])

    assert receipt(result) == ["lab-app 1.0"] and result.installed[0].hash == digest
    assert not serves_ranges or 0 < upstream.ranges[0] < upstream.ranges[1]


async def test_an_optional_package_that_never_arrives_is_named(gateway, upstream):
    upstream.add_npm("lab-app", "1.0.0", optionalDependencies={"lab-binary": "1"})
    upstream.add_npm("lab-binary", "1.0.0")
    upstream.faults["/files/lab-binary"] = "tamper"

    result = await gateway({"timeout": 15}).install_packages(["lab-app"], ecosystem="node")

    assert receipt(result) == ["lab-app 1.0.0"] and "lab-binary: " in result.notice


@each_ecosystem
async def test_an_archive_sent_as_gzip_encoded_is_hashed_as_stored(start, upstream, ecosystem):
    upstream.add_source("lab-app", "1.0.0")
    upstream.add_npm("lab-app", "1.0.0")
    upstream.file_headers["Content_Encoding"] = "gzip"

    result = await start(ecosystem, upstream.registries[ecosystem], install_scripts=True)("lab-app")

    assert receipt(result) == ["lab-app 1.0.0"]


async def test_missing_metadata_files_are_made_from_the_wheel(gateway, upstream, any_python_installer):
    upstream.add_wheel("lab-app", "1.0", ["lab-words"], with_metadata=True)
    upstream.add_wheel("lab-words", "1.0", ["lab-more"], **{"core-metadata": True})
    upstream.add_wheel("lab-more", "1.0")
    upstream.faults[".metadata"] = 404

    result = await gateway(**any_python_installer).install_packages(["lab-app"])

    assert (receipt(result), result.notice) == (["lab-app 1.0", "lab-more 1.0", "lab-words 1.0"], None)


@pytest.mark.parametrize("cache_bytes", [10**9, 1], ids=["cached", "uncached"])
async def test_backtracking_fetches_and_counts_each_wheel_once(gateway, upstream, cache_bytes):
    padding = {"padding": "x" * 100_000}
    upstream.add_wheel("lab-words", "1.0")
    for version in range(1, 5):
        upstream.add_wheel("lab-app", f"{version}.0", [f"lab-words=={version}.0"], files=padding)
    limits = {"max_install_bytes": 450_000, "package_cache_bytes": cache_bytes}

    result = await gateway(**limits, **installers.block(python=installers.UV)).install_packages(["lab-app"])

    assert receipt(result) == ["lab-app 1.0", "lab-words 1.0"]
    assert len(upstream.downloads()) == len(set(upstream.downloads())) == 5


@pytest.mark.parametrize("listing", ["md5", "none", "md5-html", "none-html", "npm"])
async def test_a_file_with_no_usable_hash_needs_require_hashes_off(start, upstream, cache, listing):
    publish(upstream, "lab-app")
    ecosystem = "node" if listing == "npm" else "python"
    content = upstream.files["lab-app-1.0.0.tgz" if listing == "npm" else "lab_app-1.0.0-py3-none-any.whl"]
    upstream.projects["lab-app"][0]["hashes"] = (
        {"md5": hashlib.md5(content).hexdigest()} if "md5" in listing else {}
    )
    del upstream.documents["lab-app"]["versions"]["1.0.0"]["dist"]["integrity"]
    upstream.serves_json, url = "html" not in listing, upstream.registries[ecosystem]
    assert "require_hashes" in blocked(await start(ecosystem, url)("lab-app"))

    result = await start(ecosystem, {"url": url, "require_hashes": False})("lab-app")

    assert (receipt(result), result.notice) == (["lab-app 1.0.0"], None)
    assert result.installed[0].hash == f"sha256:{hashlib.sha256(content).hexdigest()}"
    assert list(cache.glob("sha*")) == []


async def test_a_listed_hash_is_still_checked_with_require_hashes_off(start, upstream):
    publish(upstream, "lab-app")
    upstream.faults["/files/"] = "tamper"
    install = start("python", {"url": upstream.registries["python"], "require_hashes": False}, timeout=10)

    assert "does not match the registry's hash" in blocked(await install("lab-app"))


@each_ecosystem
async def test_a_date_is_borrowed_only_for_the_same_file(start, upstream, public, ecosystem):
    for version, age in [("1.0.0", 30), ("2.0.0", 1), ("3.0.0", 30)]:
        publish(public, "lab-app", version, age=age)
        publish(upstream, "lab-app", version, needs=["lab-planted"] if version == "3.0.0" else [])
    for version in ("1.0.0", "2.0.0"):  # Archives hold the time when they were made, so these are copied.
        at = int(version[0]) - 1
        public.projects["lab-app"][at]["hashes"] = upstream.projects["lab-app"][at]["hashes"]
        public.documents["lab-app"]["versions"][version] = upstream.documents["lab-app"]["versions"][version]
    upstream.remove_dates()
    publish(upstream, "lab-dated")
    url = upstream.registries[ecosystem]
    assert "dates_from" in blocked(await start(ecosystem, url, min_release_age="7d")("lab-app"))
    install = start(ecosystem, {"url": url, "dates_from": public.registries[ecosystem]}, min_release_age="7d")

    result = await install("lab-app", "lab-dated")

    assert receipt(result) == ["lab-app 1.0.0", "lab-dated 1.0.0"]
    assert "lab-app: 3.0.0" in result.notice and "gives no date" in result.notice
    pinned = await install("lab-app@2.0.0" if ecosystem == "node" else "lab-app==2.0.0")
    assert "2.0.0 hidden by min_release_age (7d)" in blocked(pinned)
    assert (public.downloads(), asked(public, "lab-dated"), asked(upstream, "lab-planted")) == ([], 0, 0)


@pytest.mark.parametrize(
    ("secret", "header"),
    [
        ("s3cret-{}", "Bearer {}".format),
        ("ci:s3cret-{}", lambda pair: f"Basic {base64.b64encode(pair.encode()).decode()}"),
    ],
    ids=["token", "password"],
)
async def test_the_credentials_command_is_run_again_on_a_401(
    start, upstream, tmp_path, caplog, secret, header
):
    for name in ("lab-a", "lab-b", "lab-c"):
        publish(upstream, name)
    command = ["sh", "-c", f"echo >>{tmp_path}/runs; cat {tmp_path}/token"]
    install = start("python", {"url": upstream.registries["python"], "credentials_command": command})
    runs = []

    for name, generation in [("lab-a", 1), ("lab-b", 1), ("lab-c", 2)]:
        (tmp_path / "token").write_text(f"{secret.format(generation)}\n")
        upstream.authorization = header(secret.format(generation))
        assert receipt(await install(name)) == [f"{name} 1.0.0"]
        runs.append(len((tmp_path / "runs").read_text()))
    upstream.authorization = "revoked"
    refused = await install("lab-d")

    assert runs == [1, 1, 2]
    assert "credentials" in blocked(refused) and "s3cret" not in f"{refused}{caplog.text}"


async def test_a_credentials_command_that_fails_is_named_and_not_quoted(start, upstream, caplog):
    publish(upstream, "lab-app")
    command = [sys.executable, "-c", "print('s3' + 'cret'); exit(3)"]
    install = start(
        "python", {"url": upstream.registries["python"], "credentials_command": command}, timeout=10
    )

    result = await install("lab-app")

    assert "credentials_command" in blocked(result) and "s3cret" not in f"{result}{caplog.text}"
    assert upstream.requests == []


@each_ecosystem
@pytest.mark.parametrize("order", [1, -1], ids=["private-first", "private-last"])
async def test_pinned_names_come_from_their_index_alone(
    start, upstream, public, monkeypatch, ecosystem, order
):
    digest = publish(upstream, "acme-billing", needs=["humanize"])[ecosystem]
    publish(upstream, "humanize", "9.0.0")
    for name, version in [("humanize", "1.0.0"), ("acme-billing", "9.0.0"), ("acme-squat", "1.0.0")]:
        publish(public, name, version)
    upstream.authorization = "Bearer s3cret"
    monkeypatch.setenv("LAB_LOGIN", "s3cret")
    private = {"url": upstream.registries[ecosystem], "packages": ["acme-*"], "credentials_env": "LAB_LOGIN"}
    install = start(ecosystem, [private, public.registries[ecosystem]][::order])

    result = await install("Acme_Billing" if ecosystem == "python" else "acme-billing")

    assert receipt(result) == ["acme-billing 1.0.0", "humanize 1.0.0"] and result.installed[0].hash == digest
    assert "acme-squat: no such package exists" in blocked(await install("acme-squat"))
    assert (asked(public, "acme"), asked(upstream, "humanize")) == (0, 0)
    assert {sent for _, sent in public.requests} == {None}


@each_ecosystem
async def test_the_first_index_with_a_project_serves_it_and_none_that_fails_is_skipped(
    start, upstream, public, ecosystem
):
    publish(upstream, "lab-app", needs=["lab-words"])
    for name in ("lab-app", "lab-words", "lab-later"):
        publish(public, name, "2.0.0")
    install = start(ecosystem, [upstream.registries[ecosystem], public.registries[ecosystem]], timeout=8)
    assert receipt(await install("lab-app")) == ["lab-app 1.0.0", "lab-words 2.0.0"]
    upstream.faults["lab-later"] = 503

    assert "answered 503" in blocked(await install("lab-later"))
    assert asked(public, "lab-later") == 0


@each_ecosystem
async def test_a_403_means_absent_only_where_other_pages_answer(start, upstream, public, ecosystem):
    publish(upstream, "is-number")
    publish(public, "lab-app")
    upstream.absent_status = 403
    entries = [upstream.registries[ecosystem], public.registries[ecosystem]]
    install = start(ecosystem, entries)

    assert receipt(await install("lab-app")) == ["lab-app 1.0.0"]
    assert "lab-typo: no such package exists" in blocked(await install("lab-typo"))
    upstream.faults["/"] = 403
    notice = blocked(await start(ecosystem, entries)("lab-app"))
    assert "credentials" in notice and "no such package" not in notice


@pytest.mark.parametrize("name", ["lab-app", "@lab/app"])
async def test_a_mirror_serves_tarballs_that_it_lists_at_the_public_registry(start, upstream, public, name):
    upstream.add_npm(name, "1.0.0")
    filename = f"{name.rpartition('/')[2]}-1.0.0.tgz"
    (upstream.files[filename],) = upstream.files.values()
    upstream.documents[name]["versions"]["1.0.0"]["dist"]["tarball"] = f"{public.url}/{name}/-/{filename}"

    result = await start("node", f"{upstream.url}/repository/npm/")(name)

    assert (receipt(result), public.requests) == ([f"{name} 1.0.0"], [])


async def test_a_tarball_that_only_another_host_has_is_fetched_there(start, upstream, public):
    public.add_npm("lab-app", "1.0.0")
    upstream.documents = public.documents

    assert receipt(await start("node", upstream.registries["node"])("lab-app")) == ["lab-app 1.0.0"]


@pytest.mark.parametrize("spec", ["lab-app", "lab-app@latest"])
async def test_a_tag_that_moves_down_skips_a_deprecated_release(start, upstream, spec):
    upstream.add_npm("lab-app", "1.0.0")
    upstream.add_npm("lab-app", "1.1.0", deprecated="broken")
    upstream.add_npm("lab-app", "1.2.0", age=0)

    result = await start("node", upstream.registries["node"], min_release_age="7d")(spec)

    assert receipt(result) == ["lab-app 1.0.0"]


async def test_a_list_of_indexes_loads_from_a_variable(start, upstream, public, monkeypatch):
    publish(upstream, "acme-billing", needs=["humanize"])
    publish(public, "humanize")
    entries = [{"url": upstream.registries["python"], "packages": ["acme-*"]}, public.registries["python"]]
    variable = "AK_SANDBOX__PROFILES__DEFAULT__LOCAL_SUBPROCESS__PACKAGE_REGISTRIES__PYTHON"
    monkeypatch.setenv(variable, json.dumps(entries))

    assert len(receipt(await start("python", f"{upstream.url}/wrong/")("acme-billing"))) == 2
