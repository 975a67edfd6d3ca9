"""Real NATS JetStream and Redis on loopback, and queue workers as processes of their own."""

import contextlib
import logging
import os
import shutil
import socket
import subprocess
import sys
import uuid

from lab.app import sandbox_block, write_config
from lab.backends import LAB
from lab.servers import free_port, unavailable, wait_until

WORKER = """
import logging
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s %(message)s")
from agentkernel.sandbox import QueueBrokerWorker
QueueBrokerWorker.run()
"""


@contextlib.contextmanager
def queue_services(directory):
    """Yields the URLs of NATS and Redis."""
    nats, redis = free_port(), free_port()
    commands = {
        nats: f"nats-server -js -a 127.0.0.1 -p {nats} -sd {directory}",
        redis: f"redis-server --bind 127.0.0.1 --port {redis} --dir {directory}",
    }
    with contextlib.ExitStack() as stack:
        for port, command in commands.items():
            name, *arguments = command.split()
            program = (
                shutil.which(name)
                or shutil.which(name, path="/usr/sbin")
                or unavailable(f"{name} is not installed")
            )
            server = stack.enter_context(
                subprocess.Popen([program, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(server.kill)
            wait_until(lambda port=port: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        yield f"nats://127.0.0.1:{nats}", f"redis://127.0.0.1:{redis}"
        # The host never closes its connections, which would log each retry until the other workers end.
        logging.getLogger("nats").setLevel(logging.CRITICAL)


class Fleet:
    """Streams and a store prefix of its own, and the workers on them."""

    def __init__(self, urls, directory, *, partitions=4):
        self.directory, self.workers = directory, []
        name = uuid.uuid4().hex[:8]
        streams = {f"{side}_stream": f"{side}_{name}" for side in ("input", "output")}
        subjects = {f"{side}_subject_prefix": f"{side}.{name}" for side in ("input", "output")}
        self.nats = {"url": urls[0], "auto_provision": True, "partitions": partitions, **streams, **subjects}
        consumers = {"no_of_consumers": partitions}
        self.broker = {
            "flavor": "queue",
            "wait_poll_interval": 0.02,
            "queue": {"type": "nats", "nats": self.nats, "input": consumers, "output": consumers},
            "response_store": {"type": "redis", "redis": {"url": urls[1], "prefix": f"{name}:"}},
        }

    def config(self, profile, directory, **keys):
        """Writes a config that a stock host also loads, from one profile or a map of them."""
        profiles = {"default": profile} if "type" in profile else profile
        return write_config(
            directory, sandbox_block(profiles=profiles, broker=self.broker, enabled=True, **keys)
        )

    def start_worker(self, profile, *, stock=False, prelude="", **keys):
        directory = self.directory / f"worker-{len(self.workers)}"
        environment = os.environ | {
            "AK_CONFIG_PATH_OVERRIDE": str(self.config(profile, directory, **keys)),
            "AK_SANDBOX_AUTO_ACTIVATE": "0" if stock else "1",
        }
        with (directory / "log").open("w") as log:
            worker = subprocess.Popen(
                [sys.executable, "-c", prelude + WORKER], cwd=LAB.parent, env=environment, stderr=log
            )
        worker.log = (directory / "log").read_text
        self.workers.append(worker)
        wait_until(lambda: "configured consumer" in worker.log() or worker.poll() is not None)
        return worker

    def stop(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()
