"""The tool loop with plain functions. The engine is scripted, to force exact tokens."""

import asyncio
import runpy
from importlib.resources import files

import pytest
from transformers.utils import get_json_schema

import sample_tools
from chats import END, chat_format
from instar.agents.runner import load_runner
from instar.agents.tools.loading import load_tool_runner
from instar.agents.tools.loop import MAX_RESULT_CHARACTERS
from instar.tokens.chat import ChatFormat
from instar_protocol.errors import InstarError
from instar_protocol.messages import Prompt
from instar_services.agent_pool.loading import check_agent_files
from instar_services.config import load_config, map_paths
from manual import ROOT
from tiny import tiny_tokenizer
from tool_episodes import DONE, call, calling, play


def runner_of(*names, chat=None):
    return load_tool_runner([f"sample_tools:{name}" for name in names], chat or chat_format())


async def test_the_model_sees_the_schema_and_the_results_as_transformers_writes_them():
    played = await play(runner_of("add", "echo"), calling(call("add", a=2, b=3)), DONE)
    messages = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"a": 2, "b": 3}}]},
        {"role": "tool", "name": "add", "content": "5"},
    ]
    expected = chat_format().tokenizer.apply_chat_template(
        messages, tools=[sample_tools.add, sample_tools.echo], tokenize=False, add_generation_prompt=True
    )
    assert played.engine.prompt() == expected
    assert played.counts == (1, 0)
    assert played.side.episode.stop_reason == "done"
    assert not played.side.transcript.has_reward


@pytest.mark.parametrize("reply", [DONE, f"<think>Should I write <tool_call>?</think>No.{END}", "It is cut o"])
async def test_a_reply_with_no_call_ends_the_episode(reply):
    played = await play(runner_of("add"), reply)
    assert played.counts == (0, 0)
    assert played.side.episode.stop_reason == "done"


async def test_a_replys_calls_run_at_once_and_their_results_keep_the_order():
    reply = calling(call("meet_late"), call("meet"), call("meet"))
    played = await play(runner_of("meet", "meet_late"), reply, DONE)
    assert played.results == ["async", "plain", "plain"]
    assert played.counts == (3, 0)


@pytest.mark.parametrize(
    ("bad_call", "result"),
    [
        (call("add", a="two"), "bad arguments: a: 'two' is not of type 'integer'"),
        (call("add", a=None), "bad arguments: a: None is not of type 'integer'"),
        (call("add", b=1), "bad arguments: 'a' is a required property"),
        (call("add", a=1, c=1), "bad arguments: Additional properties are not allowed ('c' was unexpected)"),
        (call("pick", unit="mile", sizes=[]), "bad arguments: unit: 'mile' is not one of ['m', 'km']"),
        (call("pick", unit="m", sizes=[1, "x"]), "bad arguments: sizes: 1: 'x' is not of type 'number'"),
        (call("subtract"), "there is no tool 'subtract'. The tools are: add, pick, misbehave"),
        (call("misbehave", how="divide"), "ZeroDivisionError: division by zero"),
        (call("misbehave", how="exit"), "SystemExit: 3"),
        (call("misbehave", how="search"), "RuntimeError: the function raised StopIteration"),
        (call("misbehave", how="huge"), "ValueError: Exceeds the limit"),
    ],
)
async def test_an_error_goes_back_to_the_model_and_is_counted(bad_call, result):
    replies = calling(bad_call, call("add", a=1)), calling(call("add", a=2)), DONE
    played = await asyncio.wait_for(play(runner_of("add", "pick", "misbehave"), *replies), 60)
    assert played.results[0].startswith(f"Error: {result}")
    assert played.results[0] in played.engine.prompt(1)
    assert played.results[1:] == ["1", "2"]
    assert played.counts == (3, 1)


async def test_none_is_allowed_where_the_hint_allows_it():
    played = await play(runner_of("pick"), calling(call("pick", unit=None, sizes=[None, 1.5])), DONE)
    assert played.results == ["{'unit': None, 'sizes': [None, 1.5]}"]


QWEN_BROKEN = [
    '<tool_call>\n{"name": "add", "arguments": {"a": \n</tool_call>',
    '<tool_call>\n{"name": "add", "arguments": [1]}\n</tool_call>',
    '<tool_call>\n{"arguments": {}}\n</tool_call>',
    call("add", a=1) + "\n<tool_call>\nadd(1)\n</tool_call>",
    "<tool_call>",
]


