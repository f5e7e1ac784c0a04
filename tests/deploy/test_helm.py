"""The chart, against a real API server."""

import base64
import json
import re
import subprocess
import tomllib
import urllib.request
from pathlib import Path

import nats
import pytest
import yaml

from cluster import wait_until
from daemons import Daemons, run
from instar_services.config import load_config
from instar_services.launch.helm import as_text, helm_values
from instar_services.launch.nats_server import find_server
from kubernetes import ROOT, Kubelet, get, start_api_server
from live import INSTAR, audit, write_project

CHART = ROOT / "helm"
EXTRAS = (
    "autoscaler.enabled=true,serviceMonitor.enabled=true,storage.modelCache.existingClaim=models,plan.frozen.replicas=1"
)
VALUES = {
    "default": [],
    "gpu": ["--values", CHART / "values-gpu.yaml", "--set", EXTRAS, "--set", "engine.nodeSelector.pool=h100"],
    "own-bus": ["--set", "bus.url=tls://bus:4222,bus.existingSecret=access,storage.run.existingClaim=runs"],
}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with Daemons(folder) as daemons, pytest.MonkeyPatch.context() as patch:
        for name in ("KUBECONFIG", "KUBECACHEDIR", "HELM_CACHE_HOME"):
            patch.setenv(name, str(folder / name))
        start_api_server(daemons, folder)
        yield folder / "apiserver.crt"


def parts(release, kinds):
    found = get(kinds, f"--selector=app.kubernetes.io/instance={release}")["items"]
    return {item["spec"]["template"]["metadata"]["labels"]["app.kubernetes.io/component"]: item for item in found}


def replicas(release):
    return {name: item["spec"]["replicas"] for name, item in parts(release, "deployments").items()}


@pytest.mark.parametrize("name", VALUES)
def test_an_install_a_scale_and_upgrades_are_accepted(authority, name):
    values = VALUES[name]
    run("helm", "lint", "--strict", CHART, *values)
    manifests = run("helm", "template", name, CHART, *values)
    run("kubectl", "apply", "--dry-run=server", "--warnings-as-errors", "--filename=-", input=manifests)
    run("helm", "install", name, CHART, *values)
    planned, job, secrets = (
        replicas(name),
        parts(name, "jobs")["trainer"],
        get("secrets", "--field-selector=type=Opaque"),
    )
    assert planned["engine"] == (8 if name == "gpu" else 1)
    if name == "gpu":
        (container,) = job["spec"]["template"]["spec"]["containers"]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"} and container["command"][0] == "torchrun"

    run("kubectl", "scale", f"deployment/{name}-engine", "--replicas=5")
    run("helm", "upgrade", name, CHART, *values, "--set", "router.resources.requests.cpu=1")
    assert replicas(name) == planned | {"engine": 5} and parts(name, "jobs")["trainer"] == job
    run("helm", "upgrade", name, CHART, *values, "--set", "image.tag=next")
    assert replicas(name)["engine"] == 5 and parts(name, "jobs")["trainer"]["metadata"]["uid"] != job["metadata"]["uid"]
    assert [s["data"] for s in get("secrets", "--field-selector=type=Opaque")["items"]] == [
        s["data"] for s in secrets["items"]
    ]


def test_more_trainer_pods_than_the_claim_serves_are_refused_before_anything_changes(authority):
    run("helm", "install", "grows", CHART)
    command = ["helm", "upgrade", "grows", CHART, "--set", "plan.trainer.replicas=2"]
    assert "ReadWriteMany" in subprocess.run(command, capture_output=True, text=True).stderr
    assert len(get("jobs", "--selector=app.kubernetes.io/instance=grows")["items"]) == 2


def pods_of(values):
    """Returns the pod templates that the chart makes of these values, by their component."""
    manifests = run("helm", "template", "pods", CHART, "--values=-", input=values)
    run("kubectl", "apply", "--dry-run=server", "--filename=-", input=manifests)
    pods = [item["spec"]["template"] for item in yaml.safe_load_all(manifests) if "template" in item.get("spec", {})]
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in pods}


