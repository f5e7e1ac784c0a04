"""Each recipe's own files on a tiny model, and its rewards on replies that are given."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import datasets
import PIL.Image
import pytest

from instar import InstarError, read_prompts, sandbox
from instar.agents.runner import load_runner
from instar.sandbox import Sandbox
from instar_services.config import load_config
from scripted_env import run as play_env
from tiny import saved, tiny_vision_model

GSM8K = {"question": "Two and two thousand?", "answer": "Add them.\n#### 2,002"}
DAPO = {"prompt": [{"role": "user", "content": "Half of one?"}], "reward_model": {"ground_truth": "\\frac{1}{2}"}}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes") / "examples"
    shutil.copytree(Path(__file__).parents[2] / "examples", root, ignore=shutil.ignore_patterns("data"))
    rows = [GSM8K, DAPO, DAPO, *(GSM8K | {"question": f"Number {n}?"} for n in range(6))]
    (root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for recipe in ("maths", "tools", "code", "geometry", "nim"):
        arguments = [root / "rows.jsonl"] if recipe == "maths" else []
        subprocess.run([sys.executable, root / recipe / "prepare.py", *arguments], check=True, timeout=100)
    return root


@pytest.mark.parametrize("recipe", ["maths", "tools", "code", "geometry", "distill", "nim", "sums"])
def test_a_recipe_trains_a_tiny_model(cluster, examples, model_folder, tmp_path, recipe):
    model = model_folder
    if recipe == "geometry":
        vision, processor = tiny_vision_model()
        model = saved(vision, tmp_path / "vision", processor)
    overrides = f"model.name={model} model.device=cpu model.processor_args={{}} engine.backend=builtin train.steps=2"
    overrides += " rollout.max_new_tokens=6 rollout.samples_per_prompt=2 sft.batch_size=32"
    overrides += f" frozen.model={model}" * (recipe == "distill")
    config = load_config(examples / recipe / "cpu.toml", overrides.split())
    if config.data.eval:
        few = Path(config.data.eval).with_name("few.jsonl")
        few.write_text("".join(Path(config.data.eval).read_text().splitlines(True)[:2]))
        config.data.eval = str(few)
    else:
        config.eval.seeds = 2
    lines = cluster.train(config)
    assert [line["failed_episodes"] for line in lines if "reward" in line] == [0, 0]
    assert lines[-1]["eval_episodes"] == 2 and (cluster.folder / "final" / "config.json").exists()


async def rewards(examples, recipe, prompt, *plays, **settings):
    env = load_runner(examples / recipe / "agent.py").env_cls
    return [(await play_env(env, *replies, prompt=prompt, max_length=4000, **settings)).reward for replies in plays]


async def test_maths_reads_both_kinds_of_data_and_grades_by_value(examples):
    prompts = [p for name in ("train", "eval") for p in read_prompts(examples / "maths" / "data" / f"{name}.jsonl")]
    assert len(prompts) == 8 and {prompt.label for prompt in prompts} == {"2002", "\\frac{1}{2}"}
    half = next(prompt for prompt in prompts if prompt.label != "2002")
    assert await rewards(examples, "maths", half, ["So \\boxed{0.5}"], ["So \\boxed{2}"]) == [1, 0]


async def test_the_calculator_answers_calls(examples):
    prompt, requests = read_prompts(examples / "tools" / "data" / "eval.jsonl")[0], []
    call = f"<tool_call>{json.dumps(prompt.row['messages'][1]['tool_calls'][0]['function'])}</tool_call>"
    assert await rewards(examples, "tools", prompt, [call, prompt.label], requests=requests) == [1]
    assert len(requests) == 2 and await rewards(examples, "tools", prompt, ["7"]) == [0]


async def test_code_is_rewarded_for_its_results_alone(examples):
    prompt = next(p for p in read_prompts(examples / "code" / "data" / "train.jsonl") if "x plus" in p.content)
    number = json.loads(prompt.label)[0]
    replies = [f"```python\ndef f(x):\n    return x + {n}\n```" for n in (number, 1)]
    assert await rewards(examples, "code", prompt, *([r] for r in [*replies, "raise SystemExit(0)"])) == [1, 0, 0]


async def test_geometry_runs_its_tool_and_loads_rows_in_geo3ks_form(examples, tmp_path):
    prompt, (_, processor) = (read_prompts(examples / "geometry" / "data" / "eval.jsonl")[0], tiny_vision_model())
    turns, requests = [m["content"] for m in prompt.row["messages"]], []
    assert await rewards(examples, "geometry", prompt, turns[1::2], tokenizer=processor, requests=requests) == [1]
    assert turns[2] in processor.decode(requests[1][0])

    columns = {"images": [[PIL.Image.new("RGBA", (8, 8))]], "problem": ["<image>Find x."], "answer": ["3"]}
    rows = datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image()))
    for split in ("train", "test"):
        rows.to_parquet(tmp_path / f"{split}.parquet")
    subprocess.run([sys.executable, examples / "geometry" / "prepare.py", tmp_path], check=True, timeout=100)
    (loaded,) = read_prompts(examples / "geometry" / "data" / "geo3k-eval.jsonl")
    assert [part["type"] for part in loaded.content[0]["content"]] == ["image", "text"] and loaded.label == "3"


async def test_the_sandbox_holds_its_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "kept")
    (tmp_path / "private").write_text("kept")
    box = Sandbox(seconds=3, memory=2**28, output=2000)
    assert await box.run("open('a', 'w').write('x'); print(6 * 7)") == sandbox.Outcome("42\n", True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        for code, words in {
            f"import socket; socket.create_connection({server.getsockname()}, 1)": "refused",
            f"open('{sys.prefix}/planted', 'w')": "Read-only",
            f"open('{tmp_path}/private')": "No such file",
            "import os; os.environ['SECRET']": "KeyError",
            "bytearray(2**29)": "MemoryError",
            "while True: print('x')": "2000 bytes",
            "import os, time; os.fork(); time.sleep(99)": "3 seconds",
        }.items():
            outcome = await box.run(code)
            assert not outcome.ok and words in outcome.output and len(outcome.output) < 2100


async def test_with_no_sandbox_code_is_refused_unless_the_user_opts_out(monkeypatch):
    monkeypatch.setattr(sandbox.shutil, "which", lambda *_, **__: None)
    with pytest.raises(InstarError, match=sandbox.OPT_OUT):
        Sandbox()
    monkeypatch.setenv(sandbox.OPT_OUT, "1")
    assert (await Sandbox().run("print(1)")).output == "1\n"
