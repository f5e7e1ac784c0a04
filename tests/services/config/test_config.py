import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import instar
from instar import InstarError, read_prompts
from instar_services.config import dump_config, load_config
from instar_services.config.keys import FIELDS
from instar_services.launch.plan import Node, plan_services

ROOT = Path(__file__).parents[3]
MINIMAL = "model.name = 'org/model'\nagent.path = 'agent.py'\ndata.train = 'data/train.jsonl'\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "run.toml").write_text(MINIMAL)
    return tmp_path / "run.toml"


def test_paths_are_relative_to_the_file_or_for_overrides_to_the_working_folder(path, tmp_path, monkeypatch):
    (tmp_path / "here" / "local").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    sampling = ["rollout.stop=['a=b']", "rollout.temperature=.7", 'rollout.json_schema={"items": {"type": "null"}}']
    config = load_config(path, ["run.dir=2024", "train.lr=0", *sampling])
    assert (config.agent.path, config.run.dir) == (str(tmp_path / "agent.py"), str(tmp_path / "here" / "2024"))
    assert (config.model.name, config.train.lr, config.rollout.stop) == ("org/model", 0, ["a=b"])
    assert load_config(path, ["model.name=local"]).model.name == str(tmp_path / "here" / "local")

    (tmp_path / "saved.toml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.toml") == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "did you mean train.steps"),
        ("train.temperature=1", "did you mean"),
        ("lr=1", "did you mean train.lr"),
        ("train.zzz=1", r"\[train\] has steps"),
        ("train.steps", "section.key=value"),
        ("train.steps=-1", "train.steps cannot be -1"),
        ("train.lr=fast", "train.lr cannot be 'fast'"),
        ("train.lr=inf", "finite"),
        ("model.dtype=half", "expected 'auto' or"),
        ("rollout.top_p=1.7", "top_p must be from 0 to 1"),
        ("rollout.samples_per_prompt=1", "grpo compares"),
        ("rollout.ahead=9", "train.max_lag"),
        ("rollout.n=4", r"\[rollout\] has"),
        ("engine.vllm.logprobs_mode=raw_logprobs", "distribution that was sampled"),
        ("engine.backend=builtin engine.tensor_parallel=2", "one rank"),
        ("engine.tensor_parallel=4 engine.expert_parallel=2", "all ranks of an engine"),
        ("train.ranks=2 train.tensor_parallel=2 train.context_parallel=2", "must be a multiple"),
        ("train.ranks=2 train.expert_parallel=2 train.loader=transformers", "train.loader=automodel"),
        ("train.routing_replay=true engine.vllm.enable_prefix_caching=false", "only with prefix caching"),
        ("train.estimator=gpro", "grpo, dr_grpo"),
        ("train.estimator=on_policy_distill", "needs a teacher"),
        ("train.gamma=0.9", "per_turn"),
        ("train.loss=gspo train.dual_clip=3", "ppo_clip"),
        ("train.kl_coef=0.1 sft.data=a", "before sft.data"),
        ("lora.rank=4 train.loader=automodel", "LoRA"),
        ("lora.alpha=8", "without lora.rank"),
        ("train.steps=0", "nothing to train"),
        ("run.name=a.b", "letters, digits"),
        ("bus.url=nats://secret@127.0.0.1", "INSTAR_BUS_TOKEN"),
    ],
)
def test_a_bad_setting_is_named(path, override, message):
    with pytest.raises(InstarError, match=message):
        load_config(path, override.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [("model.name = 'm'", "must set agent.path"), ("[model", "not valid TOML"), ("[trian]\nlr = 1", "train.lr")],
)
def test_a_bad_file_is_explained(path, text, message):
    path.write_text(text)
    with pytest.raises(InstarError, match=message):
        load_config(path)


def test_every_shipped_config_loads_and_every_key_is_documented():
    shipped = list(ROOT.glob("examples/**/*.toml"))
    assert shipped and len(shipped) >= 14
    for path in shipped:
        config = load_config(path)
        assert config.train.distills or config.agent.env or Path(config.agent.path).is_file()
        if path.name == "gpu.toml":  # each of the 16 GPUs has one job
            seats = [
                (s.node, gpu) for s in plan_services(config, [Node(64, 8)] * 2) if s.role == "engine" for gpu in s.gpus
            ]
            assert config.train.ranks == 8 and sorted(seats) == [(1, gpu) for gpu in range(8)]
    documented = re.findall(r"^\| `(\w+\.\w+)` \|", (ROOT / "docs" / "configuration.md").read_text(), re.MULTILINE)
    assert documented == list(FIELDS)


def test_the_addition_example_never_trains_on_an_evaluation_sum():
    train, held_out = (
        {frozenset(re.findall(r"\d+", p.content)) for p in read_prompts(ROOT / "examples" / "addition" / name)}
        for name in ("train.jsonl", "eval.jsonl")
    )
    assert len(held_out) >= 96 and not train & held_out


def test_vllm_arguments_pass_through_from_the_file_and_the_command_line(path):
    path.write_text(MINIMAL + "[engine.vllm]\nenforce_eager = true")
    assert load_config(path, ["engine.vllm.block_size=32"]).engine.vllm == {"enforce_eager": True, "block_size": 32}


def test_the_light_parts_load_no_torch():
    modules = "instar, instar.agents, instar.records.export, instar.records.report, instar_services.cli, "
    modules += "instar_services.router.service, instar_services.broadcaster.service, instar_services.launch.tail"
    code = f"import sys, {modules}; assert not {{'torch', 'transformers'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    assert all(getattr(instar, name) for name in instar.__all__)


@pytest.mark.parametrize("script", sorted((ROOT / "benchmarks").glob("*.py")), ids=lambda script: script.stem)
def test_a_benchmark_finds_its_imports(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    assert runpy.run_path(str(script))["__doc__"]
