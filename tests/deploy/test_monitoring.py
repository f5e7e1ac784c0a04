"""A real Prometheus, with the shipped config, rules and dashboard, and the two trackers."""

import json
import re
import shutil
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from cluster import wait_until
from daemons import Daemons, run
from live import LiveRun, write_project

MONITORING = Path(__file__).parents[2] / "monitoring"
ROLES = {"agent-pool", "router", "engine", "trainer", "broadcaster"}


def query(expression):
    url = "http://127.0.0.1:9090/api/v1/query?" + urllib.parse.urlencode({"query": expression})
    return json.load(urllib.request.urlopen(url, timeout=10))["data"]["result"]


def test_promtool_passes_the_config_and_the_rules():
    run("promtool", "check", "config", MONITORING / "prometheus.yml")
    run("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_a_run_is_scraped_and_tracked(tmp_path, model_folder, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    write_project(tmp_path, model_folder)
    settings = (MONITORING / "prometheus.yml").read_text().replace("../runs/demo-1", "run").replace("10s", "1s")
    (tmp_path / "prometheus.yml").write_text(settings)
    shutil.copy(MONITORING / "alerts.yml", tmp_path)
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    curves = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [rule["expr"] for rule in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]]

    with Daemons(tmp_path) as daemons:
        daemons.start(
            "prometheus",
            "prometheus",
            "--config.file=prometheus.yml",
            "--web.listen-address=127.0.0.1:9090",
            cwd=tmp_path,
        )
        live = LiveRun(tmp_path, "run.name=mine", "log.tensorboard=true", "log.wandb=tests")
        try:
            live.advance(3)
            wait_until(lambda: {row["metric"]["role"] for row in query('up{run="mine"} == 1')} == ROLES)
            wait_until(lambda: query("changes(instar_steps_total[1m]) > 2"))
            for curve in curves:
                assert query(curve.replace("$run", "mine").replace("$__rate_interval", "1m")), curve
            for text in [*curves, *rules]:
                for metric, labels in re.findall(r"((?:instar|process)_\w+)({[^}]*})?", text):
                    assert query(metric + labels.replace("$run", "mine")), f"nothing matches {metric}{labels}"
                for names in re.findall(r'name=~"(.*?)"', text):
                    assert len(query(f'instar_last_step{{name=~"{names}"}}')) == len(names.split("|"))
            assert not query('ALERTS{alertstate="firing"}')
            for beat in live.beats().values():
                run("promtool", "check", "metrics", input=urllib.request.urlopen(beat.metrics_url).read().decode())
            live.launcher.terminate()
            live.launcher.wait(120)
        finally:
            live.end()

    assert "has stopped" not in live.said and json.loads((live.folder / "targets.json").read_text()) == []
    events = EventAccumulator(str(live.folder / "tensorboard"), {"tensors": 0}).Reload().Tensors("reward")
    assert [event.step for event in events] == [line["step"] for line in live.steps()]
    assert [float(make_ndarray(e.tensor_proto)) for e in events] == pytest.approx([s["reward"] for s in live.steps()])
    (stored,) = live.folder.glob("wandb/offline-run-*-mine/*.wandb")
    assert stored.read_bytes().count(b"gated_fraction") >= len(events) - 1  # a record may straddle two blocks
