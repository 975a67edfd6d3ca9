"""A sandbox uses a key that it cannot read."""

import json
import logging
import shutil
import sysconfig
import textwrap

import pytest
from agentkernel.sandbox import ExecutionManager
from pydantic import ValidationError

from lab import installers
from lab.agent import ScriptedAgent
from lab.app import reset_host
from lab.keyed import KEY, serve_keyed
from lab.outside import ADDRESS, NAME
from lab.servers import unavailable
from test_cli import run_cli

POLICY = {"network_egress": "allowlist", "network_allow": [NAME, "other.lab.test", ADDRESS]}
# Prints the status, the head and the body, or the proxy's refusal.
ASK = """
import os, ssl, urllib.error, urllib.request, zlib
HELD = os.environ['CRM_KEY']
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT  # As Python has it from 3.13.
def ask(url, method='GET', data=None, **headers):
    headers = {name.replace('_', '-'): value for name, value in headers.items()} or {'Authorization': f'Bearer {HELD}'}
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method), context=context, timeout=30)
    except urllib.error.HTTPError as error:
        reply = error
    body = zlib.decompress(reply.read(), 47) if reply.headers['Content-Encoding'] else reply.read()
    print(reply.status, reply.reason, dict(reply.headers), body.decode().strip())
"""


@pytest.fixture
def site(outside, tmp_path, monkeypatch):
    with serve_keyed(tmp_path / "keyed") as site:
        monkeypatch.setenv("SSL_CERT_FILE", site.certificate)
        monkeypatch.setenv("LAB_KEY", KEY)
        yield site


def secret(**keys):
    source = {} if keys.keys() & {"from_command", "from_secret"} else {"from_env": "LAB_KEY"}
    return {"secrets": {"CRM_KEY": source | {"hosts": [NAME]} | keys}}


async def ask(manager, site, code):
    result = await manager.execute(
        code=f"URL, PLAIN = {site.url!r}, {site.plain!r}\n{ASK}{textwrap.dedent(code)}"
    )
    assert result.exit_code == 0, result
    assert "0123456789" not in result.model_dump_json()
    return result


def statuses(result):
    return [int(line.split()[0]) for line in result.stdout.splitlines()]


async def test_the_host_gets_the_key_and_the_sandbox_and_the_logs_never_do(
    app, sealed, site, audit_log, caplog
):
    caplog.set_level(logging.DEBUG, "ak")
    manager = app.start(sealed.profile(POLICY, **secret()), **audit_log.keys)

    result = await ask(manager, site, "ask(URL + '/echo')")
    everywhere = await manager.execute(
        command="env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -rs 0123456789abcdef /tmp ~ ."
    )

    assert statuses(result) == [200] and site.keys_seen() == [KEY] and result.notice is None
    assert "CRM_KEY=ak-placeholder-CRM_KEY-" in everywhere.stdout
    assert KEY not in everywhere.stdout + audit_log.path.read_text() + caplog.text
    assert [event["secrets"] for event in audit_log.events("egress")] == [["CRM_KEY"]]


async def test_the_usual_clients_send_it_with_no_settings(app, bubblewrap, site):
    node = installers.DIRECTORY / "node/package"
    if not (node.exists() and shutil.which("curl")):
        unavailable("this needs curl and py_tests/lab/installers.sh")
    packages = sysconfig.get_path("purelib")
    block = {"read_only_paths": [str(node), packages], "env": {"PYTHONPATH": packages}}
    manager = app.start(bubblewrap.profile(POLICY, **block, **secret()))
    aiohttp = """import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession(trust_env=True) as web, web.get('URL', headers={'X-Api-Key': '$CRM_KEY'}) as reply:
        print(await reply.text())
asyncio.run(main())"""
    clients = [
        'curl -fsS --compressed -H "Authorization: Bearer $CRM_KEY" URL',
        'curl -fsS -u "me:$CRM_KEY" URL',
        "python -c \"import requests; print(requests.get('URL', auth=('me', '$CRM_KEY')).text)\"",
        "python -c \"import httpx; print(httpx.post('URL', headers={'X-Api-Key': '$CRM_KEY'}, content='welcome').text)\"",
        f'python -c "{aiohttp}"',
        f"{node}/bin/node -e \"fetch('URL', {{headers: {{'x-api-key': '$CRM_KEY'}}}}).then(r => r.text()).then(console.log)\"",
    ]

    clients += ['wget -qO- --header "X-Api-Key: $CRM_KEY" URL'] if shutil.which("wget") else []

    for client in clients:
        result = await manager.execute(command=client.replace("URL", site.url))
        assert (result.stdout.strip(), result.notice) == ("welcome", None), (client, result.stderr)


