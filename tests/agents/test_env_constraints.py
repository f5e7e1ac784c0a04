"""Constraints in an Env, in the tool loop and for players. The engine takes random walks through each grammar."""

import json
import re

import jsonschema
import pytest

from chats import Engine
from instar import Policy
from instar.agents import ChatAgent, ChatAgentRunner, Env, Result, SamplingParams, StepEnvRunner
from instar.agents.chat.client import complete
from instar.agents.runner import Rollout, outcome_of
from instar.agents.tools.loading import load_tool_runner
from instar_protocol.messages import FailedEpisode, Prompt, Task, Tokens
from instar_services.config.schema import RolloutConfig
from loops import PROMPTS
from tiny import tiny_model, tiny_tokenizer
from walks import model_chat, walk

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
DIGITS = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "required": ["a", "b"]}
STRICT_ADD = {"type": "function", "function": {"name": "add", "parameters": DIGITS, "strict": True}}
SETTINGS = {"json_schema": DIGITS, "regex": "[0-9]{3}", "choices": ["yes", "no"]}
FREE = "Anything"
QUESTION = [{"role": "user", "content": "hi"}]


class Walker:
    """Answers with a random reply within the request's grammar, or else with `FREE`."""

    def __init__(self, model="qwen3", seed=0):
        self.chat = model_chat(model)
        self.grammars = []
        self._seeds = iter(range(100 * seed, 100 * seed + 100))

    async def __call__(self, context, sampling, **_):
        assert sampling.constraint is None  # an engine refuses one
        self.grammars.append(sampling.grammar)
        ids = None if sampling.grammar else self.chat.encode_more(FREE + self.chat.turn_ends[0])
        while ids is None:
            ids = walk(self.chat, sampling.grammar, next(self._seeds), max_tokens=200)
        return Tokens("r", 0, ids, [-0.5] * len(ids), [0] * len(ids), "stop_token")


async def play(runner, engine, params=None, prompt=None, max_turns=5, frozen=None):
    """Returns the episode's sides, or the `FailedEpisode`."""
    task = Task("t", "train", prompt or Prompt("hi"), 1, (params or SamplingParams()).checked(), 20_000, 0, 0)
    frozen = frozen and Rollout("e", task, frozen.chat, max_turns, frozen)
    rollout = Rollout("e", task, engine.chat, max_turns, engine, frozen=frozen)
    return await outcome_of(runner.run(rollout), rollout)


def asking(*changes, first=None):
    """A runner whose Env asks again with each change of the settings."""

    class Asking(Env):
        async def reset(self, state):
            self.changes = list(changes)
            return state | {"sampling_params": first}

        async def step(self, state):
            if not self.changes:
                return Result(1)
            return Result(observation=QUESTION, terminated=False, sampling_params=self.changes.pop(0))

    return StepEnvRunner(Asking)


def replies_of(sides):
    assert not isinstance(sides, FailedEpisode), sides.error
    return [message for message in sides[0].transcript.completion if message["role"] == "assistant"]


def kind_of(answer):
    """Returns the name of the setting that an answer fits, or else the answer."""
    if answer.startswith("{"):
        jsonschema.validate(json.loads(answer), DIGITS)
        return "json_schema"
    if re.fullmatch(SETTINGS["regex"], answer):
        return "regex"
    return "choices" if answer in SETTINGS["choices"] else answer


def kinds_of(sides):
    return [kind_of(reply["content"]) for reply in replies_of(sides)]


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("model", ["qwen3", "qwen3_thinking_2507", "gptoss"])
async def test_the_configs_constraint_binds_each_turn(name, model):
    params = RolloutConfig(**{name: SETTINGS[name]}).sampling()
    assert kinds_of(await play(asking(None), Walker(model), params)) == [name, name]


async def test_a_step_replaces_keeps_and_lifts_the_constraint():
    changes = [{"regex": SETTINGS["regex"]}, {"temperature": 0.5}, SamplingParams(json_schema=DIGITS), {"regex": ""}]
    sides = await play(asking(*changes), Walker(), SamplingParams(choices=SETTINGS["choices"]))
    assert kinds_of(sides) == ["choices", "regex", "regex", "json_schema", FREE]


async def test_reset_constrains_the_first_reply():
    runner = asking(None, first={"choices": SETTINGS["choices"]})
    assert kinds_of(await play(runner, Walker(), SamplingParams(regex="a"))) == ["choices", "choices"]


async def test_the_answer_is_whole_with_its_prefill_and_the_tags_that_it_spells():
    prompt = Prompt([*QUESTION, {"role": "assistant", "content": "It is"}])
    answer = "It is <tool_call> or <|im_end|>"
    for each in (prompt, None):
        [reply] = replies_of(await play(asking(), Walker(), SamplingParams(choices=[answer]), each))
        assert reply["content"] == answer


