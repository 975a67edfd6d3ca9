"""E2B's API, its daemon and its code server."""

import base64
import json
import os
import select
import struct
import subprocess
import sys
import time

from lab.clouds.base import KEY, StandIn

KERNEL = """
import json, sys, traceback
class Lines:
    def __init__(self, kind): self.kind = kind
    def write(self, text): send(type=self.kind, text=text, timestamp=0)
    def flush(self): pass
def send(**message): print(json.dumps(message), file=sys.__stdout__, flush=True)
sys.stdout, sys.stderr, variables = Lines("stdout"), Lines("stderr"), {}
for line in sys.stdin:
    try:
        exec(json.loads(line), variables)
    except Exception as error:
        send(type="error", name=type(error).__name__, value=str(error), traceback=traceback.format_exc())
    send(type="end_of_execution")
"""
IDENTITY = {"templateID": "t", "clientID": "c", "envdVersion": "0.5.0"}
SIZES = {"cpuCount": 1, "memoryMB": 512, "diskSizeMB": 512}
LIFE = {
    "state": "running",
    "startedAt": "2030-01-01T00:00:00Z",
    "endAt": "2030-01-01T01:00:00Z",
    "expiresAt": None,
    "pausedRetentionSeconds": None,
}


class E2B(StandIn):
    def environment(self):
        return {
            "E2B_API_KEY": KEY,
            "E2B_API_URL": self.url,
            "E2B_SANDBOX_URL": self.url,
            "E2B_HTTP_VERSION": "1.1",
        }

    def routes(self):
        return [
            ("POST /v2/sandboxes", self.create),
            (r"POST /v2/sandboxes/([\w-]+)/connect", self.connect),
            (
                r"POST /sandboxes/([\w-]+)/timeout",
                lambda request, found: self.acknowledge(request, self.sandboxes.get(found)),
            ),
            (
                r"DELETE /sandboxes/([\w-]+)",
                lambda request, found: self.acknowledge(request, self.sandboxes.pop(found, None)),
            ),
            (r"GET /sandboxes/([\w-]+)", self.describe),
            (r"PUT /sandboxes/([\w-]+)/network", self.update_network),
            ("(?:GET|POST) (/.*)", self.inside),
        ]

    def create(self, request):
        self.connect(request, self.new_sandbox(**json.loads(request.body))["id"], 201)

    def connect(self, request, sandbox_id, status=200):
        if sandbox_id not in self.sandboxes:
            return self.refuse(request, 404)
        request.json(status, IDENTITY | {"sandboxID": sandbox_id})

    def describe(self, request, sandbox_id):
        if (sandbox := self.sandboxes.get(sandbox_id)) is None:
            return self.refuse(request, 404)
        egress = {"allowInternetAccess": sandbox.get("allow_internet_access")}
        egress |= {"network": sandbox["network"]} if "network" in sandbox else {}
        request.json(200, IDENTITY | SIZES | LIFE | egress | {"sandboxID": sandbox_id})

    def update_network(self, request, sandbox_id):
        """The rules replace the earlier ones, and a field that is left out is cleared."""
        if sandbox := self.sandboxes.get(sandbox_id):
            rules = json.loads(request.body)
            sandbox |= {"allow_internet_access": rules.pop("allow_internet_access", None), "network": rules}
        self.acknowledge(request, sandbox)

    def reachable(self, sandbox):
        """What its rules let it reach, or None if that is everything."""
        rules = sandbox.get("network", {})
        is_closed = sandbox.get("allow_internet_access") is False or "0.0.0.0/0" in rules.get("denyOut", ())
        return set(rules.get("allowOut", ())) if is_closed else None

    def acknowledge(self, request, sandbox):
        request.reply(204) if sandbox else self.refuse(request, 404)

    def inside(self, request, path):
        sandbox = self.sandboxes.get(request.headers["E2b-Sandbox-Id"])
        if sandbox is None:
            request.json(502, {"code": 502, "message": "The sandbox was not found"})
        elif path == "/process.Process/Start":
            self.run(request, sandbox)
        elif path == "/files":
            self.transfer(request, self.directory / sandbox["id"] / request.query["path"])
        elif path == "/health":
            request.reply(204)
        elif sandbox["templateID"] == "base":
            request.json(502, {"code": 502, "message": "The sandbox is running but port is not open"})
        elif path == "/execute":
            self.execute(request, sandbox)
        else:
            if path.endswith("/restart") and "kernel" in sandbox:
                sandbox.pop("kernel").kill()
            request.json(200, [{"id": "default", "language": "python", "cwd": "/"}])

    def run(self, request, sandbox):
        """Like the daemon, this kills only the process itself, and only at its deadline."""
        start = json.loads(request.body[5:])["process"]
        arguments = [argument for argument in start["args"] if argument != "-l"]
        process = self.spawn([start["cmd"], *arguments], sandbox["id"], start.get("envs"))
        deadline = time.monotonic() + int(request.headers["Connect-Timeout-Ms"]) / 1000
        write = request.stream("application/connect+json")

        def send(message, flags=0):
            write(struct.pack(">BI", flags, len(body := json.dumps(message).encode())) + body)

        send({"event": {"start": {"pid": process.pid}}})
        pipes = {process.stdout: "stdout", process.stderr: "stderr"}
        while pipes and (left := deadline - time.monotonic()) > 0:
            for pipe in select.select(pipes, [], [], left)[0]:
                if chunk := os.read(pipe.fileno(), 65536):
                    send({"event": {"data": {pipes[pipe]: base64.b64encode(chunk).decode()}}})
                else:
                    del pipes[pipe]
        if pipes:
            process.kill()
            send({"error": {"code": "deadline_exceeded", "message": "context deadline exceeded"}}, 2)
        else:
            send({"event": {"end": {"exitCode": process.wait(), "exited": True}}})
            send({}, 2)
        write(b"")

    def execute(self, request, sandbox):
        if "kernel" not in sandbox:
            sandbox["kernel"] = self.spawn(
                [sys.executable, "-c", KERNEL], sandbox["id"], stdin=subprocess.PIPE
            )
        kernel, write = sandbox["kernel"], request.stream("application/x-ndjson")
        kernel.stdin.write(json.dumps(json.loads(request.body)["code"]).encode() + b"\n")
        kernel.stdin.flush()
        while (line := kernel.stdout.readline()) and b'"end_of_execution"' not in line:
            write(line)
        write(b"")

    def transfer(self, request, path):
        if request.command == "POST":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(request.form()[0])
            request.json(200, [{"name": path.name, "type": "file", "path": str(path)}])
        else:
            request.reply(200, path.read_bytes()) if path.is_file() else self.refuse(request, 404)