async def test_git_clones_with_a_token_that_cannot_push(app, bubblewrap, site):
    site.add_repository()
    paths = ["/repo.git/info/refs", "/repo.git/git-upload-pack"]
    manager = app.start(bubblewrap.profile(POLICY, **secret(paths=paths)))
    remote = site.url.replace("://", "://git:$CRM_KEY@")

    cloned = await manager.execute(command=f"git clone -q {remote}/repo.git && git -C repo log --format=%s")
    pushed = await manager.execute(command="cd repo && git commit -qm more --allow-empty && git push")

    assert (cloned.stdout, cloned.notice) == ("private\n", None), cloned.stderr
    assert pushed.exit_code != 0 and "may not have that secret" in pushed.notice
    assert ("POST", "/repo.git/git-receive-pack", KEY) not in site.requests


async def test_a_key_that_the_host_gives_back_is_the_placeholder_again(app, bubblewrap, site):
    manager = app.start(bubblewrap.profile(POLICY, **secret()))

    result = await ask(
        manager,
        site,
        """
        import base64
        for query in ('', 'piece=1', 'coding=gzip&piece=3', 'coding=deflate'):
            ask(f'{URL}/echo?{query}')
        ask(URL + '/echo', Authorization='Basic ' + base64.b64encode(f'me:{HELD}'.encode()).decode())
        ask(URL + '/echo', X_Api_Key=HELD, Range='bytes=0-9')
        ask(URL + '/stored', Accept='*/*')
        ask(URL + '/echo?coding=br')
        """,
    )

    *scrubbed, unreadable = result.stdout.splitlines()
    assert statuses(result) == [200] * 7 + [502] and "coding that was not asked for" in unreadable
    assert all("ak-placeholder-CRM_KEY" in line for line in scrubbed) and "s3cret" not in result.stdout
    assert "'gzip'" in scrubbed[2] and "'deflate'" in scrubbed[3]
    assert "Basic bWU6YWstcGxhY2Vob2xkZXIt" in scrubbed[4] and "Range was left out" in result.notice


async def test_a_body_may_end_with_its_connection_unless_it_was_to_be_longer(app, bubblewrap, site):
    manager = app.start(bubblewrap.profile(POLICY, **secret()))

    result = await ask(
        manager,
        site,
        """
        import http.client
        ask(URL + '/hang-up')
        try:
            ask(URL + '/hang-up?100')
        except (http.client.HTTPException, OSError):
            print('cut')
        """,
    )

    assert result.stdout.endswith("all of it\ncut\n")


async def test_a_placeholder_anywhere_else_is_refused_and_a_body_is_left_alone(
    app, bubblewrap, site, audit_log
):
    manager = app.start(
        bubblewrap.profile(POLICY, **secret(methods=["get", "POST"], paths=["/v1/*"])), **audit_log.keys
    )

    refused = await ask(
        manager,
        site,
        """
        ask(URL + '/admin')
        ask(URL + '/v1/%2e%2e/admin')
        ask(URL + '/v1/a', 'DELETE')
        ask(URL + '/v1/a', X_Api_Key=HELD, X_HTTP_Method_Override='DELETE')
        ask(URL + '/v1/a', X_Api_Key=HELD, Host='other.lab.test')
        ask(URL + '/v1/a', X_Api_Key=HELD, Upgrade='websocket')
        ask(PLAIN + '/v1/a')
        ask(f'{URL}/v1/a?key={HELD}', Accept='*/*')
        """,
    )
    assert statuses(refused) == [403] * 8 and site.requests == []
    assert (
        f"$CRM_KEY works only in the headers of GET, POST requests to https://{NAME} at /v1/*"
        in refused.notice
    )
    assert [event["outcome"] for event in audit_log.events("egress")] == ["denied"] * 8

    passed = await ask(
        manager, site, "ask(URL + '/v1/a', 'POST', HELD.encode()); ask(URL + '/admin', Accept='*/*')"
    )
    assert statuses(passed) == [200, 401] and site.keys_seen() == [KEY, None]


async def test_another_host_is_not_decrypted_and_one_that_is_not_verified_gets_nothing(
    app, bubblewrap, site, outside
):
    manager = app.start(bubblewrap.profile(POLICY, **secret()))
    await manager.upload("site.pem", (site.folder / "certificate.pem").read_bytes())

    result = await ask(
        manager,
        site,
        f"""
        ask('https://{NAME}:{outside.https}/')
        context = ssl.create_default_context(cafile='site.pem')
        ask(URL.replace('{NAME}', 'other.lab.test'))
        """,
    )

    assert statuses(result) == [502, 401] and "could not verify its TLS" in result.notice
    assert outside.requests == [] and site.keys_seen()[0].startswith("ak-placeholder-")


