"""Turns a call into what an engine needs: its messages are rendered, and found in the episode's token tree."""

import itertools
from dataclasses import dataclass
from typing import Any

import jsonschema
import msgspec
import referencing
from referencing.exceptions import Unresolvable

from instar.agents.chat.calls import ApiError, Call
from instar.agents.chat.fetch import fetch_image
from instar.agents.chat.notices import warn_once
from instar.agents.chat.settings import sampling_for
from instar.agents.runner import Rollout
from instar.sampling.grammar import GrammarError
from instar.tokens.chat import ChatFormat, Gallery
from instar.tokens.constraints import ToolRule, reply_grammar
from instar.tokens.history import History
from instar.tokens.images import map_images
from instar.tokens.messages import Message, Messages, as_messages, image_part
from instar.tokens.prefill import prefill_of, render_opening, with_prefill
from instar.tokens.replies import Parser, parses_calls
from instar.tokens.template import THINKING_SWITCHES
from instar.tokens.token_tree import Context
from instar_protocol.messages import Constraint, Sampling


@dataclass(frozen=True)
class PreparedCall:
    """A call that is ready to be sampled.

    Attributes:
        call: The request.
        rollout: The rollout of the model that was asked: the policy's or the frozen model's.
        prompt: The rendered messages, with any prefill.
        context: The prompt's ids, as a path in the token tree plus new ids.
        sampling: The settings exactly as the engine gets them.
        parser: The parser for the reply, or None if the agent gets raw replies.
    """

    call: Call
    rollout: Rollout
    prompt: str
    context: Context
    sampling: Sampling
    parser: Parser | None


def prepare_call(call: Call, rollout: Rollout, history: History, *, is_task: bool) -> PreparedCall:
    """Checks, renders and tokenizes a call. It changes none of its arguments, so that it can run in a thread.

    `is_task` is false for the call of a judge or the like, to which the task's own settings do not apply.
    """
    chat = rollout.chat
    if not call.messages:
        raise ApiError("messages must not be empty", "messages")
    if call.tools and not rollout.raw_replies and not parses_calls(chat):
        problem = "this model's tool calls cannot be parsed: set model.response_template or agent.raw_replies"
        raise ApiError(f"tools: {problem}", "tools")
    sampling = sampling_for(call, rollout, is_task)

    # A prompt's own prefill is continued on every API, although only Anthropic's has a way to ask for that.
    prompts_prefill = prefill_of(chat.escape(as_messages(rollout.task.prompt.content)[-1]))
    messages = _join_to_prefill(_escaped_messages(call, rollout), prompts_prefill)

    gallery: Gallery = {}
    tools = call.tools or None
    arguments = _template_args(chat, call)
    if prompts_prefill and prefill_of(messages[-1]) == prompts_prefill:
        _, prompt, prefill = render_opening(chat, messages, tools, gallery, **arguments)
    else:
        prefill = _prefill_text(messages.pop()) if call.prefill and call.ends_with("assistant") else ""
        prompt = chat.render(messages, tools, gallery, **arguments)
        if prefill and not _reply_starts_with_text(chat, prompt):
            raise ApiError("messages: this model does not start a reply with text, so none can be given", "messages")
    prompt += prefill

    grammar = _grammar(chat, call, sampling.constraint, prompt, prefill)  # first, since it bounds the schemas' size
    parser = Parser(chat, prompt, tools, _CallCheck(call), prefill)
    context = history.context(prompt, tools, gallery)
    sampling = rollout.bounded(msgspec.structs.replace(sampling, constraint=None, grammar=grammar), context)
    return PreparedCall(call, rollout, prompt, context, sampling, None if rollout.raw_replies else parser)


