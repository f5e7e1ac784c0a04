"""Follows each page as its reader would, on a tiny model: saves its files, runs its Python, and trains its configs."""

import contextlib
import copy
import dataclasses
import io
import itertools
import json
import re
import runpy
import shutil
import signal
import sys
import uuid
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

import instar
from cluster import Cluster, Letters
from instar.agents.runner import load_runner
from instar_services.config import dump_config, load_config
from instar_services.trainer import loop as stock_loop
from loops import PROMPTS, SHORT, metrics_of
from manual import CLI, PAGES, README, ROOT, blocks, commands, parse
from scripted_env import run as play_env
from tiny import tiny_model, tiny_tokenizer

DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
TRAINING_LOOP = DOCS / "training-loop.md"
HUB_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
SMALL = [
    "model.device=cpu",
    "engine.backend=builtin",
    "rollout.groups_per_step=2",
    "rollout.samples_per_prompt=2",
    "rollout.max_new_tokens=6",
]
READING_COMMANDS = ("report", "tail", "export", "replay", "try", "regrade")

# The first two have tests of their own below, and tests/records runs the protocol's script against a bus.
TESTED_APART = (README, TUTORIAL, DOCS / "protocol.md")
WITH_PYTHON = [page for page in PAGES if any(block.language == "python" for block in blocks(page))]
TO_FOLLOW = [DOCS / "runs.md", *(page for page in WITH_PYTHON if page not in TESTED_APART)]


class Reader:
    """Works in one folder. It skips commands that install, deploy or evaluate, which test_pages.py only parses."""

    def __init__(self, folder, nats_server, model_folder):
        self.folder = folder
        self.metrics = []  # the lines of the latest run
        self.printed = defaultdict(list)  # by the reading command's name
        self._nats_server = nats_server
        self._model_folder = model_folder
        self._starts = Counter()  # by the run's folder

    def follow(self, page):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            patch.syspath_prepend(self.folder)
            for block in blocks(page):
                code = block.code
                for name in HUB_MODELS:
                    code = code.replace(name, self._model_folder)
                if block.file_name:
                    Path(block.file_name).write_text(code)
                    sys.modules.pop(Path(block.file_name).stem, None)  # a reader's next command would import it anew
                elif block.language == "python":
                    exec(compile(code, page.name, "exec"), {})
                elif block.language == "sh":
                    for words in commands(block):
                        self._type(words)

    def _type(self, words):
        match words:
            case ["python", script]:
                runpy.run_path(script, run_name="__main__")
            case ["cp", source, target]:
                shutil.copy(ROOT / source, target)
            case ["instar", "run", *_]:
                parameters = parse(words)
                self._train(Path(parameters["config"]), list(parameters["overrides"] or ()))
            case ["instar", name, *arguments] if name in READING_COMMANDS:
                if name == "try":  # the tiny tokenizer takes a token for nearly each letter
                    arguments.append("rollout.max_new_tokens=200")
                with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as screen:
                    patch.setattr(sys, "stderr", sys.stderr)  # which some commands wrap
                    patch.setattr(signal, "signal", lambda *_: None)  # tail would let a closed pipe end pytest
                    assert not CLI.main([name, *arguments], standalone_mode=False)
                self.printed[name].append(screen.getvalue())

    def _train(self, path, overrides):
        """Trains one step more than the run's folder has, with the config's own agent, data and loop."""
        config = load_config(path, overrides + SMALL)
        self._starts[config.run.dir] += 1
        config.train.steps = self._starts[config.run.dir]
        if config.data.eval:
            config.data.eval = first_rows(config.data.eval)
        if config.sft.data:
            config.sft.data = first_rows(config.sft.data)
        run_folder = Path(config.run.dir)
        run_folder.mkdir(parents=True, exist_ok=True)
        (run_folder / "config.toml").write_text(dump_config(config))

        address = dataclasses.replace(self._nats_server, run=uuid.uuid4().hex)
        with contextlib.closing(Cluster(address, run_folder)) as cluster, pytest.MonkeyPatch.context() as patch:
            if config.train.loop:
                patch.setattr(stock_loop, "train", run_own_loop)
            self.metrics = cluster.train(config)
        steps = [line for line in self.metrics if "reward" in line]
        assert [line["failed_episodes"] for line in steps] == [0] * config.train.steps
        assert (run_folder / "final" / "config.json").exists()


def first_rows(path):
    few = Path(path).with_suffix(".few.jsonl")
    few.write_text("".join(Path(path).read_text().splitlines(keepends=True)[:2]))
    return str(few)


def run_own_loop(run, config):
    """Runs the script in `train.loop`, whose `instar.connect()` gets the run that is already open."""
    run.config = config
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(instar, "connect", lambda: contextlib.nullcontext(run))
        runpy.run_path(config.train.loop, run_name="__main__")


