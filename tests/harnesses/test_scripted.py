"""Each harness calls a tool and then gives its answer. The engine is scripted, and the rest is real."""

import re
from dataclasses import dataclass, field
from importlib.metadata import version
from unittest.mock import ANY

import msgspec
import numpy as np
import pytest
import torch

import instar
from chats import assert_trains_once
from gradients import gradient
from harness_episodes import HARNESSES, PAGE, QUESTION, calls, english_format, long_model, play, says
from instar.batch import Batch
from instar.sampling.grammar import Grammars
from instar_protocol.messages import Group, Sampling

ADD = calls("add", a=1234, b=4321)
TYPED = says('{"sum": 5555}')
SUM = "echo $((1234 + 4321))"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat sum"


@dataclass
class Script:
    """What the model says to a harness, and what the page says of that harness."""

    replies: list
    segments: int = 1
    is_constrained: bool = True  # whether plain text is ruled out
    sends: dict = field(default_factory=dict)  # the sampling settings that differ from the run's
    warnings: tuple = ()  # a part of each


SCRIPTS = {
    "openai_agents": Script([ADD, TYPED]),
    "pydantic_ai": Script([ADD, calls("final_result", sum=5555)]),
    "langgraph": Script([ADD, calls("Answer", sum=5555)], segments=2),
    "smolagents": Script(
        [ADD, calls("final_answer", answer="5555")], segments=2, sends={"stop": ["Observation:", "Calling tools:"]}
    ),
    "litellm": Script([ADD, TYPED]),
    "mini_swe_agent": Script(
        [calls("bash", command=f"{SUM} | tee sum"), calls("bash", command=SUBMIT)], is_constrained=False
    ),
    "claude_code": Script(
        [calls("Bash", command=SUM), calls("StructuredOutput", sum=5555)],
        is_constrained=False,
        sends={"max_tokens": ANY},  # all that max_length leaves
        warnings=("defer_loading", "thinking.display", "context_management", "reasoning effort"),
    ),
    "codex": Script(
        [calls("exec", input=f'text(await tools.exec_command({{cmd: "{SUM}"}}))'), TYPED],
        warnings=("reasoning.context", "grammar of the tool 'exec'", "reasoning effort"),
    ),
}
each_harness = pytest.mark.parametrize("harness", HARNESSES)


def supports(reply, sampling):
    """Returns which ids the request allows at each of the reply's tokens, up to the first that it does not allow."""
    tokenizer = english_format().tokenizer
    if not sampling.grammar:
        return torch.ones(len(reply), len(tokenizer), dtype=torch.bool)
    state = Grammars(tokenizer).start(sampling.grammar, sampling.stop_token_ids)
    rows = []
    for token in reply:
        bits = np.unpackbits(np.frombuffer(state.allowed(), np.uint8), bitorder="little")
        if not bits[token]:
            break
        rows.append(bits[: len(tokenizer)])
        state.add(token)
    return torch.tensor(np.array(rows), dtype=torch.bool)


def own_settings(sampling):
    """Returns the settings that differ from the run's in `episode_of`, but for the two that Instar fills in."""
    given = msgspec.structs.replace(sampling, grammar="", stop_token_ids=[])
    runs = msgspec.structs.asdict(Sampling(300, 0.7))
    return {name: value for name, value in msgspec.structs.asdict(given).items() if value != runs[name]}


def plain_logprob(model, context, reply, sampling):
    """Returns the reply's log-prob under a masked softmax."""
    logits = model(input_ids=torch.tensor([context + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
    masked = (logits / sampling.temperature).masked_fill(~supports(reply, sampling), -torch.inf)
    return masked.log_softmax(-1)[range(len(reply)), reply].sum()


@each_harness
async def test_a_harness_runs_its_tool_and_trains(harness, caplog):
    script = SCRIPTS[harness]
    episode, engine = await play(harness, *script.replies)
    assert_trains_once(episode, engine.served)
    assert episode.reward == 1
    assert QUESTION.label not in engine.prompt(0)
    assert QUESTION.label in engine.prompt(1)  # which only the tool can have written
    assert len(episode.segments) == script.segments

    warnings = [record.getMessage() for record in caplog.records if record.name == "instar.chat"]
    for warning, part in zip(warnings, script.warnings, strict=True):
        assert part in warning

    plain_text = english_format().encode_more(says("It is 5555."))
    assert len(engine.served) == len(script.replies)
    for _, reply, sampling in engine.served:
        assert own_settings(sampling) == script.sends
        assert len(supports(reply, sampling)) == len(reply)
        assert (len(supports(plain_text, sampling)) < len(plain_text)) == script.is_constrained

    policy = instar.Policy.wrap(long_model(), english_format().tokenizer)
    batch = Batch(1, 0, [Group("task", "train", QUESTION, [episode])], 0)
    trained = gradient(policy, (policy.logprobs(micro_batch).sum() for micro_batch in policy.pack(batch)))
    plain = gradient(policy, (plain_logprob(policy.model, *served) for served in engine.served))
    assert plain.norm() > 1
    assert (trained - plain).norm() < 1e-4 * plain.norm()


@pytest.mark.parametrize("harness", [name for name, script in SCRIPTS.items() if script.sends])
async def test_the_config_overrides_what_a_harness_sends_unasked(harness):
    script = SCRIPTS[harness]
    episode, engine = await play(harness, *script.replies, ignored_settings=list(script.sends))
    assert episode.reward == 1
    assert [own_settings(sampling) for *_, sampling in engine.served] == [{}, {}]


@each_harness
async def test_an_episode_that_runs_out_of_turns_trains(harness):
    episode, engine = await play(harness, *SCRIPTS[harness].replies, max_turns=1)
    assert_trains_once(episode, engine.served)
    assert (episode.stop_reason, episode.scored) == ("max_turns", False)


async def test_an_episode_trains_if_pydantic_ai_reaches_its_own_limit():
    episode, engine = await play("pydantic_ai", *[ADD] * 60, max_turns=60)
    assert_trains_once(episode, engine.served)
    assert (episode.stop_reason, len(episode.turns)) == ("max_turns", 50)


async def test_an_episode_trains_if_claude_code_overflows_and_gets_no_summary():
    short, long = calls("Bash", command="seq 400"), calls("Bash", command="seq 3000")
    episode, engine = await play("claude_code", short, short, short, long, says(""), max_length=26_000)
    assert_trains_once(episode, engine.served)
    assert "<summary>" in engine.prompt()
    assert (episode.stop_reason, episode.scored) == ("max_length", False)


async def test_an_episode_trains_if_claude_code_gets_no_typed_answer():
    episode, engine = await play("claude_code", says("5555"), says("5555"))
    assert_trains_once(episode, engine.served)
    assert (episode.stop_reason, episode.reward) == ("done", 0)


def test_the_page_has_the_versions_that_are_tested():
    pins = re.findall(r"`([\w-]+)==([\d.]+)`", PAGE.read_text())
    assert len(pins) >= len(HARNESSES)
    assert pins == [(name, version(name)) for name, _ in pins]
