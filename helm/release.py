"""Waits for the trainer's Job to end, well or badly, and then scales the Deployments to 0: release.py JOB NAME..."""

import json
import os
import ssl
import sys
import time
import urllib.request
from http import HTTPStatus
from pathlib import Path

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
POLL_SECONDS = 5
REQUEST_SECONDS = 30


def api_url(group: str, path: str) -> str:
    """Returns the URL of a resource in this pod's namespace."""
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ["KUBERNETES_SERVICE_PORT"]
    if ":" in host:  # IPv6
        host = f"[{host}]"
    namespace = (ACCOUNT / "namespace").read_text()
    return f"https://{host}:{port}/apis/{group}/v1/namespaces/{namespace}/{path}"


def call(group: str, path: str, patch: dict | None = None) -> dict:
    """Gets or patches a resource, and returns the API server's reply.

    It tries again for as long as it takes: GPUs are at stake, and the pod's end is the timeout.
    """
    url = api_url(group, path)
    body = json.dumps(patch).encode() if patch else None
    while True:
        token = (ACCOUNT / "token").read_text()  # read each time, because it rotates
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
        request = urllib.request.Request(url, body, headers, method="PATCH" if patch else "GET")
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"))
        no_proxy = urllib.request.ProxyHandler({})
        opener = urllib.request.build_opener(https, no_proxy)
        try:
            with opener.open(request, timeout=REQUEST_SECONDS) as reply:
                return json.load(reply)
        except OSError as error:
            print(f"{path}: {error}", flush=True)
            if patch and getattr(error, "code", None) == HTTPStatus.NOT_FOUND:  # someone has deleted the resource
                return {}
            time.sleep(POLL_SECONDS)


def has_ended(job: str) -> bool:
    """Returns whether the Job has completed or failed."""
    status = call("batch", f"jobs/{job}").get("status", {})
    conditions = status.get("conditions", [])
    return any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions)


def main(job: str, *deployments: str) -> None:
    """Scales the Deployments to 0 once the Job has ended."""
    while not has_ended(job):
        time.sleep(POLL_SECONDS)
    for name in deployments:
        call("apps", f"deployments/{name}/scale", {"spec": {"replicas": 0}})
    print("The run has ended, and its services are scaled to 0.")


if __name__ == "__main__":
    main(*sys.argv[1:])
