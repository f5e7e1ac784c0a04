"""Notices a prompt that has been through a chat template already, and would be wrapped in one again."""

import functools
import logging

from instar.tokens.chat import ChatFormat
from instar.tokens.messages import Messages, as_messages, as_parts
from instar_protocol.errors import InstarError

log = logging.getLogger("instar.tokens")

_PROBE = "probe 0"


def warn_if_rendered(chat: ChatFormat, prompt: str | Messages) -> None:
    """Warns, once for each format, if a prompt that is about to be rendered looks rendered already."""
    messages = as_messages(prompt)
    if len(messages) != 1 or not chat.has_template:
        return
    parts = as_parts(messages[0].get("content") or "")
    text = "".join(part.get("text", "") for part in parts).strip()
    hand_over = _hand_over(chat)
    if chat.specials.match(text) or (hand_over and hand_over in text):
        _warn_once(chat)


@functools.cache
def _hand_over(chat: ChatFormat) -> str:
    """Returns what the template writes between the user's message and the reply, such as "[/INST]"."""
    try:
        rendered = chat.template.render(as_messages(_PROBE))
    except InstarError:  # the template insists on other messages
        return ""
    return rendered.partition(_PROBE)[2].strip()


@functools.cache
def _warn_once(_chat: ChatFormat) -> None:
    log.warning(
        "a prompt seems to have been through a chat template already, and is now wrapped in one again. "
        "With data.raw_prompts=true, an Env takes string prompts as they are. "
        "For a ChatAgent, or with images, give the prompts as messages"
    )
