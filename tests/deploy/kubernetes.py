"""A real API server, and in place of a kubelet, a way to start a pod's container as a local process."""

import base64
import json
import os
import re
import shutil
import sys
from pathlib import Path

from cluster import wait_until
from daemons import run, succeeds
from instar_services.launch.nats_server import find_server

ROOT = Path(__file__).parents[2]
PORT = "6443"
MONITOR_KIND = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


def start_api_server(daemons, folder):
    """It refuses any pod template that the strictest Pod Security level would. KUBECONFIG must be set."""
    (folder / "tokens.csv").write_text("secret,admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    daemons.start("etcd", "etcd", f"--data-dir={folder}/etcd")
    daemons.start(
        "api",
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=test",
        f"--secure-port={PORT}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        f"--service-account-key-file={folder}/accounts.key",
        f"--service-account-signing-key-file={folder}/accounts.key",
    )
    wait_until((folder / "apiserver.crt").exists)
    server = [f"--server=https://127.0.0.1:{PORT}", f"--certificate-authority={folder}/apiserver.crt"]
    run("kubectl", "config", "set-cluster", "test", *server)
    run("kubectl", "config", "set-credentials", "admin", "--token=secret")
    run("kubectl", "config", "set-context", "test", "--cluster=test", "--user=admin")
    run("kubectl", "config", "use-context", "test")
    wait_until(lambda: succeeds("kubectl", "get", "--raw=/readyz") and succeeds("kubectl", "get", "ns", "default"))
    run("kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    run("kubectl", "apply", "--filename=-", input=json.dumps(MONITOR_KIND))


def get(*what):
    return json.loads(run("kubectl", "get", *what, "--output=json"))


class Kubelet:
    """Each pod gets its own address, host name, user and mounts. Our files stand in for the image's."""

    def __init__(self, daemons, folder, authority):
        self.daemons, self.folder, self.authority = daemons, folder, authority
        self.addresses = {}
        (folder / "hosts").write_text("127.0.0.1 localhost\n")

    def start(self, workload, index=0):
        owner, pod = workload["metadata"]["name"], workload["spec"]["template"]["spec"]
        name, (container,) = f"{owner}-{index}", pod["containers"]
        address = self.addresses[name] = f"127.0.0.{10 + len(self.addresses)}"
        names = [name, f"{name}.{pod.get('subdomain', 'none')}", workload["spec"].get("serviceName", "")]
        with (self.folder / "hosts").open("a") as hosts:
            hosts.write(f"{address} {' '.join(names)}\n")

        programs = os.pathsep.join([str(Path(sys.executable).parent), str(find_server(None, print).parent), "/usr/bin"])
        environment = {"PATH": programs, "KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": PORT}
        for source in container.get("envFrom") or []:
            data = get("secret", source["secretRef"]["name"])["data"]
            environment |= {key: base64.b64decode(value).decode() for key, value in data.items()}
        fields = {
            "metadata.name": name,
            "status.podIP": address,
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
        }
        for variable in container.get("env", []):
            match variable.get("valueFrom"):
                case {"fieldRef": {"fieldPath": path}}:
                    environment[variable["name"]] = fields[path]
                case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                    environment[variable["name"]] = "1"
                case None:
                    environment[variable["name"]] = variable.get("value", "")
        words = container["command"] + container.get("args", [])
        command = [re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], word) for word in words]

        box = [shutil.which("bwrap"), "--die-with-parent", "--unshare-user", "--unshare-uts", "--hostname", name]
        box += ["--uid", pod["securityContext"]["runAsUser"], "--dev", "/dev", "--ro-bind", "/proc", "/proc"]
        for target, source, writable in self._mounts(name, pod, container):
            box += ["--bind" if writable else "--ro-bind", source, target]
        image = ["/usr", "/bin", "/lib", "/lib64", "/etc", "/sys", ROOT, sys.prefix, sys.base_prefix]
        for path in [*image, find_server(None, print).parent]:
            box += ["--ro-bind-try", path, path]
        box += ["--ro-bind", self.folder / "hosts", "/etc/hosts", "--remount-ro", "/", "--chdir", "/"]
        return self.daemons.start(name, *box, *command, env=environment)

    def _mounts(self, name, pod, container):
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for mount in container["volumeMounts"]:
            source = self.folder / name / mount["name"]
            match volumes.get(mount["name"]):
                case {"configMap": settings}:
                    stored = get("configmap", settings["name"])
                    data = {key: text.encode() for key, text in stored.get("data", {}).items()}
                    data |= {key: base64.b64decode(text) for key, text in stored.get("binaryData", {}).items()}
                    for item in settings.get("items") or [{"key": key, "path": key} for key in data]:
                        (source / item["path"]).parent.mkdir(parents=True, exist_ok=True)
                        (source / item["path"]).write_bytes(data[item["key"]])
                case {"persistentVolumeClaim": {"claimName": claim}}:
                    source = self.folder / get("pvc", claim)["metadata"]["name"]
                case {"hostPath": {"path": path}}:
                    source = Path(path)
            source.mkdir(parents=True, exist_ok=True)
            yield mount["mountPath"], source, not mount.get("readOnly")
        if pod.get("automountServiceAccountToken", True):
            account = self.folder / name / "account"
            account.mkdir()
            (account / "token").write_text(run("kubectl", "create", "token", pod["serviceAccountName"]).strip())
            (account / "namespace").write_text("default")
            shutil.copy(self.authority, account / "ca.crt")
            yield "/var/run/secrets/kubernetes.io/serviceaccount", account, False