@pytest.mark.parametrize(
    ("model", "changes", "tools", "reason"),
    [
        ("qwen3", {"regex": "("}, None, "invalid regex"),
        ("qwen3", {"json_schema": {"type": "array", "maxItems": 10**9}}, None, "the limit is 10,000"),
        ("qwen3", {"regex": "a", "choices": ["a"]}, None, "one constraint"),
        ("lfm2_2_5", {"regex": "a"}, [STRICT_ADD], "chat template calls tools"),
    ],
)
async def test_a_constraint_that_cannot_be_honoured_fails_the_episode_before_any_reply(model, changes, tools, reason):
    engine = Walker(model)
    failed = await play(asking(first=changes), engine, prompt=Prompt("hi", tools=tools))
    assert reason in failed.error
    assert not engine.grammars


@pytest.mark.parametrize("model", ["qwen3", "qwen3_coder", "gemma4_v5"])
async def test_the_tool_loop_makes_valid_calls_until_its_typed_answer(model):
    runner = load_tool_runner(["sample_tools:add"], model_chat(model))
    params = SamplingParams(choices=SETTINGS["choices"])
    calls = []
    for seed in range(4):
        sides = await play(runner, Walker(model, seed), params, Prompt("hi", tools=[STRICT_ADD]), max_turns=20)
        *calling, answer = replies_of(sides)
        assert kind_of(answer["content"]) == "choices"
        assert sides[0].episode.info["tool_errors"] == 0
        calls += [call["function"] for reply in calling for call in reply["tool_calls"]]
    assert calls
    for call in calls:
        jsonschema.validate(call["arguments"], DIGITS)


async def test_only_a_strict_tool_brings_a_grammar_by_itself():
    runner = load_tool_runner(["sample_tools:add"], model_chat("qwen3"))
    for tools in (None, [STRICT_ADD]):
        engine = Walker()
        await play(runner, engine, prompt=Prompt("hi", tools=tools), max_turns=1)
        assert list(map(bool, engine.grammars)) == [bool(tools)]


async def test_without_a_grammar_for_calls_one_that_breaks_a_strict_schema_is_not_run():
    chat = model_chat("lfm2_2_5")
    calls = [f"<|tool_call_start|>[add(a={a}, b=2)]<|tool_call_end|><|im_end|>" for a in (10, 1)]
    runner = load_tool_runner(["sample_tools:add"], chat)
    [side] = await play(runner, Engine(chat, [*calls, "Done.<|im_end|>"]), prompt=Prompt("hi", tools=[STRICT_ADD]))
    refused, result = (message["content"] for message in side.transcript.completion if message["role"] == "tool")
    assert refused.startswith("Error")
    assert result == "3"


async def test_a_strict_schema_that_no_grammar_can_follow_is_checked_after_sampling(caplog):
    chat = model_chat("qwen3")
    parameters = DIGITS | {"propertyNames": {"maxLength": 1}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": parameters, "strict": True}}]
    call = '<tool_call>\n{"name": "add", "arguments": {"a": %d, "b": 2}}\n</tool_call><|im_end|>'
    engine = Engine(chat, [call % 10, call % 1, "Done.<|im_end|>"])
    [side] = await play(load_tool_runner(["sample_tools:add"], chat), engine, prompt=Prompt("hi", tools=tools))
    refused, result = (message["content"] for message in side.transcript.completion if message["role"] == "tool")
    assert refused.startswith("Error") and result == "3"
    assert caplog.text.count("calls of add are only checked after sampling") == 1


async def test_the_runs_constraint_binds_players_that_train_and_any_other_caller_can_ask_for_one():
    kinds = {}

    class Game(ChatAgent):
        async def run(self, ctx):
            for name, model in (("trained", None), ("untrained", ctx.untrained_model), ("frozen", ctx.frozen_model)):
                player = ctx.player(name, model)
                plain = await complete(player, QUESTION)
                own = await complete(player, QUESTION, guided_regex=SETTINGS["regex"])
                kinds[name] = [kind_of(plain), kind_of(own)]
            return Result(1)

    await play(ChatAgentRunner(Game), Walker(), SamplingParams(choices=["yes"]), frozen=Walker("gptoss"))
    assert kinds == {"trained": ["choices", "regex"], "untrained": [FREE, "regex"], "frozen": [FREE, "regex"]}


def test_a_loops_constraint_reaches_the_engine_in_batches_and_evaluations(cluster):
    class Choosing(Env):
        async def step(self, state):
            return Result(float(state["action_message"]["content"] in SETTINGS["choices"]))

    cluster.start(Choosing)
    sampling = SamplingParams(max_tokens=8, choices=SETTINGS["choices"])
    with cluster.connect() as run:
        run.publish(Policy.wrap(tiny_model(), tiny_tokenizer()))
        assert run.evaluate(PROMPTS[:2], sampling=sampling) == 1
        [batch] = run.batches(PROMPTS, groups=1, samples=2, steps=1, ahead=0, sampling=sampling)
    assert [episode.reward for episode in batch.episodes] == [1, 1]