@pytest.mark.parametrize("family", ["qwen3", "smollm2"])
@pytest.mark.parametrize("broken", QWEN_BROKEN)
async def test_a_call_that_cannot_be_parsed_goes_back_to_the_model(family, broken):
    played = await play(runner_of("add"), broken + END, DONE, chat=chat_format(family))
    assert played.results == ["Error: a tool call could not be parsed, so no tool was run"]
    assert played.results[0] in played.engine.prompt().rpartition(broken)[2]
    assert played.counts == (1, 1)


async def test_a_call_that_is_cut_off_goes_back_to_the_model():
    played = await play(runner_of("echo"), calling(call("echo", text="far too long " * 50)), DONE, max_tokens=80)
    assert played.results == ["Error: a tool call was cut off at the token limit, so no tool was run"]


@pytest.mark.parametrize(
    ("family", "good", "broken", "end_of_call", "end"),
    [
        ("qwen3", call("add", a=40, b=2), "<tool_call>add</tool_call>", END, END),
        ("gemma3", call("add", a=40, b=2), "<tool_call>add</tool_call>", "<end_of_turn>", "<end_of_turn>"),
        (
            "llama3_1",
            '{"name": "add", "parameters": {"a": 40, "b": 2}}',
            '{"name": "add", "parameters": {"a": }}',
            "<|eot_id|>",
            "<|eot_id|>",
        ),
        (
            "gemma4",
            "<|tool_call>call:add{a:40,b:2}<tool_call|>",
            "<|tool_call>call:add{a:}<tool_call|>",
            "<|tool_response>",
            "<turn|>",
        ),
        (
            "glm4moe",
            "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>40</arg_value>\n"
            "<arg_key>b</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
            "<tool_call>add\n<arg_key>a</tool_call>",
            "<|observation|>",
            "<|user|>",
        ),
    ],
    ids=["qwen3", "gemma3", "llama3_1", "gemma4", "glm4moe"],
)
async def test_each_family_calls_in_its_own_form(family, good, broken, end_of_call, end):
    chat = chat_format(family)
    played = await play(runner_of("add", chat=chat), broken + end_of_call, good + end_of_call, f"Done.{end}", chat=chat)
    error, result = played.results
    assert result == "42"
    assert "Error: " in played.engine.prompt(1), error
    assert "42" in played.engine.prompt(2)
    assert played.counts == (2, 1)


async def test_a_long_result_keeps_its_start_and_end():
    times = MAX_RESULT_CHARACTERS
    played = await play(runner_of("echo"), calling(call("echo", text="<ab>", times=times)), DONE)
    kept = "<ab>" * (times // 8)
    assert played.results == [f"{kept}\n[{3 * times} characters left out]\n{kept}"]


async def test_a_result_stays_text():
    spells_end = call("echo", text=END).replace("|", "\\u007c")
    played = await play(runner_of("echo", "misbehave"), calling(spells_end, call("misbehave", how="surrogate")), DONE)
    assert played.results == [END, "a?b"]
    (first, reply, _), (second, _, _) = played.engine.served
    observation = second[len(first) + len(reply) :]
    assert observation.count(chat_format().tokenizer.eos_token_id) == 1  # the template's own


async def test_a_model_that_never_stops_calling_ends_at_the_turn_limit_unscored():
    played = await play(runner_of("add"), *[calling(call("add", a=1))] * 2, max_turns=2)
    assert (played.side.episode.stop_reason, played.side.episode.scored) == ("max_turns", False)
    assert played.counts == (2, 0)


async def test_a_tool_has_the_name_that_the_config_gives():
    played = await play(runner_of("twice"), calling(call("twice", a=4)), DONE)
    assert played.results == ["8"]


async def test_a_rows_tools_choose_what_is_offered():
    runner = runner_of("add", "echo")
    prompt = Prompt("hi", tools=[get_json_schema(sample_tools.echo)])
    played = await play(runner, calling(call("add", a=1), call("echo", text="x")), DONE, prompt=prompt)
    assert "Adds two numbers" not in played.engine.prompt(0)
    assert played.results == ["Error: there is no tool 'add'. The tools are: echo", "x"]

    failed = await play(runner, DONE, prompt=Prompt("hi", tools=[get_json_schema(sample_tools.pick)]))
    assert failed.error == "a row's tools name 'pick', but agent.tools has only add, echo"


async def test_the_recipes_rows_give_the_same_tokens_as_with_its_own_env(tmp_path):
    recipe = ROOT / "examples" / "tools"
    row = runpy.run_path(str(recipe / "prepare.py"))["row"](100, 200)
    (tmp_path / "tools.py").write_text("from sample_tools import add\n\nmultiply = add\n")
    chat = chat_format("smollm2")
    runners = [
        load_runner(recipe / "agent.py"),
        load_tool_runner([f"{tmp_path}/tools.py:multiply", f"{tmp_path}/tools.py:add"], chat),
    ]
    prompt = Prompt(row["prompt"], row["label"], row["tools"])
    replies = calling(call("add", a=100, b=200)), DONE
    by_env, by_tools = [await play(runner, *replies, chat=chat, prompt=prompt) for runner in runners]
    assert by_tools.results == ["300"]
    assert by_tools.engine.served == by_env.engine.served


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        (["sample_tools:no_hint"], "sample_tools:no_hint has no schema: Argument a is missing a type hint"),
        (["sample_tools:no_docstring"], "sample_tools:no_docstring has no schema: .* no docstring"),
        (["sample_tools:undescribed"], "no description for the argument 'a'"),
        (["sample_tools:takes_rest"], r"by its name, which `\*\*rest: int` does not"),
        (["sample_tools:takes_tensor"], "takes a value that a model cannot write"),
        (["sample_tools:meeting"], "sample_tools:meeting is not a function"),
        (["sample_tools:absent"], "sample_tools:absent failed to load"),
        (["calculator"], "cannot load 'calculator': expected file.py:function or module:function"),
        (["sample_tools:add", f"{sample_tools.__file__}:add"], "two tools called 'add', from sample_tools:add and /"),
    ],
)
def test_a_mistake_in_the_tools_is_named(entries, problem):
    with pytest.raises(InstarError, match=problem):
        load_tool_runner(entries, chat_format())