def definitions(page):
    """Returns the names that the page's Python defines outside its files."""
    names = {}
    for block in blocks(page):
        if block.language == "python" and not block.file_name:
            exec(compile(block.code, page.name, "exec"), names)
    return names


@pytest.fixture(scope="module")
def after_readme(tmp_path_factory, nats_server, model_folder):
    """A folder with the README's files and its finished run, on which the other pages build."""
    reader = Reader(tmp_path_factory.mktemp("readme"), nats_server, model_folder)
    reader.follow(README)
    return reader.folder


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory, nats_server, model_folder):
    reader = Reader(tmp_path_factory.mktemp("tutorial"), nats_server, model_folder)
    reader.follow(TUTORIAL)
    return reader


def test_the_readme_ends_with_a_report_and_an_export(after_readme):
    assert (after_readme / "runs" / "mine" / "report.html").exists()
    assert (after_readme / "rows.parquet").exists()


@pytest.mark.parametrize("page", TO_FOLLOW, ids=lambda page: page.name)
def test_a_page_can_be_followed(page, after_readme, tmp_path, nats_server, model_folder):
    folder = shutil.copytree(after_readme, tmp_path / "reader")
    Reader(folder, nats_server, model_folder).follow(page)


def test_the_tutorial_warm_starts_trains_and_evaluates(tutorial):
    for key in ("sft_loss", "reward", "eval_reward"):
        assert any(key in line for line in tutorial.metrics)


def test_the_tutorials_bug_shows_in_a_try_and_is_gone_after_the_mend(tutorial):
    before, after = tutorial.printed["try"]
    assert "tool calls 1" in before and "\nreward 0, " in before and "\nreward 1, " in after
    assert tutorial.printed["regrade"]


def test_the_reference_has_every_metric_of_the_tutorials_run(tutorial):
    documented = set(re.findall(r"`(\w+)`", (DOCS / "run-files.md").read_text()))
    undocumented = {key for line in tutorial.metrics for key in line} - documented
    assert not {key.removeprefix("eval_") for key in undocumented} - documented


async def test_the_tutorials_agent_answers_a_tool_call_and_rewards_the_right_number(tutorial):
    env = load_runner(tutorial.folder / "calculator.py").env_cls
    prompt = instar.read_prompts(tutorial.folder / "eval.jsonl")[0]
    function = prompt.row["messages"][1]["tool_calls"][0]["function"]
    call = f"<tool_call>{json.dumps(function)}</tool_call>"

    requests = []
    right = await play_env(env, call, f"It is {prompt.label}.", prompt=prompt, max_length=4000, requests=requests)
    second_context = tiny_tokenizer().decode(requests[1][0])
    assert right.reward == 1
    assert prompt.label in second_context.partition(call)[2]

    wrong = await play_env(env, "It is 7.", prompt=prompt, max_length=4000)
    assert wrong.reward == 0


def test_the_tutorial_has_the_data_and_settings_of_the_recipe_whose_result_it_quotes(tutorial, tmp_path, monkeypatch):
    recipe = shutil.copytree(ROOT / "examples" / "tools", tmp_path / "tools", ignore=shutil.ignore_patterns("data"))
    monkeypatch.setattr(sys, "argv", ["prepare.py"])
    runpy.run_path(str(recipe / "prepare.py"), run_name="__main__")
    for name in ("sft.jsonl", "eval.jsonl", "train.jsonl"):
        assert (tutorial.folder / name).read_bytes() == (recipe / "data" / name).read_bytes()

    ours = load_config(tutorial.folder / "calculator.toml")
    theirs = load_config(recipe / "cpu.toml", [f"agent.path={ours.agent.path}", f"sft.data={ours.sft.data}"])
    for section in ("agent", "sft", "rollout", "train"):
        assert getattr(ours, section) == getattr(theirs, section)


def test_the_loop_pages_update_stage_and_scheme_do_what_it_says(cluster):
    names = definitions(TRAINING_LOOP)
    cluster.start(Letters)
    policy = instar.Policy.wrap(tiny_model(), tiny_tokenizer())
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-4)
    before = copy.deepcopy(policy.parameters())

    def doubled(batches):
        for batch in batches:
            for group in batch.groups:
                group.episodes = group.episodes * 2
            yield batch

    sizes = []
    with cluster.connect() as run:
        run.publish(policy)
        never_solved = itertools.repeat(PROMPTS[0])
        settings = SHORT | {"groups": 1, "ahead": 0, "steps": 2}
        for batch in names["distinct"](doubled(names["more_for_hard_prompts"](run, never_solved, **settings))):
            sizes.append(len(batch.episodes))
            names["ppo_update"](policy, optimizer, batch)
            run.publish(policy)

    assert sizes == [SHORT["samples"], 4 * SHORT["samples"]]
    assert not all(map(torch.equal, before, policy.parameters()))
    assert all(line["forwarded_tokens"] and line["gated_fraction"] == 0 for line in metrics_of(cluster))
