"""Calls the chat server with no SDK, for the agents that Instar itself ships."""

from typing import Any

import aiohttp

from instar.agents.chat.agent import ChatContext, Player
from instar.agents.chat.calls import POLICY_MODEL
from instar.tokens.messages import Messages
from instar_protocol.errors import InstarError

_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)  # agent.timeout bounds the whole episode


async def complete(caller: ChatContext | Player, messages: Messages, model: str = POLICY_MODEL, **settings: Any) -> str:
    """Returns the text of the model's reply. `settings` are further fields of a Chat Completions request."""
    url = f"{caller.base_url}/chat/completions"
    request = {"model": model, "messages": messages, **settings}
    headers = {"authorization": f"Bearer {caller.api_key}"}
    async with aiohttp.request("POST", url, json=request, headers=headers, timeout=_NO_TIMEOUT) as response:
        answer = await response.json()
    if "error" in answer:
        raise InstarError(answer["error"]["message"])
    return answer["choices"][0]["message"]["content"] or ""
