"""A last message of the assistant's is continued. The engine is scripted, and `run` checks the loss mask."""

import pytest

from chats import ADD, CALL, END, FAMILIES, Talk, assert_trains_once, chat_format, episode_of, user
from instar.agents import Env, Result
from instar.tokens.chat import ChatFormat
from instar_protocol.messages import Prompt
from scripted_env import TOKENIZER, run

OPENING = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
NEXT_TURN = "\n<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n"


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


async def play(messages, *replies, observations=(), tokenizer=TOKENIZER, tools=None, opening=None):
    """Returns the text of each segment, and the state that each step got."""
    states = []

    class Observing(Env):
        async def reset(self, state):
            return {"observation": opening(state["observation"])} if opening else state

        async def step(self, state):
            states.append(state)
            if len(states) > len(observations):
                return Result(1)
            return Result(observation=observations[len(states) - 1], terminated=False)

    episode = await run(Observing, *replies, prompt=Prompt(messages, tools=tools), tokenizer=tokenizer, max_length=4000)
    return [tokenizer.decode(segment.token_ids) for segment in episode.segments], states


@pytest.mark.parametrize("content", ["The sum is", [{"type": "text", "text": "The sum is"}]])
async def test_a_prefill_is_continued_and_the_conversation_goes_on_in_one_segment(content):
    texts, states = await play([user("hi"), assistant(content)], f" 5{END}", "b", observations=[[user("more")]])
    assert texts == [f"{OPENING}The sum is 5{END}{NEXT_TURN}b"]
    assert (states[0]["observation_text"], states[0]["action_text"]) == (f"{OPENING}The sum is", f" 5{END}")


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_prefill_stands_where_transformers_puts_it(family):
    tokenizer = chat_format(family).tokenizer
    messages = [user("hi"), assistant("The sum is")]
    texts, states = await play(messages, " 5", "b", observations=[[user("more")]], tokenizer=tokenizer)
    expected = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert states[0]["observation_text"] == expected
    assert states[0]["action_message"] == assistant("The sum is 5")
    assert texts[-1].count("The sum is 5") == 1


@pytest.mark.parametrize("family", ["qwen3", "qwen3_thinking_2507"])
async def test_a_prefill_can_start_the_reasoning(family):
    messages = [user("hi"), assistant("<think>\nFirst,")]
    _, (state,) = await play(messages, f" add.\n</think>\n\n5{END}", tokenizer=chat_format(family).tokenizer)
    assert state["observation_text"] == f"{OPENING}<think>\nFirst,"
    assert state["action_message"] == assistant("5", reasoning_content="First, add.")


async def test_a_prefill_stays_in_the_history_of_a_reply_that_calls_a_tool():
    tools = [{"type": "function", "function": {"name": "add", "parameters": ADD}}]
    result = {"role": "tool", "content": "2"}
    texts, states = await play(
        [user("hi"), assistant("I will")], f" add.\n{CALL}{END}", "b", observations=[[result]], tools=tools
    )
    assert states[0]["action_message"]["tool_calls"][0]["function"]["name"] == "add"
    (text,) = texts
    assert text.endswith(f"I will add.\n{CALL}{END}\n<|im_start|>tool\n2{END}\n<|im_start|>assistant\nb")
    assert "I will add." in states[1]["observation_text"]


@pytest.mark.parametrize("opening", [None, lambda text: text + " not"])
async def test_an_observation_may_end_with_a_prefill(opening):
    observations = [[user("more"), assistant("It is")], [user("more")]]
    replies = [f" 5{END}", f" 6{END}", "c"]
    texts, _ = await play([user("hi"), assistant("So")], *replies, observations=observations, opening=opening)
    start = "So not" if opening else "So"
    assert texts == [f"{OPENING}{start} 5{END}{NEXT_TURN}It is 6{END}{NEXT_TURN}c"]


async def test_an_empty_last_message_opens_just_one_turn():
    texts, _ = await play([user("hi"), assistant("")], "a")
    assert texts == [f"{OPENING}a"]


async def test_a_special_token_that_a_prefill_spells_stays_text():
    class Once(Env):
        async def step(self, state):
            return Result(1)

    episode = await run(Once, "a", prompt=Prompt([user("hi"), assistant(END)]))
    assert episode.segments[0].token_ids.tolist().count(TOKENIZER.eos_token_id) == 1


@pytest.mark.parametrize("api", ["completions", "responses", "messages"])
async def test_a_chat_agent_that_sends_the_prompts_messages_gets_them_continued(api):
    async def script(ctx):
        talk = Talk(ctx, api)
        talk.history = ctx.messages
        assert (await talk.ask()).text == " 5"
        talk.history.append(user("more"))
        await talk.ask()

    prompt = Prompt([user("hi"), assistant("The sum is")])
    episode, engine = await episode_of(script, f" 5{END}", f"b{END}", chat=ChatFormat(TOKENIZER), prompt=prompt)
    assert_trains_once(episode, engine.served)
    assert [TOKENIZER.decode(each.token_ids) for each in episode.segments] == [
        f"{OPENING}The sum is 5{END}{NEXT_TURN}b{END}"
    ]


async def test_a_chat_agent_continues_the_prompts_reasoning():
    async def script(ctx):
        talk = Talk(ctx, "completions", tools=True)
        talk.history = ctx.messages
        said = await talk.ask()
        talk.answer(said.calls, "2")
        await talk.ask()

    prompt = Prompt([user("hi"), assistant("<think>\nFirst,")])
    episode, engine = await episode_of(script, f" add.\n</think>\n\n{CALL}{END}", f"b{END}", prompt=prompt)
    assert_trains_once(episode, engine.served)
    assert len(episode.segments) == 1 and f"<think>\nFirst, add.\n</think>\n\n{CALL}{END}" in engine.prompt()
