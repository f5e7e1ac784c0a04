"""Messages that end with a prefill: a last message of the assistant's, which the reply continues."""

from typing import Any, NamedTuple

from instar.tokens.chat import ChatFormat, Gallery
from instar.tokens.images import images_in
from instar.tokens.messages import Message, Messages, Tools, as_parts, joined
from instar_protocol.errors import InstarError

_PREFILL_MARK = "\ufdd5"  # a Unicode noncharacter, which stands in for the prefill in rendered text
_THINK = "<think>"


class Opening(NamedTuple):
    """Messages as the model is to continue them. It sees `rendered` and then `prefill`."""

    closed: Messages  # those before the assistant's open turn
    rendered: str  # ends inside that turn
    prefill: str  # what the assistant has said in it


def prefill_of(message: Message) -> str | None:
    """Returns the text of a message that a reply could continue, or None for any other message."""
    if message["role"] != "assistant" or message.get("tool_calls") or images_in([message]):  # these end a turn
        return None
    return "\n".join(part.get("text", "") for part in as_parts(message.get("content") or ""))


def with_prefill(reply: Message, prefill: str) -> Message:
    """Returns the whole message of which the reply is the continuation."""
    if prefill.startswith(_THINK) and reply.get("reasoning_content"):
        return reply | {"reasoning_content": prefill.removeprefix(_THINK) + reply["reasoning_content"]}
    return reply | {"content": joined(prefill, reply["content"], "")}


def render_opening(
    chat: ChatFormat, messages: Messages, tools: Tools | None, gallery: Gallery, /, **arguments: Any
) -> Opening:
    """Renders escaped messages up to where the model goes on: in their prefill, or else at the start of a new turn."""
    *closed, last = messages
    prefill = prefill_of(last)
    if prefill is None:
        return Opening(messages, chat.render(messages, tools, gallery, **arguments), "")

    if last.get("reasoning_content") and not prefill:
        raise InstarError(f"reasoning_content cannot be continued: put that reasoning in content, after {_THINK}")
    if closed and not prefill:
        return Opening(closed, chat.render(closed, tools, gallery, **arguments), "")
    if closed and prefill.startswith(_THINK):
        rendered = chat.render(closed, tools, gallery, **arguments)
        if rendered.rstrip().endswith(_THINK):  # the template has opened the reasoning already
            prefill = prefill.removeprefix(_THINK).lstrip()
        return Opening(closed, rendered, prefill)

    # The prefill goes where the template puts a message's content, which may be after reasoning or a channel's name.
    opens_turn = False
    marked = chat.render([*closed, last | {"content": _PREFILL_MARK}], tools, gallery, opens_turn, **arguments)
    rendered, mark, _ = marked.rpartition(_PREFILL_MARK)
    if not mark:
        raise InstarError("the chat template leaves out a last message of the assistant's, so it cannot be continued")
    return Opening(closed, rendered, prefill)