def _grammar(chat: ChatFormat, call: Call, constraint: Constraint | None, prompt: str, prefill: str) -> str:
    """Returns the reply's grammar, or refuses the parameters that it would be made of."""
    rule = None
    if call.tools:
        names = call.allowed_tools
        allowed = [tool for tool in call.tools if names is None or tool["function"]["name"] in names]
        rule = ToolRule(allowed, call.requires_call, tuple(call.strict_schemas), call.parallel_calls)
    try:
        return reply_grammar(chat, prompt, constraint, rule, prefill)
    except GrammarError as error:
        params = [call.constraint_param, "tool_choice" if call.requires_call else None, "tools" if rule else None]
        given = list(filter(None, params))
        if not given:  # the constraint is the task's
            raise
        raise ApiError(f"{' or '.join(given)}: {error}", given[0]) from None


def _escaped_messages(call: Call, rollout: Rollout) -> Messages:
    """Returns the call's messages with their images fetched, and with spelled special tokens kept as text."""

    def fetched_part(url: str | None) -> dict[str, Any]:
        return image_part(fetch_image(url or "", rollout.image_sources))

    messages = []
    for message in map_images(call.messages, fetched_part):
        # A raw reply holds the special tokens that the model sampled, and they must come back as such.
        is_raw_reply = rollout.raw_replies and message["role"] == "assistant"
        messages.append(message if is_raw_reply else rollout.chat.escape(message))
    return messages


def _join_to_prefill(messages: Messages, prefill: str | None) -> Messages:
    """Makes one message of the prompt's prefill and the reply that the agent has appended after it."""
    if prefill:
        for index, (message, reply) in enumerate(itertools.pairwise(messages)):
            if prefill_of(message) == prefill and reply["role"] == "assistant":
                return [*messages[:index], with_prefill(reply, prefill), *messages[index + 2 :]]
    return messages


def _prefill_text(message: Message) -> str:
    if message["reasoning_content"] or message["tool_calls"]:
        raise ApiError("messages: a last message of the assistant's can hold only text", "messages")
    return message["content"]


def _reply_starts_with_text(chat: ChatFormat, prompt: str) -> bool:
    """Returns False if the prompt has opened something else, such as reasoning."""
    parsed = Parser(chat, prompt, None).parse("text")
    return [piece.kind for piece in parsed.pieces] == ["text"]


def _template_args(chat: ChatFormat, call: Call) -> dict[str, Any]:
    """Returns the template's variables for the call, and warns of a wish that the template has no switch for."""
    arguments: dict[str, Any] = {}
    thinking = False if call.stops_reasoning else call.thinking
    if thinking is False and not chat.template.can_stop_reasoning():
        warn_once("a request turns reasoning off, which Instar ignores: the model's chat template cannot do that")
    elif thinking is not None:
        arguments |= dict.fromkeys(THINKING_SWITCHES, thinking)
    if call.effort not in (None, "none"):
        if chat.template.reads("reasoning_effort"):
            arguments["reasoning_effort"] = call.effort
        else:
            warn_once("a request sets a reasoning effort, which Instar ignores: the model's chat template has none")
    return arguments | chat.escape(call.template_args)


class _CallCheck:
    """Checks tool calls against the allowed names and the strict schemas. A call that fails stays text.

    A grammar does this beforehand, but not every model's way of writing calls has one.
    """

    def __init__(self, call: Call) -> None:
        for name, schema in call.strict_schemas.items():
            try:
                jsonschema.Draft202012Validator.check_schema(schema)
            except jsonschema.SchemaError as error:
                raise ApiError(f"tools: the strict schema of {name} cannot be used: {error.message}", "tools") from None
        self._schemas = call.strict_schemas
        self._allowed = call.allowed_tools

    def accepts(self, call: dict[str, Any]) -> bool:
        if self._allowed is not None and call["name"] not in self._allowed:
            return False
        schema = self._schemas.get(call["name"])
        if schema is None:
            return True
        try:
            # An empty registry fetches no $ref.
            validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
            return validator.is_valid(call["arguments"])
        except Unresolvable:
            return False
