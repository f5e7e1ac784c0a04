"""The launch plan, and its renderings that need no cluster."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instar import InstarError
from instar_services.config import load_config
from instar_services.launch.helm import helm_values
from instar_services.launch.machine import Machine, compute_environment
from instar_services.launch.plan import Node, lent_engines, most_engines, plan_services, this_node, vllm_memory_share
from instar_services.launch.scaling import Layout

ROOT = Path(__file__).parents[3]


def config_of(*overrides):
    return load_config(ROOT / "examples" / "addition" / "addition.toml", ["engine.replicas=2", *overrides])


def computing(nodes, *overrides):
    return [service for service in plan_services(config_of(*overrides), nodes) if service.threads]


def test_cores_are_shared_out_on_each_node():
    assert [(s.threads, s.contends) for s in computing([Node(8, 0)])] == [(4, True), (4, True), (8, True)]
    assert not any(s.contends for s in computing([Node(8, 0)] * 2) + computing([Node(8, 0)], "rollout.ahead=0"))
    assert [(s.node, s.threads) for s in computing([Node(8, 0)] * 2)] == [(1, 4), (1, 4), (0, 8)]


def test_gpus_are_shared_only_if_there_is_one_or_it_is_asked_for():
    assert [s.gpus for s in computing([Node(8, 3)])] == [(1,), (2,), (0,)]
    assert [s.gpus for s in computing([Node(8, 1)])] == [(0,), (0,), (0,)]
    with pytest.raises(InstarError, match=r"does not fit 2 GPUs.*need 3.*share_gpus"):
        computing([Node(8, 2)])
    shares = [vllm_memory_share(computing([Node(8, gpus)], "engine.share_gpus=true")) for gpus in range(4)]
    assert shares == [None, 0.15, 0.425, None]
    with pytest.raises(InstarError, match="each engine on one node"):
        computing([Node(8, 4)] * 2, "train.ranks=2", "engine.tensor_parallel=3")


@given(st.integers(2, 4), st.integers(1, 8), st.integers(1, 12), st.integers(1, 4))
def test_a_filled_cluster_gives_no_gpu_twice_and_has_no_room_left(count, gpus, ranks, width):
    nodes, config = [Node(16, gpus)] * count, config_of(f"train.ranks={ranks}", f"engine.tensor_parallel={width}")
    config.engine.replicas = most_engines(config, nodes)
    left = [gpus - min(gpus, max(0, ranks - gpus * node)) for node in range(count)]
    if ranks > count * gpus or sum(free // width for free in left) < 2:
        with pytest.raises(InstarError, match="does not fit"):
            plan_services(config, nodes)
        return
    seats = [(service.node, gpu) for service in plan_services(config, nodes) for gpu in service.gpus]
    assert len(set(seats)) == len(seats) == ranks + width * sum(free // width for free in left)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=2, max_size=6), st.integers(1, 2))
def test_scaling_gives_no_gpu_twice_and_moves_no_running_engine(counts, width):
    machine = Machine()
    machine.nodes = [Node(16, 8)]
    config = config_of("frozen.model=teacher", f"frozen.tensor_parallel={width}")
    layout = Layout(config, "train", machine)
    seats = {}
    for engines, frozen in [(2, 1), (2, 2), *counts]:
        if 1 + engines + width * frozen > 8:
            with pytest.raises(InstarError, match="does not fit"):
                layout.scale({"engine": engines, "frozen": frozen}, fixed_memory=True)
            continue
        layout.scale({"engine": engines, "frozen": frozen}, fixed_memory=True)
        # As the supervisor does, it starts only the services that are new.
        seats = {s.id: seats.get(s.id, s.gpus) for s in layout.services}
        gpus = [gpu for taken in seats.values() for gpu in taken]
        assert len(set(gpus)) == len(gpus) == 1 + engines + width * frozen


def test_a_gpus_memory_is_that_of_the_smallest_visible_one(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho '0, GPU-a, 81559\n1, GPU-b, 40960\n2, GPU-c, [N/A]'\n"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for visible, gpus, mebibytes in [("0", 1, 81559), ("GPU-a,1", 2, 40960), ("2", 1, 0), ("MIG-x", 1, 0), ("", 0, 0)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert (this_node().gpus, this_node().gpu_bytes) == (gpus, mebibytes * 2**20)


def test_a_service_gets_the_gpus_that_its_own_node_shows(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b,c,d")
    services = computing([Node(8, 4)] * 3, "train.ranks=6", "engine.tensor_parallel=2")
    engine, _, *_, last = (compute_environment(service, "10.0.0.1") for service in services)
    assert engine["CUDA_VISIBLE_DEVICES"] == "c,d" and "GLOO_SOCKET_IFNAME" not in engine
    assert [last[name] for name in ("RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES")] == ["5", "1", "a,b,c,d"]
    assert [s.gpus for s in lent_engines(config_of("engine.tensor_parallel=2"), Node(8, 5), 3)] == [(0, 1), (2, 3)]


def test_a_dry_run_prints_the_plan_or_refuses_and_leaves_nothing(tmp_path):
    def dry_run(nodes):
        command = [sys.executable, "-m", "instar_services", "run", ROOT / "examples/maths/gpu.toml", "run.dir=run"]
        command += ["--dry-run", "--nodes", nodes, "--gpus", "8"]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=60, env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )

    lines = [line.split() for line in dry_run("2").stdout.splitlines()]
    assert ["engine-7", "1", "7"] in [line[:3] for line in lines] and lines[-1][:3] == ["16", "of", "16"]
    refused = dry_run("1")
    assert refused.returncode == 1 and "does not fit 8 GPUs" in refused.stderr and not list(tmp_path.iterdir())


def test_helm_values_carry_small_files_and_name_the_others(tmp_path):
    (tmp_path / "large.jsonl").write_text("x" * 10**6)
    notes, scheme = [], ROOT / "examples/changes/estimator.py"
    config = config_of(
        f"data.eval={tmp_path}/large.jsonl", "train.ranks=12", "run.check_sizes=false", f"train.estimator={scheme}:mine"
    )
    values = helm_values(config, 8, [], notes.append)
    packed = tomllib.loads(values["config"])
    assert values["plan"]["trainer"] == {"replicas": 2, "ranks": 6, "gpus": 6}
    assert packed["train"]["estimator"] == "/instar/project/changes/estimator.py:mine"
    assert values["files"]["addition/agent.py"] == Path(config.agent.path).read_text()
    assert packed["data"]["eval"] == config.data.eval and len(notes) == 1 and "large.jsonl" in notes[0]


def test_the_image_has_the_pinned_versions():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    text = (ROOT / "Dockerfile").read_text()
    assert f"vllm-openai:v{extras['vllm'][0].partition('==')[2]}" in text and extras["automodel"][0] in text
