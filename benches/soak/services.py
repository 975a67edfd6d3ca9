"""The servers that the soak's deployment uses, and its config, which has every feature on."""

import contextlib

from lab import installers
from lab.channel import Channel
from lab.osv import record, write_exports
from lab.outside import ADDRESS, NAME, make_certificate
from lab.relay import Relay, dial_engine
from lab.servers import Handler, serve
from lab.upstream import Upstream
from terms import CALL_LIMIT, IDLE_TIMEOUT, INSTALL_LIMIT, PROFILES, RETAIN, REVOKED, secret_of


class Whose(Handler):
    """Answers with the profile whose key it was sent, and with that key, which the proxy must hide."""

    def do_GET(self):
        key = self.headers["Authorization"].removeprefix("Bearer ")
        owner = next((profile for profile in PROFILES if secret_of(profile) == key), "nobody")
        self.reply(200, f"{owner} {key}".encode())


def publish(upstream, channel):
    """Each application needs lab-lib, whose 2 is too young and whose 1.5 is malware."""
    for version, age in (("1.0.0", 100), ("1.5.0", 100), ("2.0.0", 1)):
        upstream.add_both("lab-lib", version, age=age)
    channel.add("lab-lib", "1.0.0")
    channel.add("lab-lib", "2.0.0", age=1)
    for name in ("lab-one", "lab-two", "lab-project", "lab-typed", REVOKED):
        upstream.add_both(name, "1.0.0", ["lab-lib"] * (name != "lab-typed"))
        channel.add(name, "1.0.0", ["lab-lib"])
    upstream.add_buildable("lab-built", "1.0.0")


class Services(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.upstream, self.channel = Upstream(), Channel()
        self.upstream.url = self.enter_context(serve(self.upstream.handler()))
        self.channel.url = self.enter_context(serve(self.channel.handler())) + "/channel/"
        publish(self.upstream, self.channel)
        self.relay = self.enter_context(Relay(dial_engine()))
        tls, _ = make_certificate(directory, f"DNS:{NAME}", "basicConstraints=critical,CA:FALSE")
        self.site = self.enter_context(serve(Whose, (ADDRESS, 0), tls)).replace(ADDRESS, NAME)
        write_exports(directory / "osv", [record("MAL-1", "lab-lib", versions=["1.5.0"])])

    def variables(self):
        return {f"KEY_{profile}": secret_of(profile) for profile in PROFILES} | {
            "DOCKER_HOST": f"tcp://127.0.0.1:{self.relay.port}",
            "SSL_CERT_FILE": str(self.directory / "certificate.pem"),
        }

    def profile(self, name):
        install = {
            "ecosystems": ["python", "node", "conda"],
            "timeout": INSTALL_LIMIT,
            "commands": True,
            "min_release_age": "7d",
            "build_from_source": True,
        }
        policy = {
            "timeout": CALL_LIMIT,
            "network_egress": "allowlist",
            "network_allow": [NAME, ADDRESS],
            "package_install": install,
        }
        block = {
            "hardened": True,
            "stateful": True,
            "warm_pool": 1,
            "job_timeout": CALL_LIMIT,
            "env": {"SITE": self.site},
            "secrets": {"KEY": {"from_env": f"KEY_{name}", "hosts": [NAME]}},
            "package_installers": installers.ON_PATH,
            "package_registries": self.upstream.registries | {"conda": self.channel.url},
            "package_advisories": {"path": str(self.directory / "osv")},
            "package_cache_dir": str(self.directory / "cache"),
        }
        own = {
            "docker": {"image": "ak-lab/full"},
            "bubblewrap": {"workdir": str(self.directory / "sandboxes")},
        }
        lifetime = {"idle_timeout": IDLE_TIMEOUT, "retain": f"{RETAIN} seconds"}
        return {"type": name, "policy": policy, name: block | own[name]} | lifetime

    def keys(self):
        """The keys of the `sandbox` block, but for its broker."""
        return {
            "profiles": {name: self.profile(name) for name in PROFILES},
            "default_profile": PROFILES[0],
            "state_dir": str(self.directory / "state"),
            "audit_log": str(self.directory / "audit.jsonl"),
        }
