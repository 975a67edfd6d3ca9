"""AWS Systems Manager with one instance, and STS."""

import json
import os
import signal
import threading
import time
import uuid

from lab.clouds.base import KEY, StandIn

INSTANCE = "i-0123456789abcdef0"
ASSUMED = """<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ASSUMED</AccessKeyId>
<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleResult></AssumeRoleResponse>"""
ERRORS = {400: "InvalidInstanceId", 401: "UnrecognizedClientException", 429: "ThrottlingException"}


class Ssm(StandIn):
    def __init__(self, directory):
        super().__init__(directory)
        self.sandboxes[INSTANCE], self.invocations, self.signers = {}, {}, []
        self.throttled = []  # Each of these actions is refused once, in the way that AWS does it.
        (directory / INSTANCE).mkdir(parents=True)

    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "WORKER",
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_DEFAULT_REGION": "eu-west-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
        }

    def routes(self):
        return [
            (r"POST /AmazonSSM\.(\w+)", self.act),
            ("POST /", lambda request: request.reply(200, ASSUMED.encode())),
        ]

    def refuse(self, request, status):
        request.json(status, {"__type": ERRORS.get(status, "Refused"), "message": "refused"})

    def act(self, request, action):
        self.signers.append(request.headers["Authorization"].split("Credential=")[1].split("/")[0])
        if action in self.throttled:
            self.throttled.remove(action)
            return request.json(400, {"__type": "ThrottlingException", "message": "Rate exceeded"})
        request.json(200, getattr(self, action)(json.loads(request.body)))

    def DescribeInstanceInformation(self, body):
        found = [name for name in body["Filters"][0]["Values"] if name in self.sandboxes]
        return {"InstanceInformationList": [{"InstanceId": name, "PingStatus": "Online"} for name in found]}

    def SendCommand(self, body):
        (script,) = body["Parameters"]["commands"]
        process = self.spawn(["sh", "-c", script.replace("{{ssm:secret}}", "hunter2")], INSTANCE)
        invocation = self.invocations[command_id := str(uuid.uuid4())] = {
            "Status": "InProgress",
            "pid": process.pid,
        }

        def follow():
            stdout, stderr = (stream.decode(errors="replace") for stream in process.communicate())
            ending = (
                "Cancelled"
                if invocation["Status"] == "Cancelling"
                else "Failed"
                if process.returncode
                else "Success"
            )
            output = {"StandardOutputContent": stdout[:24_000], "StandardErrorContent": stderr[:8_000]}
            invocation.update(output, ResponseCode=process.returncode, Status=ending)

        threading.Thread(target=follow, daemon=True).start()
        return {"Command": {"CommandId": command_id}}

    def GetCommandInvocation(self, body):
        return self.invocations[body["CommandId"]]

    def CancelCommand(self, body):
        invocation = self.invocations[body["CommandId"]]
        invocation["Status"] = "Cancelling"
        threading.Thread(
            target=lambda: (time.sleep(0.5), os.killpg(invocation["pid"], signal.SIGKILL))
        ).start()
        return {}
