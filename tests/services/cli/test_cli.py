"""The `instar` command as users run it: every service in a process of its own."""

import json
import signal
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer

from command import THREE_TURNS, all_end, family_of, instar, lines
from instar_services.trainer.replay import replay
from tiny import plain_logprobs


def scrape(url):
    totals = {}
    for family in text_string_to_metric_families(urllib.request.urlopen(url, timeout=10).read().decode()):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_whole_run_on_two_engines(start, model_folder, device):
    launcher = start(
        "engine.backend=builtin", "train.lr=0", "rollout.temperature=0.7", "engine.replicas=2", f"model.device={device}"
    )
    family = family_of(launcher, steps=2)

    services = json.loads(instar("status", "run", "--json").stdout)
    roles = ["agent-pool", "broadcaster", "bus", "engine", "engine", "router", "trainer"]
    assert sorted(service["role"] for service in services) == roles
    assert len({service["pid"] for service in services} & {process.pid for process in family}) == 7
    work = {
        "agent-pool": "instar_episodes_total",
        "broadcaster": "instar_pushes_total",
        "engine": "instar_generated_tokens_total",
        "router": "instar_requests_total",
        "trainer": "instar_steps_total",
    }
    totals = {s["id"]: scrape(s["metrics_url"])[work[s["role"]]] for s in services if s["role"] != "bus"}
    assert all(totals.values()) and 1 / 4 < totals["engine-0"] / totals["engine-1"] < 4

    token = json.loads(Path("run/bus.json").read_text())["token"]
    assert Path("run/bus.json").stat().st_mode & 0o077 == Path("run/bus").stat().st_mode & 0o077 == 0
    for process in family:
        assert token not in " ".join(process.cmdline())
        assert {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"} <= {"127.0.0.1"}
    assert "a run is live" in instar("run", "run.toml").stderr
    assert instar("export", "run", "--out", "early.jsonl").returncode == 0 and lines("early.jsonl")

    Path("hold").unlink()
    output, _ = launcher.communicate(timeout=200)
    assert launcher.returncode == 0 and "step 6/6  reward" in output and "\x1b" not in output
    assert all_end(family)
    assert not any(token in path.read_text() for path in [*Path("run/logs").iterdir(), Path("run/config.toml")])

    metrics = lines("run/metrics.jsonl")
    assert [(line["step"], "eval_reward" in line) for line in metrics] == [
        (0, True),
        *((step, False) for step in range(1, 7)),
        (6, True),
    ]
    assert all(line["logprob_gap"] < 1e-3 and line["gated_fraction"] == 0 for line in metrics[1:-1])

    assert instar("export", "run", "--out", "rows.jsonl").returncode == 0
    rows, model = lines("rows.jsonl"), AutoModelForCausalLM.from_pretrained("run/final")
    assert AutoTokenizer.from_pretrained("run/final").chat_template
    assert sorted(row["trained_step"] for row in rows if row["purpose"] == "train") == sorted([*range(1, 7)] * 16)
    for row in rows:
        assert (row["info"], row["stop_reason"], len(row["turns"])) == ({"turns": 3}, "done", 3)
        mask, expected = (np.array(row["loss_mask"], bool), plain_logprobs(model, row["token_ids"], 0.7).detach())
        np.testing.assert_allclose(np.array(row["logprobs"])[mask], expected[mask], atol=1e-3)

    assert "it ran with run.seed=0" in instar("run", "run.toml", "run.seed=1", "train.steps=7").stderr
    assert "no run is live" in instar("status", "run").stderr


def test_two_ranks_train_on_shares_as_one_does_and_push_a_tied_head(start, model_folder):
    Path("hold").unlink()
    # This estimator needs the whole batch's rewards, and minibatches need each group's place in that batch.
    shares = "train.shares=true", "train.estimator=reinforce", "train.minibatches=2", "rollout.groups_per_step=5"
    launcher = start(
        "train.ranks=2", "train.lr=1e-3", "train.checkpoint_every=4", "rollout.ahead=0", "model.device=cpu", *shares
    )
    output, _ = launcher.communicate(timeout=200)
    assert launcher.returncode == 0, output
    steps = [line for line in lines("run/metrics.jsonl") if "reward" in line]
    assert len(steps) == 6 and all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in steps)
    assert all(line["forwarded_tokens"] > line["sampled_tokens"] for line in steps)  # both ranks' parts count
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (model_folder, "run/final"))
    assert after.lm_head.weight is after.model.embed_tokens.weight
    assert not after.lm_head.weight.equal(before.lm_head.weight)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-4", "step-6"]

    replay(Path("run"), Path("on-one-rank"), [])
    for name in ("episodes", "loss", "grad_norm"):
        alone = [line[name] for line in lines("on-one-rank/metrics.jsonl")]
        assert [line[name] for line in steps] == pytest.approx(alone, rel=0.01, abs=1e-4)

    result = instar("eval", "run.toml", "--model", "run/checkpoints/step-6", "--samples", "3", "model.device=cpu")
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout.splitlines()[-1])
    assert figures["episodes"] == 18 and 0 < figures["pass@1"] <= figures["pass@2"] <= figures["pass@3"]