@pytest.mark.parametrize("source", ["from_env", "from_secret", "from_command"])
async def test_a_changed_value_needs_no_restart(app, bubblewrap, site, source, tmp_path, monkeypatch):
    (file := tmp_path / "key").write_text(f"{KEY}\n")
    manager = app.start(
        bubblewrap.profile(
            POLICY, **secret(**{source: ["cat", str(file)] if source == "from_command" else "LAB_KEY"})
        )
    )
    assert statuses(await ask(manager, site, "ask(URL)")) == [200]

    site.key = "the-next-0123456789"
    monkeypatch.setenv("LAB_KEY", site.key)
    file.write_text(site.key)

    # The first may still have the old one, whose refusal has the worker read it again.
    assert statuses(await ask(manager, site, "ask(URL); ask(URL + '/echo')"))[-1] == 200


async def test_a_missing_value_is_named_and_nothing_is_sent(app, bubblewrap, site, monkeypatch):
    monkeypatch.delenv("LAB_KEY")
    manager = app.start(bubblewrap.profile(POLICY, **secret()))

    result = await ask(manager, site, "ask(URL)")
    code, report = run_cli(app, "check", "--live")

    assert statuses(result) == [502] and site.requests == []
    assert "no value for the secret CRM_KEY, as its from_env names nothing that is set" in result.notice
    assert code == 1 and "the secret CRM_KEY can be read" in report["profiles"]["default"]["errors"][0]


async def test_a_process_goes_on_using_it_through_another_worker(app, bubblewrap, site, tmp_path):
    manager = app.start(
        bubblewrap.profile(POLICY, stateful=True, **secret()), state_dir=str(tmp_path / "state")
    )
    await ask(manager, site, "ask(URL)")

    reset_host()
    result = await ExecutionManager.get().execute(code="ask(URL)")

    assert statuses(result) == [200], result


async def test_under_open_egress_a_pod_gains_the_proxy(app, kubernetes, site):
    manager = app.start(kubernetes.profile(**secret()))

    result = await ask(manager, site, "ask(PLAIN)")

    assert statuses(result) == [403] and "without TLS" in result.notice


async def test_the_model_and_check_are_told_where_it_works(app, bubblewrap, site):
    app.start(bubblewrap.profile(POLICY, **secret(methods=["GET"])))
    await (agent := ScriptedAgent()).run()

    code, report = run_cli(app, "check")

    scope = f"GET requests to https://{NAME}"
    assert "$CRM_KEY stands for a key" in agent.prompt and scope in agent.prompt
    assert code == 0 and scope in json.dumps(report["profiles"]["default"]["enforced"])


@pytest.mark.parametrize(
    ("kind", "policy", "block", "message"),
    [
        ("local_subprocess", {}, secret(), "cannot enforce secrets"),
        ("docker", {"network_egress": "deny"}, secret(), "permits none of its hosts"),
        ("docker", POLICY, secret(hosts=["example.com"]), "permits none of its hosts"),
        ("docker", POLICY, secret(hosts=[f"https://{NAME}"]), "no scheme or path"),
        ("docker", POLICY, secret(from_env="s3cret-value"), "not the value"),
        ("docker", POLICY, secret(from_command=["cat"], from_env="A"), "exactly one"),
        ("docker", POLICY, secret(path="/v1"), "did you mean 'paths'"),
        ("docker", POLICY, secret() | {"env": {"CRM_KEY": "s3cret"}}, "where the model can read it"),
        ("docker", POLICY, secret() | {"resident_runner": False}, "needs the proxy"),
        ("docker", POLICY, {"secrets": {"CRM_KEY": "s3cret"}}, "value is not written here"),
    ],
)
async def test_a_secret_that_cannot_be_held_is_an_error_at_load(app, kind, policy, block, message):
    with pytest.raises(ValidationError, match=message) as error:
        app.load({"type": kind, "policy": policy, kind: block})

    assert "s3cret" not in str(error.value)


async def test_variables_can_add_a_secret_and_change_one(app, monkeypatch):
    block = "AK_SANDBOX__PROFILES__DEFAULT__DOCKER__SECRETS"
    monkeypatch.setenv(f"{block}__CRM_KEY__FROM_ENV", "OTHER")
    monkeypatch.setenv(f"{block}__NEW_KEY", json.dumps({"from_env": "NEW", "hosts": NAME}))

    secrets = (
        app.load({"type": "docker", "policy": POLICY, "docker": secret()}).profiles["default"].docker.secrets
    )

    assert {name: (one.from_env, one.hosts) for name, one in secrets.items()} == {
        "CRM_KEY": ("OTHER", [NAME]),
        "NEW_KEY": ("NEW", [NAME]),
    }
