"""A real Ray cluster of two nodes. Their GPUs exist only in Ray's books, which is enough to see them assigned."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from ray.cluster_utils import Cluster

from cluster import wait_until
from daemons import require_isolation, run
from live import INSTAR, LiveRun, audit, total, write_project

LAYOUT = ["engine.replicas=2", "train.ranks=2", "train.checkpoint_every=1000"]


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    require_isolation()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_worker_niceness", "0")  # or other tests would starve the services
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
        patch.setenv("HOME", str(home))
        cluster = Cluster()  # `ray start` refuses a second node on loopback
        for name in ("head", "second"):
            patch.setenv("NODE", name)
            cluster.add_node(
                num_cpus=3,
                num_gpus=2,
                resources={"TPU": 0},
                object_store_memory=10**8,
                include_dashboard=False,
                node_ip_address="127.0.0.1",
            )
        patch.delenv("NODE")
        yield cluster.address
        cluster.shutdown()


def started_with(word):
    return [process for process in psutil.process_iter(["cmdline"]) if word in (process.info["cmdline"] or ())]


def test_a_run_on_two_nodes_survives_a_killed_actor_and_scales(ray_cluster, tmp_path, model_folder):
    write_project(tmp_path, model_folder)
    live = LiveRun(tmp_path, "--ray", ray_cluster, "model.device=auto", "train.loader=transformers", *LAYOUT)
    try:
        live.advance(3)
        places = {name: psutil.Process(live.pid(name)).environ() for name in ("trainer", "engine-0", "engine-1")}
        assert places["trainer"]["NODE"] != places["engine-0"]["NODE"] == places["engine-1"]["NODE"]
        assert {places[name]["CUDA_VISIBLE_DEVICES"] for name in ("engine-0", "engine-1")} == {"0", "1"}

        engine = psutil.Process(live.pid("engine-0"))
        assert engine.parent().name().startswith("ray::")
        os.kill(engine.ppid(), signal.SIGKILL)
        wait_until(lambda: "engine-0 was killed" in live.said)
        wait_until(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
        wait_until(lambda: live.pid("engine-0") != engine.pid, 120)
        wait_until(lambda: total(live.folder, "engine-0", "generated_tokens_total") > 1000, 120)

        refused = subprocess.run([*INSTAR, "scale", live.folder, "engine=3"], capture_output=True, text=True)
        assert "does not fit 4 GPUs" in refused.stderr
        run(*INSTAR, "scale", live.folder, "engine=1", "router=2")
        wait_until(lambda: {"engine-1", "router-1"} & live.beats().keys() == {"router-1"}, 120)
        assert len(json.loads(run(*INSTAR, "status", live.folder, "--json"))) == 7

        (rank,) = started_with("trainer-1")
        rank.terminate()  # as the eviction of its pod would
        wait_until(lambda: "going on from" in live.said, 120)
        assert re.search(r"going on from step (\d+) of \1;", live.said)
        live.advance(1)
        live.finish("engine.replicas=1", "train.ranks=1")
    finally:
        live.end()
    audit(tmp_path)
    assert "Traceback" not in live.said
    wait_until(lambda: not started_with("serve"))
