"""Plays a ChatAgent against the real chat server. The engine is scripted, to force exact tokens."""

import asyncio
import functools
import json
from dataclasses import dataclass, field
from importlib.resources import files

import anthropic
import openai
import pytest
from transformers import AutoTokenizer
from trl.chat_template_utils import add_response_schema

from instar.agents import ChatAgent, ChatAgentRunner, Result
from instar.agents.runner import Rollout, outcome_of
from instar.engines.requests import finish_of
from instar.sampling.supports import pack_support
from instar.tokens.chat import ChatFormat
from instar.tokens.token_tree import checksum
from instar_protocol.messages import Episode, Prompt, Sampling, Task, Tokens
from tiny import tiny_tokenizer

# The real templates, on a tiny tokenizer that has their special tokens: (stop tokens, other specials).
FAMILIES = {
    "qwen3": (["<|im_end|>"], []),
    "qwen3_thinking_2507": (["<|im_end|>"], []),
    "llama3_1": (["<|eot_id|>"], ["<|start_header_id|>", "<|end_header_id|>"]),
    "gemma3": (["<end_of_turn>"], ["<start_of_turn>"]),
    "gemma4": (["<turn|>", "<|tool_response>"], ["<|turn>", "<|tool_call>", "<tool_call|>"]),
    "glm4moe": (["<|user|>", "<|observation|>"], ["<|assistant|>", "<|system|>"]),
    "deepseekv3": (["<｜end▁of▁sentence｜>"], ["<｜User｜>", "<｜Assistant｜>"]),  # noqa: RUF001
    "deepseekv3_v2": (["<｜end▁of▁sentence｜>"], ["<｜User｜>", "<｜Assistant｜>"]),  # noqa: RUF001
}
# These serve only the tests of parsing.
PARSED_FAMILIES = {
    "lfm2_2_5": (["<|im_end|>"], ["<|tool_call_start|>", "<|tool_call_end|>"]),
    "gptoss": (["<|return|>", "<|call|>"], ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]),
}
ADD = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
END = "<|im_end|>"


@functools.cache
def chat_format(family="qwen3"):
    if family == "smollm2":
        return ChatFormat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    stops, others = (FAMILIES | PARSED_FAMILIES)[family]
    tokenizer = tiny_tokenizer((files("trl") / "chat_templates" / f"{family}.jinja").read_text())
    tokenizer.add_special_tokens({"eos_token": stops[0], "additional_special_tokens": [*stops, *others]})
    if family != "gemma3":
        add_response_schema(tokenizer)
    return ChatFormat(tokenizer, tokenizer.convert_tokens_to_ids(stops))


@dataclass
class Engine:
    """Gives its replies in turn, a token at a time. One may be text, ids, or a coroutine function."""

    chat: ChatFormat
    replies: list
    served: list = field(default_factory=list)  # (context ids, reply ids, sampling), of those that ended

    async def __call__(self, context, sampling, *, on_tokens=None, seed=None, **_):
        reply, seen = self.replies.pop(0), context.token_ids().tolist()
        reply = await reply() if callable(reply) else reply
        whole = Tokens("r", 0)
        for token in self.chat.encode_more(reply) if isinstance(reply, str) else reply:
            if asyncio.iscoroutine(token):  # a pause
                await token
                continue
            ids = [*whole.token_ids, token]
            chunk = Tokens("r", 0, [token], [-0.5], [0], finish_of(ids, len(ids), sampling, self.chat.tokenizer))
            if sampling.cuts:
                chunk.supports = [pack_support([token])]
            whole.extend(chunk)
            if on_tokens:
                on_tokens(chunk)
            if chunk.finish:
                break
            await asyncio.sleep(0)
        whole.finish, whole.checksum = whole.finish or "length", checksum(seen + whole.token_ids)
        self.served.append((seen, whole.token_ids, sampling))
        return whole

    def prompt(self, index=-1):
        return self.chat.decode(self.served[index][0])


async def episode_of(script, *replies, chat=None, prompt=None, max_length=4000, max_turns=32, **settings):
    """Returns the episode and the engine. A failed assertion in the script is raised here."""
    engine, errors = Engine(chat or chat_format(), list(replies)), []

    class Agent(ChatAgent):
        async def run(self, ctx):
            try:
                ran = script(ctx) if asyncio.iscoroutinefunction(script) else asyncio.to_thread(script, ctx)
                return await ran or Result(1)
            except (AssertionError, pytest.fail.Exception) as error:
                errors.append(error)
                return Result()

    task = Task("t", "train", prompt or Prompt("hi"), 1, Sampling(300, 0.7), max_length, 0, 0)
    rollout = Rollout("e", task, engine.chat, max_turns, engine, **settings)
    outcome = await outcome_of(ChatAgentRunner(Agent).run(rollout), rollout)
    if errors:
        raise errors[0]
    return outcome[0].episode if isinstance(outcome, list) else outcome, engine


def assert_trains_once(episode, served):
    """These replies train, each once and after exactly the ids that the engine saw, and nothing else does."""
    assert isinstance(episode, Episode), episode.error
    trained = []
    for turn in episode.turns:
        segment = episode.segments[turn.segment]
        assert segment.loss_mask[turn.start : turn.end].all()
        trained.append((segment.token_ids[: turn.start].tolist(), segment.token_ids[turn.start : turn.end].tolist()))
    assert sorted(trained) == sorted((seen, reply) for seen, reply, _ in served)
    assert sum(segment.loss_mask.sum() for segment in episode.segments) == sum(len(ids) for _, ids in trained)


