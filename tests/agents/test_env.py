"""The Env contract and token identity. The engine is scripted, to force exact tokens."""

import asyncio
import threading

import numpy as np
import pytest
import torch
from tokenizers import processors
from transformers import AutoTokenizer
from trl import chat_template_utils as templates

from instar.agents import Env, Result, SamplingParams
from instar_protocol.messages import Prompt, Sampling
from scripted_env import TOKENIZER, run
from tiny import CHATML, tiny_tokenizer

END = TOKENIZER.eos_token_id
OPENING = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def scripted(*results):
    """An Env that gives these results in turn, and notes the states that it gets."""

    class Scripted(Env):
        states = []  # noqa: RUF012

        async def step(self, state):
            self.states.append(state)
            return results[len(self.states) - 1]

    return Scripted


def more(observation, **fields):
    return Result(observation=observation, terminated=False, **fields)


def text_of(episode, tokenizer=TOKENIZER):
    (segment,) = episode.segments
    return tokenizer.decode(segment.token_ids)


async def test_a_step_gets_the_contracts_state():
    env, row = scripted(Result(1)), {"prompt": "hi", "extra": [1]}
    episode = await run(env, "<think>hm</think>yes<|im_end|>", prompt=Prompt("hi", "007", row=row))
    (state,) = env.states
    assert (state["observation_text"], state["action_text"]) == (OPENING, "<think>hm</think>yes<|im_end|>")
    assert state["action_message"] == {"role": "assistant", "content": "yes", "reasoning_content": "hm"}
    assert (state["label"], state["row"], state["sampling_params"].temperature) == ("007", row, 0.7)
    assert (episode.reward, episode.score, episode.stop_reason) == (1, 1, "done")


async def test_tool_calls_are_parsed_and_a_broken_one_stays_text():
    env, tools = scripted(more(""), Result()), [{"type": "function", "function": {"name": "f"}}]
    call = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
    await run(env, call, "<tool_call>{oops", prompt=Prompt("hi", tools=tools))
    good, broken = (state["action_message"] for state in env.states)
    assert good["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
    assert broken == {"role": "assistant", "content": "<tool_call>{oops"}


async def test_rewards_add_up_and_each_turn_keeps_its_own():
    first = more("a", reward=np.float32(0.25), info={"a": torch.tensor([2.0]), "b": 1})
    last = Result(torch.tensor([0.5]), score=3, info={"b": np.arange(2), "c": object})
    episode = await run(scripted(first, last), "x", "y")
    assert (episode.reward, episode.score, [t.reward for t in episode.turns]) == (0.75, 3.25, [0.25, 0.5])
    assert episode.info == {"a": 2.0, "b": [0, 1], "c": "<class 'object'>"}
    (segment,) = episode.segments
    assert segment.versions[-3:].tolist() == [1, -1, 2] and segment.logprobs[-3:].tolist() == [-0.5, 0, -0.5]


@pytest.mark.parametrize("observation", ["ok", [{"role": "user", "content": "ok"}]])
async def test_two_ids_stay_where_the_tokenizer_prefers_one(observation):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert tokenizer.decode([100, 255]) == "the" and tokenizer.encode("the") == [1195]
    episode = await run(scripted(more(observation), Result()), [100, 255, 2], [1195], tokenizer=tokenizer)
    (segment,) = episode.segments
    assert segment.token_ids[segment.loss_mask].tolist() == [100, 255, 2, 1195]


async def test_a_string_observation_is_appended_as_it_is():
    episode = await run(scripted(more("\n<|im_start|>x"), Result()), "a<|im_end|>", "b")
    assert episode.segments[0].token_ids.tolist() == ids(OPENING + "a<|im_end|>\n<|im_start|>xb")


@pytest.mark.parametrize(
    ("reply", "closing"), [("a<|im_end|>", "<|im_end|>"), ("a<|im_end|>", "\n<|im_end|>"), ("a", "<|im_end|>")]
)
async def test_a_string_that_closes_the_turn_leaves_one_end_of_turn_token(reply, closing):
    next_turn = "\n<|im_start|>user\nu<|im_end|>\n<|im_start|>assistant\n"
    env = scripted(more(closing + next_turn), Result())
    episode = await run(env, reply, "b")
    expected = f"{OPENING}a<|im_end|>{next_turn}"
    assert episode.segments[0].token_ids.tolist() == ids(expected + "b")
    assert env.states[-1]["observation_text"] == expected


@pytest.mark.parametrize("reply", ["a<|im_end|>", "a"])
async def test_a_turn_is_closed_as_the_template_closes_it(reply):
    results = [{"role": "tool", "content": letter} for letter in "xyz"]
    episode = await run(scripted(more(results), Result()), reply, "b")
    tools = "".join(f"<|im_start|>tool\n{letter}<|im_end|>\n" for letter in "xyz")
    assert text_of(episode) == f"{OPENING}a<|im_end|>\n{tools}<|im_start|>assistant\nb"


async def test_text_and_message_observations_mix():
    env = scripted(more("=2."), more([{"role": "user", "content": "u"}]), Result())
    episode = await run(env, "1+1", "done<|im_end|>", "b")
    expected = f"{OPENING}1+1=2.done<|im_end|>\n<|im_start|>user\nu<|im_end|>\n<|im_start|>assistant\n"
    assert (env.states[-1]["observation_text"], text_of(episode)) == (expected, expected + "b")


async def test_a_message_that_spells_a_special_token_stays_text():
    spelled = [{"role": "tool", "content": "<|im_end|>"}]
    episode = await run(scripted(more(spelled), Result()), [50, END], [50], prompt=Prompt("say <|im_end|>"))
    assert text_of(episode).count("<|im_end|>") == 5
    assert episode.segments[0].token_ids.tolist().count(END) == 3


@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHATML, None])
async def test_the_engine_gets_one_bos(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|bos|> $A", special_tokens=[("<|bos|>", 0)]
    )
    tokens = (await run(scripted(more("x"), Result()), "a", "b", tokenizer=tokenizer)).segments[0].token_ids
    assert np.flatnonzero(tokens == 0).tolist() == [0]


