"""What the stand-ins share: routes, sandboxes as directories, and faults to inject."""

import email.parser
import json
import os
import re
import subprocess
import time
import uuid
from urllib.parse import parse_qsl, urlsplit

from lab.servers import Handler

KEY = "e2b_" + "5ec2e7" * 6 + "0000"


class StandIn:
    """`faults` maps part of a request's name to a status, to "drop" or to "hang"."""

    def __init__(self, directory):
        self.directory, self.url = directory, None
        self.sandboxes, self.requests, self.faults, self.processes = {}, [], {}, []

    def routes(self):
        """Pairs of a pattern for "METHOD path" and the method that answers it."""
        raise NotImplementedError

    def refuse(self, request, status):
        # Echoes the key, as a careless service might.
        request.json(status, {"code": status, "message": f"refused {KEY}"})

    def sent(self, name):
        """The bodies of the requests whose names hold `name`."""
        return [json.loads(body) for found, body in self.requests if name in found]

    def new_sandbox(self, **fields):
        sandbox_id = uuid.uuid4().hex
        (self.directory / sandbox_id).mkdir(parents=True)
        self.sandboxes[sandbox_id] = {"id": sandbox_id, **fields}
        return self.sandboxes[sandbox_id]

    def spawn(self, argv, sandbox_id, env=None, **pipes):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | pipes
        directory, env = self.directory / sandbox_id, os.environ | (env or {})
        self.processes.append(subprocess.Popen(argv, cwd=directory, env=env, start_new_session=True, **pipes))
        return self.processes[-1]

    def close(self):
        self.faults.clear()
        for process in self.processes:
            process.kill()

    def handler(service):
        class Request(Handler):
            def json(self, status, value):
                self.reply(status, json.dumps(value).encode(), Content_Type="application/json")

            def stream(self, content_type):
                """Starts a chunked reply, and returns the function that sends a chunk."""
                self.send_response(200)
                self.send_header("Content-Type", content_type)
                self.send_header("Transfer-Encoding", "chunked")
                self.end_headers()
                return lambda chunk: self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

            def form(self):
                head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
                parts = email.parser.BytesParser().parsebytes(head + self.body).get_payload()
                return [part.get_payload(decode=True) for part in parts]

            def read_body(self):
                if self.headers["Transfer-Encoding"] != "chunked":
                    return self.rfile.read(int(self.headers["Content-Length"] or 0))
                chunks = []
                while not chunks or chunks[-1]:
                    chunks.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
                return b"".join(chunks)

            def answer(self):
                url, self.body = urlsplit(self.path), self.read_body()
                self.query = dict(parse_qsl(url.query))
                name = f"{self.command} {url.path}{self.headers['X-Amz-Target'] or ''}"
                service.requests.append((name, self.body))

                def fault():
                    return next((fault for part, fault in list(service.faults.items()) if part in name), None)

                while fault() == "hang":
                    time.sleep(0.02)
                if fault() == "drop":
                    self.close_connection = True
                elif fault():
                    service.refuse(self, fault())
                else:
                    matches = ((re.fullmatch(pattern, name), route) for pattern, route in service.routes())
                    match, route = next((pair for pair in matches if pair[0]), (None, None))
                    route(self, *match.groups()) if match else service.refuse(self, 404)

            do_GET = do_POST = do_PUT = do_DELETE = answer

        return Request
