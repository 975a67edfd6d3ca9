"""A namespace of its own, on a cluster that the tests were explicitly given."""

import json
import os
import re
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from dataclasses import dataclass

from agentkernel.core import config

from lab.backends import LAB, Backend
from lab.servers import unavailable, wait_until

VARIABLE = "AK_TEST_KUBECONFIG"


def manual_rbac():
    """The manifests on the manual's Kubernetes page."""
    blocks = re.findall(r"```yaml\n(.*?)```", (LAB.parents[1] / "docs/kubernetes.md").read_text(), re.S)
    return "---\n".join(block for block in blocks if block.startswith("apiVersion"))


class Cluster:
    """Providers reach it as a service account that has only the manual's permissions."""

    def __init__(self, directory):
        self._admin = os.environ.get(VARIABLE) or unavailable(
            f"{VARIABLE} names no cluster; see docs/kubernetes.md"
        )
        shutil.which("kubectl") or unavailable("kubectl is not installed")
        self.namespace = f"ak-test-{uuid.uuid4().hex[:8]}"
        self.worker_kubeconfig = directory / "kubeconfig"

    def __enter__(self):
        self.kubectl("create", "namespace", self.namespace)
        self._rbac = manual_rbac().replace("sandboxes", self.namespace)
        self.kubectl("apply", "-f", "-", input=self._rbac)
        wait_until(lambda: "default" in self.kubectl("get", "serviceaccounts"))
        self._write_kubeconfig("ak-sandbox-worker", self.worker_kubeconfig)
        return self

    def __exit__(self, *error):
        self.kubectl("delete", "-f", "-", input=self._rbac)
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")

    def kubectl(self, *arguments, **options):
        command = ["kubectl", "--kubeconfig", self._admin, "--namespace", self.namespace, *arguments]
        return subprocess.check_output(command, text=True, **options).strip()

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-o", "json"))

    def grant(self, subject, verbs, resource, kind="group"):
        name = f"{subject}-{uuid.uuid4().hex[:8]}"
        self.kubectl("create", "role", name, f"--verb={verbs}", f"--resource={resource}")
        self.kubectl("create", "rolebinding", name, f"--role={name}", f"--{kind}={subject}")
        return name

    def account(self, rules):
        """Makes a service account with only `rules`, a map of resources to verbs, and gives its kubeconfig."""
        name = f"account-{uuid.uuid4().hex[:8]}"
        self.kubectl("create", "serviceaccount", name)
        for resource, verbs in rules.items():
            self.grant(f"system:serviceaccount:{self.namespace}:{name}", verbs, resource, kind="user")
        return self._write_kubeconfig(name, self.worker_kubeconfig.with_name(name))

    def _write_kubeconfig(self, account, path):
        kubeconfig = json.loads(self.kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
        kubeconfig["users"][0]["user"] = {"token": self.kubectl("create", "token", account, "--duration=4h")}
        path.write_text(json.dumps(kubeconfig))
        return str(path)

    def create(self, kind, name, spec, **metadata):
        version = "networking.k8s.io/v1" if kind == "NetworkPolicy" else "v1"
        manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
        self.kubectl("create", "-f", "-", input=json.dumps(manifest))

    def wait_for_pod(self, name):
        self.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=120s")

    @contextmanager
    def stale_status(self, pod):
        """Refuses the kubelet's reports on `pod`, so that its status lags as it does on a busy node."""
        name = f"{self.namespace}-{pod}"
        rule = {
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "operations": ["UPDATE"],
            "resources": ["pods/status"],
        }
        specs = {
            "ValidatingAdmissionPolicy": {
                "matchConstraints": {"resourceRules": [rule | {"resourceNames": [pod]}]},
                "validations": [{"expression": "false"}],
            },
            "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
        }
        common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
        manifests = "\n".join(
            json.dumps(common | {"kind": kind, "spec": spec}) for kind, spec in specs.items()
        )
        report = [
            "patch",
            "pod",
            pod,
            "--subresource=status",
            "--dry-run=server",
            "-p",
            '{"status":{"message":"x"}}',
        ]

        def is_refused():
            try:
                self.kubectl(*report, stderr=subprocess.PIPE)
            except subprocess.CalledProcessError as error:
                return name in error.stderr
            return False

        self.kubectl("create", "-f", "-", input=manifests)
        try:
            wait_until(is_refused)
            yield
        finally:
            self.kubectl("delete", "-f", "-", input=manifests)

    def backend(self, **block):
        access = {"namespace": self.namespace, "kubeconfig": str(self.worker_kubeconfig)}
        return Kubernetes("kubernetes", {"image": "ak-lab/full:latest", **access, **block}, self)


@dataclass
class Kubernetes(Backend):
    cluster: Cluster = None

    def sandboxes(self):
        """The ids of the pods that are not being deleted, and the names of the NetworkPolicies that no pod owns."""
        found = json.loads(self.cluster.kubectl("get", "pods,networkpolicies", "-o", "json"))["items"]
        return {
            f"{self.cluster.namespace if item['kind'] == 'Pod' else item['kind']}/{item['metadata']['name']}"
            for item in found
            if not {"deletionTimestamp", "ownerReferences"} & set(item["metadata"])
        }

    def has_file(self, sandbox_id, name):
        pod = sandbox_id.rpartition("/")[2]
        return name in self.cluster.kubectl("exec", "--quiet", pod, "--", "ls", "/workspace").split()

    def inspect(self, sandbox_id):
        return self.cluster.get("pod", sandbox_id.rpartition("/")[2])

    def remove(self, sandbox_id):
        kind = "networkpolicy" if sandbox_id.startswith("NetworkPolicy/") else "pod"
        self.cluster.kubectl("delete", kind, sandbox_id.rpartition("/")[2], "--ignore-not-found", "--now")

    def stock_provider(self):
        from agentkernel.sandbox.providers.kubernetes import KubernetesSandboxProvider

        return KubernetesSandboxProvider(config._SandboxKubernetesConfig(**self.block), idle_timeout=600)
