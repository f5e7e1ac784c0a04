"""The Responses API's namespaces and custom tools, which the model sees as functions."""

import json

import openai
import pytest

from chats import ADD, CALL, END, assert_trains_once, episode_of, openai_client, user

PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[a-z]+!"}}
FUNCTION = {"type": "function", "name": "add", "parameters": ADD}
MATHS = {"type": "namespace", "name": "maths", "description": "For sums.", "tools": [FUNCTION]}
PATCH_CALL = '<tool_call>\n{"name": "patch", "arguments": {"input": "a\\n\\"b"}}\n</tool_call>'


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("in_input", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
async def test_calls_come_back_in_their_tools_own_form_and_the_conversation_stays_one_segment(stream, in_input, by_id):
    def script(ctx):
        client, tools = openai_client(ctx), [MATHS, PATCH]
        ask = {"model": "m", "tools": [] if in_input else tools}
        opening = [{"type": "additional_tools", "role": "developer", "tools": tools}] * in_input + [user("hi")]
        done = client.responses.create(**ask, input=opening, stream=stream)
        if stream:
            events = list(done)
            done = events[-1].response
            assert [each.delta for each in events if each.type == "response.custom_tool_call_input.delta"] == ['a\n"b']
        add, patch = done.output
        assert (add.type, add.namespace, add.name) == ("function_call", "maths", "add")
        assert json.loads(add.arguments) == {"a": 1}
        assert (patch.type, patch.namespace, patch.name, patch.input) == ("custom_tool_call", None, "patch", 'a\n"b')
        results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "fine"} for call in done.output]
        if by_id:
            client.responses.create(**ask, input=results, previous_response_id=done.id)
        else:
            client.responses.create(**ask, input=opening + [call.model_dump() for call in done.output] + results)

    episode, engine = await episode_of(script, f"{CALL.replace('add', 'maths__add')}\n{PATCH_CALL}{END}", END)
    assert_trains_once(episode, engine.served)
    assert len(episode.segments) == 1 and engine.prompt().count("fine") == 2
    assert all(text in engine.prompt(0) for text in ('"maths__add"', "For sums.", "[a-z]+!"))


async def test_a_call_of_a_custom_tool_without_its_text_stays_text():
    broken = CALL.replace("add", "patch")

    def script(ctx):
        assert openai_client(ctx).responses.create(model="m", input="hi", tools=[PATCH]).output_text == broken

    episode, engine = await episode_of(script, broken + END)
    assert_trains_once(episode, engine.served)


async def test_two_tools_that_the_model_could_not_tell_apart_are_refused():
    def script(ctx):
        with pytest.raises(openai.BadRequestError, match="two tools as 'maths__add'"):
            openai_client(ctx).responses.create(model="m", input="hi", tools=[MATHS, FUNCTION | {"name": "maths__add"}])

    episode, _ = await episode_of(script)
    assert "no reply that trains" in episode.error