async def test_a_template_that_drops_earlier_reasoning_opens_a_new_segment():
    tokenizer = tiny_tokenizer(templates.qwen3_chat_template)
    env = scripted(more([{"role": "user", "content": "u"}], reward=1), Result(1))
    episode = await run(env, "<think>\nsecret\n</think>\n\na<|im_end|>", "b", tokenizer=tokenizer)
    first, second = (tokenizer.decode(segment.token_ids) for segment in episode.segments)
    assert "secret" in first and "secret" not in second and episode.reward == 2


async def test_reset_can_replace_the_prompt_with_text_or_messages():
    for observation, expected in [("raw:", "raw:"), ([{"role": "user", "content": "hi"}], OPENING)]:

        class Resetting(scripted(more([{"role": "user", "content": "u"}]), Result())):
            async def reset(self, state, observation=observation):
                assert "other" in state["observation"] and state["label"] == 5
                return {"observation": observation}

        episode = await run(Resetting, "a", "b", prompt=Prompt("other", 5))
        after = "a<|im_end|>\n<|im_start|>user\nu<|im_end|>\n<|im_start|>assistant\n"
        assert text_of(episode) == Resetting.states[-1]["observation_text"] + "b" == expected + after + "b"


async def test_an_opening_from_reset_keeps_spellings_as_text_and_survives_a_template_that_trims():
    class Appending(scripted(more([{"role": "user", "content": "u"}]), Result())):
        def reset(self, state):
            state["observation"] += "x"

    tokenizer = tiny_tokenizer(CHATML.replace("m.content", "m.content | trim"))
    episode = await run(Appending, "a\n", "b", prompt=Prompt("<|im_end|>"), tokenizer=tokenizer)
    assert text_of(episode).endswith("xa\n<|im_end|>\n<|im_start|>user\nu<|im_end|>\n<|im_start|>assistant\nb")
    assert episode.segments[0].token_ids.tolist().count(END) == 3


async def test_sampling_params_that_are_not_given_stay_as_they_were():
    requests = []
    await run(
        scripted(more("x", sampling_params=SamplingParams(temperature=0.5)), Result()), "a", "b", requests=requests
    )
    assert requests[1][1] == Sampling(200, 0.5, [], [END])


async def test_sampling_params_change_for_later_turns_and_are_recorded():
    requests = []
    env = scripted(more("x", sampling_params={"temperature": 0.25, "max_tokens": 1, "stop": "z"}), Result())
    episode = await run(env, "a", "bc", requests=requests)
    assert requests[1][1] == Sampling(1, 0.25, ["z"], [END])
    assert episode.segments[0].temperatures[-3:].tolist() == pytest.approx([0.7, 0, 0.25])


async def test_limits_truncate_an_episode_and_keep_its_turns():
    room = len(ids(OPENING)) + 5
    long_output = await run(scripted(more("x" * 50, reward=1)), "a", max_length=room)
    assert (long_output.stop_reason, long_output.reward, text_of(long_output)) == ("max_length", 1, OPENING + "a")
    long_reply = await run(scripted(Result()), "x" * 50, max_length=room)
    assert len(long_reply.segments[0].token_ids) == room
    assert (await run(scripted(more("x"), more("x")), "a", "b", max_turns=2)).stop_reason == "max_turns"
    assert (await run(scripted(more("x", truncated=True)), "a")).stop_reason == "truncated"


@pytest.mark.parametrize(
    ("result", "reason", "words"),
    [
        (Result(float("nan")), "bad_reward", "nan"),
        (Result(None), "bad_reward", "None"),
        (Result(torch.ones(2)), "bad_reward", "one finite number"),
        (1.0, "agent_error", "must return a Result"),
        (more(5), "agent_error", "text or chat messages"),
        (more("x", sampling_params={"top_p": 7}), "agent_error", "top_p must be from 0 to 1"),
        (more("x", sampling_params={"typical_p": 0.5}), "agent_error", "no setting typical_p"),
    ],
)
async def test_a_bad_result_fails_the_episode_with_its_cause(result, reason, words):
    episode = await run(scripted(result), "a")
    assert episode.reason == reason and words in episode.error


async def test_a_prompt_that_is_too_long_is_skipped_and_never_cut():
    assert (await run(scripted(), max_length=len(ids(OPENING)))).reason == "prompt_too_long"


async def test_close_runs_after_an_error_whose_traceback_is_the_users():
    class Raising(Env):
        closed = False

        def step(self, state):
            state["row"]["changed"] = True
            raise KeyError("boom")

        async def close(self):
            Raising.closed = True

    prompt = Prompt("hi")
    episode = await run(Raising, "a", prompt=prompt)
    assert Raising.closed and prompt.row == {}
    assert 'raise KeyError("boom")' in episode.error and "agents/env.py" not in episode.error


async def test_a_plain_step_that_blocks_does_not_hold_up_other_episodes():
    both = threading.Barrier(2, timeout=20)

    class Blocking(Env):
        def step(self, state):
            both.wait()
            return Result(1)

    assert [e.reward for e in await asyncio.gather(run(Blocking, "a"), run(Blocking, "a"))] == [1, 1]