def test_an_own_loop_runs_as_a_script_and_resumes_on_two_ranks(project):
    Path("hold").unlink()
    loop = Path(__file__).parents[3] / "examples" / "own_loop.py"
    assert len(loop.read_text().splitlines()) <= 60
    command = [sys.executable, loop, "run.toml", "model.device=cpu", "train.steps=2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "step 1/2" in result.stderr, result.stderr
    assert not Path("run/bus.json").exists()
    result = instar("run", "run.toml", f"train.loop={loop}", "model.device=cpu", "train.steps=4", "train.ranks=2")
    assert result.returncode == 0, result.stderr
    assert [line["step"] for line in lines("run/metrics.jsonl") if "reward" in line] == [1, 2, 3, 4]
    assert AutoModelForCausalLM.from_pretrained("run/final")


def test_check_reports_on_a_config_and_leaves_no_run(project):
    result = instar("check", "run.toml", "train.ranks=2", "model.device=cpu")
    assert result.returncode == 0, result.stderr
    assert [line[:2] for line in result.stdout.splitlines()[1:]] == ["ok"] * 5 and not Path("run").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_launcher(start, number):
    launcher = start()
    family = family_of(launcher, steps=2)
    assert "sleep" in [process.name() for process in family]  # the agent's own child
    launcher.send_signal(number)
    output, _ = launcher.communicate(timeout=60)
    assert launcher.returncode != 0 and "Traceback" not in output
    assert all_end(family)


def test_on_a_given_bus_an_agent_that_always_raises_ends_the_run_with_its_traceback(project, address, monkeypatch):
    monkeypatch.setenv("INSTAR_BUS_TOKEN", address.credentials.token)
    Path("agent.py").write_text(THREE_TURNS.replace("self.turn += 1", "state['nonsense']").replace("while", "if 0 and"))
    result = instar("run", "run.toml", f"bus.url={address.url}", "data.eval=")
    assert result.returncode == 1 and not Path("run/bus").exists()
    assert "32 groups in a row failed: 128 agent_error" in result.stderr
    assert "KeyError: 'nonsense'" in result.stderr and len(result.stderr.splitlines()) < 12


@pytest.mark.parametrize(
    ("override", "agent", "cause"),
    [
        ("train.stepz=1", None, "did you mean train.steps"),
        ("data.train=absent.jsonl", None, "absent.jsonl: No such file"),
        ("agent.path=absent.py", None, "no file"),
        ("model.name=no/such/model", None, "neither a folder nor a model"),
        ("engine.vllm.enforce_eager=true", None, "need vLLM"),
        ("train.loader=automodel", None, "need NeMo AutoModel"),
        ("run.dir=.", None, "files that are not a run's"),
        ("run.seed=0", "import absent_module", "No module named 'absent_module'"),
        ("run.seed=0", "def broken(:", "SyntaxError"),
        ("run.seed=0", "x = 1", "must export AgentRunner"),
        ("run.seed=0", "from instar.agents import *\nAgentRunner = StepEnvRunner(Env)", "must define step"),
    ],
)
def test_a_mistake_is_named_briefly_before_any_model_loads(project, override, agent, cause):
    if agent:
        Path("agent.py").write_text(agent)
    result = instar("run", "run.toml", override)
    assert result.returncode == 1 and cause in result.stderr and len(result.stderr.splitlines()) < 10
    assert not list(project.glob("run/logs/engine*")) and not list(project.glob("run/logs/trainer*"))


def test_the_wheel_holds_the_three_packages_and_the_demo(tmp_path):
    root = Path(__file__).parents[3]
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(tmp_path)]
    subprocess.run(build, cwd=root, check=True, capture_output=True, timeout=120)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    demo = {f"instar_services/demo/{name}" for name in ("addition.toml", "agent.py", "train.jsonl", "eval.jsonl")}
    assert demo | {"instar/run/handle.py", "instar_protocol/bus.py"} <= names
