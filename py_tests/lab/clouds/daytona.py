"""Daytona's API and its daemon."""

import json
import os
import signal
import subprocess
import sys

from lab.clouds.base import KEY, StandIn

FIELDS = {"organizationId": "o", "user": "u", "public": False, "networkBlockAll": False, "target": "t"}
SIZES = {"cpu": 1, "gpu": 0, "memory": 1, "disk": 1}
LISTS = ("networkAllowList", "domainAllowList")


class Daytona(StandIn):
    state_of_new = "started"

    def environment(self):
        return {"DAYTONA_API_KEY": KEY, "DAYTONA_API_URL": self.url, "DAYTONA_USE_DEPRECATED_POLLING": "true"}

    def routes(self):
        return [
            ("POST /sandbox", self.create),
            (r"(GET|POST|DELETE) /sandbox/([\w-]+)(?:/start)?", self.manage),
            (r"POST /sandbox/(\w+)/network-settings", self.update_network),
            (r"(?:GET|POST) /toolbox/(\w+)/(.*)", self.inside),
        ]

    def create(self, request):
        self.describe(request, self.new_sandbox(**json.loads(request.body), state=self.state_of_new))

    def describe(self, request, sandbox):
        keys = ("id", "name", "state", "env", "labels", "networkBlockAll", *LISTS, *SIZES)
        known = {key: sandbox[key] for key in keys if sandbox.get(key) is not None}
        request.json(200, FIELDS | SIZES | known | {"toolboxProxyUrl": f"{self.url}/toolbox"})

    def manage(self, request, method, name):
        sandbox = next(
            (found for found in self.sandboxes.values() if name in (found["id"], found["name"])), None
        )
        if sandbox is None:
            return self.refuse(request, 404)
        if method == "DELETE":
            self.sandboxes.pop(sandbox["id"])["state"] = "destroyed"
        elif method == "POST":
            sandbox["state"] = "started"
        self.describe(request, sandbox)

    def update_network(self, request, sandbox_id):
        """A field that is left out stays as it was, but a list implies that not everything is blocked."""
        if (sandbox := self.sandboxes.get(sandbox_id)) is None:
            return self.refuse(request, 404)
        rules = json.loads(request.body)
        sandbox |= ({"networkBlockAll": False} if any(map(rules.get, LISTS)) else {}) | rules
        self.describe(request, sandbox)

    def reachable(self, sandbox):
        """What its rules let it reach, or None if that is everything."""
        listed = {entry for key in LISTS for entry in (sandbox.get(key) or "").split(",") if entry}
        return set() if sandbox.get("networkBlockAll") else listed or None

    def inside(self, request, sandbox_id, action):
        if self.sandboxes.get(sandbox_id, {}).get("state") != "started":
            return self.refuse(request, 400 if sandbox_id in self.sandboxes else 404)
        home = self.directory / sandbox_id
        if action.startswith("process/"):
            self.run(request, sandbox_id, json.loads(request.body))
        elif action == "files/bulk-upload":
            name, content = request.form()
            (home / name.decode()).parent.mkdir(parents=True, exist_ok=True)
            (home / name.decode()).write_bytes(content)
            request.json(200, {})
        elif action == "files/bulk-download":
            head = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="file"\r\n\r\n'
            content = (home / json.loads(request.body)["paths"][0]).read_bytes()
            request.reply(
                200, head + content + b"\r\n--cut--\r\n", Content_Type="multipart/form-data; boundary=cut"
            )
        elif (path := home / request.query["path"]).exists():
            texts = dict.fromkeys(
                ["group", "modTime", "mode", "modifiedAt", "name", "owner", "permissions"], ""
            )
            request.json(200, texts | {"isDir": path.is_dir(), "size": path.stat().st_size})
        else:
            self.refuse(request, 404)

    def run(self, request, sandbox_id, job):
        """Like the daemon, this kills the process group at its limit, and nothing if the caller leaves."""
        argv = [sys.executable, "-c", job["code"]] if "code" in job else ["bash", "-c", job["command"]]
        process = self.spawn(argv, sandbox_id, job.get("envs"), stderr=subprocess.STDOUT)
        try:
            output, _ = process.communicate(timeout=job["timeout"] or None)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return self.refuse(request, 408)
        request.json(200, {"exitCode": process.returncode, "result": output.decode(errors="replace")})
