"""Waits for the trainer's Job to end, well or badly, and then scales the Deployments to 0: release.py JOB NAME..."""

import json
import os
import ssl
import sys
import time
import urllib.request
from pathlib import Path

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def call(group: str, path: str, patch: dict | None = None) -> dict:
    """Tries again for as long as it takes: GPUs are at stake, and the pod's end is the timeout."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server, namespace = f"[{host}]" if ":" in host else host, (ACCOUNT / "namespace").read_text()
    while True:
        request = urllib.request.Request(
            f"https://{server}:{port}/apis/{group}/v1/namespaces/{namespace}/{path}",
            json.dumps(patch).encode() if patch else None,
            {
                "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",  # it rotates
                "Content-Type": "application/merge-patch+json",
            },
            method="PATCH" if patch else "GET",
        )
        secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"))
        try:
            with urllib.request.build_opener(secure, urllib.request.ProxyHandler({})).open(
                request, timeout=30
            ) as reply:
                return json.load(reply)
        except OSError as error:
            print(f"{path}: {error}", flush=True)
            if patch and getattr(error, "code", None) == 404:  # someone has deleted it
                return {}
            time.sleep(5)


def has_ended(job: str) -> bool:
    conditions = call("batch", f"jobs/{job}").get("status", {}).get("conditions", [])
    return any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions)


if __name__ == "__main__":
    while not has_ended(sys.argv[1]):
        time.sleep(5)
    for name in sys.argv[2:]:
        call("apps", f"deployments/{name}/scale", {"spec": {"replicas": 0}})
    print("The run has ended, and its services are scaled to 0.")