def test_the_manuals_values_for_rdma_reach_the_trainer_and_the_engines_alone(authority):
    pods = pods_of(
        re.search(r"```yaml\n(trainer: &rdma.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)[1]
    )
    for name, pod in pods.items():
        (container,) = pod["spec"]["containers"]
        strict = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
        if name not in ("trainer", "engine"):
            assert container["securityContext"] == strict and "runtimeClassName" not in pod["spec"]
            continue
        granted = {"capabilities": {"add": ["IPC_LOCK"], "drop": ["ALL"]}, "runAsUser": 0, "runAsNonRoot": False}
        assert container["securityContext"] == strict | granted
        assert pod["spec"]["runtimeClassName"] == "nvidia" and container["resources"]["limits"] == {"rdma/hca": 1}
        assert pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "rdma-net"


def test_each_pod_takes_its_settings_and_keeps_the_keys_that_the_chart_relies_on(authority):
    names = {"runtimeClassName": "runtime", "priorityClassName": "priority", "schedulerName": "scheduler"}
    settings = names | {
        "podLabels": {"queue": "1", "app.kubernetes.io/component": "mine"},
        "podAnnotations": {"note": "a: {{ b }}", "instar/revision": "mine"},
        "securityContext": {"readOnlyRootFilesystem": False},
    }
    workloads = ["agentPool", "router", "broadcaster", "engine", "trainer", "bus"]
    pods = pods_of(json.dumps(dict.fromkeys(workloads, settings) | {"plan": {"frozen": {"replicas": 1}}}))
    assert pods.keys() == {"agent-pool", "router", "broadcaster", "engine", "frozen", "trainer", "bus", "release"}
    assert pods["engine"]["metadata"]["annotations"]["instar/revision"] != "mine"
    for pod in pods.values():
        assert names.items() <= pod["spec"].items()
        assert (pod["metadata"]["labels"]["queue"], pod["metadata"]["annotations"]["note"]) == ("1", "a: {{ b }}")
        assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"] is False


@pytest.mark.parametrize("variable", ["HOME", "HF_HOME", "FLASHINFER_CUBIN_DIR"])
def test_each_root_of_caches_is_on_a_writable_mount(authority, variable):
    pods = pods_of((CHART / "values-gpu.yaml").read_text())
    for name in ("trainer", "engine"):
        (container,) = pods[name]["spec"]["containers"]
        folder = Path({entry["name"]: entry.get("value") for entry in container["env"]}[variable])
        writable = [mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")]
        assert any(map(folder.is_relative_to, writable))


def test_a_variable_of_the_users_replaces_the_charts(authority):
    mine = {"name": "HF_HOME", "value": "/data/models"}
    run("helm", "install", "mine", CHART, "--values=-", input=json.dumps({"env": [mine]}))
    (container,) = parts("mine", "deployments")["engine"]["spec"]["template"]["spec"]["containers"]
    assert [entry for entry in container["env"] if entry["name"] == "HF_HOME"] == [mine]


def test_any_text_reaches_the_pods_unchanged():
    text = "a\x7f\x85\x92\u2028 \ufeff\U0001f600{{ x }}\r\n"
    manifests = run("helm", "template", CHART, "--values=-", input=as_text({"files": {"a": text}}))
    assert base64.b64encode(text.encode()).decode() in manifests


@pytest.mark.parametrize(("size", "fits"), [("500Gi", False), ("1T", False), ("1Ti", True), ("1.5T", True)])
def test_a_claim_that_the_checkpoints_would_not_fit_is_refused(size, fits):
    command = ["helm", "template", CHART, "--set", f"plan.diskGiB=1024,storage.run.size={size}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode == 0) == fits and fits != (f"storage.run.size is {size}" in result.stderr)


@pytest.mark.parametrize(("retention", "fits"), [(5, True), (9, False)])
def test_a_bus_that_its_retention_would_fill_is_refused(retention, fits, tmp_path):
    (tmp_path / "run.toml").write_text(yaml.safe_load((CHART / "values.yaml").read_text())["config"])
    values = helm_values(load_config(tmp_path / "run.toml", [f"bus.retention_gb={retention}"]), 0, [], print)
    command = ["helm", "template", CHART, "--values=-"]
    result = subprocess.run(command, input=as_text(values), capture_output=True, text=True)
    assert (result.returncode == 0) == fits and fits != ("bus.size is 10Gi" in result.stderr)


async def test_a_bus_that_restarts_half_full_still_takes_writes(tmp_path):
    values = {"bus": {"size": "100Mi"}, "plan": {"retentionGiB": 0.05}}
    manifest = run("helm", "template", CHART, "--show-only=templates/config.yaml", "--values=-", input=as_text(values))
    store, settings = tmp_path / "store", tmp_path / "nats.conf"
    settings.write_text(yaml.safe_load(manifest)["data"]["nats.conf"].replace("/store", f'"{store}"'))
    store.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=100M", "tmpfs", store)  # stands in for the claim
    try:
        for megabytes in (50, 10):
            with Daemons(tmp_path) as daemons:
                daemons.start("bus", find_server(None, print), "--config", settings, env={"INSTAR_BUS_TOKEN": "token"})
                async with await nats.connect("nats://127.0.0.1:4222", token="token") as client:
                    await client.jetstream().add_stream(name="groups")
                    for _ in range(megabytes):
                        stored = await client.jetstream().publish("groups", bytes(10**6))
        assert stored.seq == 60
    finally:
        run("umount", store)


def test_the_schema_names_a_mistake():
    result = subprocess.run(["helm", "template", CHART, "--set", "engine.replicas=2"], capture_output=True, text=True)
    assert result.returncode and "replicas" in result.stderr


@pytest.mark.parametrize(("file", "gpus"), [("values.yaml", 0), ("values-gpu.yaml", 8)])
def test_shipped_values_hold_the_plan_of_their_config(file, gpus, tmp_path):
    defaults, values = (yaml.safe_load((CHART / name).read_text()) for name in ("values.yaml", file))
    (tmp_path / "run.toml").write_text(values["config"])
    assert (
        helm_values(load_config(tmp_path / "run.toml", ["run.check_sizes=false"]), gpus, [], print)["plan"]
        == defaults["plan"] | values["plan"]
    )
    assert (ROOT / tomllib.loads(values["config"])["agent"]["path"].removeprefix("/opt/instar/")).is_file()


def test_the_rendered_containers_train_and_then_release_their_gpus(authority, tmp_path, model_folder):
    write_project(tmp_path, model_folder, prompts=100)
    values = json.loads(
        run(*INSTAR, "helm-values", tmp_path / "run.toml", "--gpus=0", "train.steps=4", "train.ranks=2")
    )
    values["plan"]["trainer"] |= {"replicas": 2, "ranks": 1}  # two nodes
    values["volumes"] = [{"name": "model", "hostPath": {"path": model_folder}}]
    values["volumeMounts"] = [{"name": "model", "mountPath": model_folder, "readOnly": True}]
    install = ["helm", "upgrade", "--install", "run", CHART, "--values=-"]
    run(*install, input=json.dumps(values))

    with Daemons(tmp_path) as daemons:
        kubelet, workloads = Kubelet(daemons, tmp_path, authority), parts("run", "statefulsets,deployments,jobs")
        pods = {name: kubelet.start(workload) for name, workload in workloads.items()}
        trainers, job = (
            [pods["trainer"], kubelet.start(workloads["trainer"], 1)],
            workloads["trainer"]["metadata"]["name"],
        )
        assert [process.wait(200) for process in trainers] == [0, 0], daemons.log(f"{job}-0")
        assert "step 4/4" in daemons.log(f"{job}-0")
        (tmp_path / "run").symlink_to(tmp_path / "run-runs" / "run")
        assert audit(tmp_path) == 4 and (tmp_path / "run" / "final" / "config.json").exists()

        for name in workloads.keys() - {"trainer", "release"}:
            (container,) = workloads[name]["spec"]["template"]["spec"]["containers"]
            ports = {port["name"]: port["containerPort"] for port in container["ports"]}
            for probe in (container[kind]["httpGet"] for kind in ("readinessProbe", "livenessProbe")):
                url = f"http://{kubelet.addresses[f'run-{name}-0']}:{ports[probe['port']]}{probe['path']}"
                assert urllib.request.urlopen(url, timeout=10).status == 200

        assert pods["release"].poll() is None and all(replicas("run").values())
        ended = [{"type": kind, "status": "True"} for kind in ("SuccessCriteriaMet", "Complete")]
        times = dict.fromkeys(("startTime", "completionTime"), "2030-01-01T00:00:00Z")
        status = json.dumps({"status": {"conditions": ended, **times}})  # as the Job controller would
        run("kubectl", "patch", "job", job, "--subresource=status", "--type=merge", "--patch", status)
        assert wait_until(lambda: pods["release"].poll() is not None) and pods["release"].returncode == 0

    run(*install, input=json.dumps(values))
    assert not any(replicas("run").values()) and parts("run", "jobs")["trainer"]["status"]["conditions"]
    values["config"] = values["config"].replace("steps = 4", "steps = 8")
    run(*install, "--force-conflicts", input=json.dumps(values))
    assert all(replicas("run").values()) and not parts("run", "jobs")["trainer"]["status"]