def user(content):
    return {"role": "user", "content": content}


def openai_client(ctx, kind=openai.OpenAI, **settings):
    """With strict validation, the SDK's own types must accept each reply and event."""
    return kind(base_url=ctx.base_url, api_key=ctx.api_key, _strict_response_validation=True, **settings)


def anthropic_client(ctx, kind=anthropic.Anthropic, **settings):
    return kind(base_url=ctx.session_url, api_key=ctx.api_key, _strict_response_validation=True, **settings)


@dataclass
class Said:
    text: str
    reasoning: str
    calls: list  # (id, name, arguments)
    finish: str
    usage: tuple
    deltas: int = 0


class Talk:
    """A conversation on one API, kept as that API's users keep it."""

    def __init__(self, ctx, api, stream=False, asynchronous=False, tools=False, **settings):
        self.api, self.stream, self.asynchronous, self.tools = api, stream, asynchronous, tools
        self.model, self.history = ctx.model_name, [user("hi")]
        if api == "messages":
            self.client = anthropic_client(
                ctx, anthropic.AsyncAnthropic if asynchronous else anthropic.Anthropic, **settings
            )
        else:
            self.client = openai_client(ctx, openai.AsyncOpenAI if asynchronous else openai.OpenAI, **settings)

    async def ask(self, max_tokens=300, stop=None, **options):
        return await getattr(self, f"_{self.api}")(max_tokens, stop, {"model": self.model} | options)

    def answer(self, calls, *results):
        pairs = [(call[0], result) for call, result in zip(calls, results, strict=True)]
        self.history += {
            "completions": [{"role": "tool", "tool_call_id": i, "content": r} for i, r in pairs],
            "responses": [{"type": "function_call_output", "call_id": i, "output": r} for i, r in pairs],
            "messages": [user([{"type": "tool_result", "tool_use_id": i, "content": r} for i, r in pairs])],
        }[self.api]

    async def _send(self, resource, final, options):
        """Streams go through the SDK's own accumulator."""

        def blocking():
            if not self.stream:
                return resource.create(**options), []
            with resource.stream(**options) as stream:
                events = list(stream)
                return final(stream, events), events

        if not self.asynchronous:
            return await asyncio.to_thread(blocking)
        if not self.stream:
            return await resource.create(**options), []
        async with resource.stream(**options) as stream:
            events = [event async for event in stream]
            result = final(stream, events)
            return await result if asyncio.iscoroutine(result) else result, events

    async def _completions(self, max_tokens, stop, options):
        options |= {"messages": self.history, "max_completion_tokens": max_tokens, "stop": stop}
        if self.tools:
            options["tools"] = [{"type": "function", "function": {"name": "add", "parameters": ADD, "strict": True}}]
        if self.stream:
            options["stream_options"] = {"include_usage": True}
        done, events = await self._send(
            self.client.chat.completions, lambda s, _: s.current_completion_snapshot, options
        )
        message, finish = done.choices[0].message, done.choices[0].finish_reason
        self.history.append(message.model_dump(exclude_none=True))
        calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
        usage = done.usage.prompt_tokens, done.usage.completion_tokens
        deltas = sum(event.type == "content.delta" for event in events)
        return Said(message.content or "", getattr(message, "reasoning_content", ""), calls, finish, usage, deltas)

    async def _responses(self, max_tokens, stop, options):
        options |= {"input": self.history, "max_output_tokens": max_tokens}
        options["extra_body"] = options.get("extra_body", {}) | {"stop": stop}
        if self.tools:
            options["tools"] = [{"type": "function", "name": "add", "parameters": ADD, "strict": True}]
        done, events = await self._send(self.client.responses, lambda _, events: events[-1].response, options)
        self.history += [item.model_dump(exclude_none=True, warnings=False) for item in done.output]
        reasoning = "".join(i.content[0].text for i in done.output if i.type == "reasoning")
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in done.output if i.type == "function_call"]
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert not self.stream or "".join(deltas) == done.output_text
        usage = done.usage.input_tokens, done.usage.output_tokens
        return Said(done.output_text, reasoning, calls, done.status, usage, len(deltas))

    async def _messages(self, max_tokens, stop, options):
        options |= {"messages": self.history, "max_tokens": max_tokens, "stop_sequences": stop}
        if self.tools:
            options["tools"] = [{"name": "add", "input_schema": ADD, "strict": True}]
        done, events = await self._send(self.client.messages, lambda s, _: s.get_final_message(), options)
        self.history.append({"role": "assistant", "content": done.content})
        text = "".join(block.text for block in done.content if block.type == "text")
        reasoning = "".join(block.thinking for block in done.content if block.type == "thinking")
        calls = [(b.id, b.name, b.input) for b in done.content if b.type == "tool_use"]
        usage = done.usage.input_tokens, done.usage.output_tokens
        return Said(text, reasoning, calls, done.stop_reason, usage, sum(e.type == "text" for e in events))