def test_a_model_that_cannot_call_tools_is_named():
    own_form = tiny_tokenizer((files("trl") / "chat_templates" / "glm4moe.jinja").read_text())
    with pytest.raises(InstarError, match=r"cannot be parsed: set model\.response_template"):
        runner_of("add", chat=ChatFormat(own_form))

    base = tiny_tokenizer("")
    with pytest.raises(InstarError, match=r"set model\.chat_template"):
        runner_of("add", chat=ChatFormat(base))


def write_task(folder, model_folder, tools):
    folder.mkdir(exist_ok=True)
    (folder / "task.py").write_text(
        "def no_hint(a):\n    'Has no hint.'\n\n\n"
        "def ping() -> str:\n    'Answers.'\n    return 'pong'\n\n\n"
        "def length(reply):\n    return len(reply)\n"
    )
    (folder / "train.jsonl").write_text('{"prompt": "hi"}\n')
    (folder / "task.toml").write_text(
        f'model = {{ name = "{model_folder}", device = "cpu" }}\n'
        f'agent = {{ tools = {tools}, rewards = ["task.py:length"] }}\n'
        'data.train = "train.jsonl"\n'
        "rollout = { groups_per_step = 1, samples_per_prompt = 2, max_new_tokens = 4 }\n"
        "train.steps = 1\n"
    )
    return load_config(folder / "task.toml", [f"run.dir={folder}", "engine.backend=builtin"])


def test_the_early_check_names_a_mistake(tmp_path, model_folder):
    with pytest.raises(InstarError, match=r"task\.py:no_hint has no schema"):
        check_agent_files(write_task(tmp_path, model_folder, ["task.py:no_hint"]))


def test_a_run_has_the_counts_among_its_metrics(cluster, model_folder):
    lines = cluster.train(write_task(cluster.folder, model_folder, ["task.py:ping"]))
    (step,) = [line for line in lines if "reward" in line]
    assert (step["failed_episodes"], step["info/tool_calls"], step["info/tool_errors"]) == (0, 0, 0)
    assert step["reward"] == step["reward_parts/length"] > 0


def test_a_servers_files_are_found_from_the_configs_folder_and_move_with_it(tmp_path, model_folder):
    config = write_task(tmp_path, model_folder, '[{ command = ["python", "task.py", "train.jsonl", "."] }]')
    assert config.agent.tools[0].command == ["python", f"{tmp_path}/task.py", f"{tmp_path}/train.jsonl", "."]
    map_paths(config, lambda path: f"/moved{path}")
    assert config.agent.tools[0].command[1] == f"/moved{tmp_path}/task.py"
