"""A running OpenEnv server. Each episode is one WebSocket session.

We speak its few messages ourselves, as the package pins older versions of libraries that a trainer has too.
"""

import asyncio
import contextlib
import functools
import json
import logging
import urllib.request
from typing import Any

import aiohttp

from instar.agents import Env, Result, StepEnvRunner
from instar.agents.runner import Runner
from instar.integrations.common import opening, task_of
from instar.tokens.messages import as_messages
from instar_protocol.errors import InstarError

log = logging.getLogger("instar.agents")

_CONNECT_SECONDS = 30  # agent.timeout bounds all other waits
_RETRY_SECONDS = 0.1


class _Session:
    """One environment on the server."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS))
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    async def open(self) -> None:
        """Waits until the server has room for this session."""
        while True:
            self._socket = await self._http.ws_connect(f"{self._url}/ws")
            answer = await self._ask({"type": "state"})  # a full server accepts, sends an error, and closes
            if answer.get("code") in ("FACTORY_ERROR", "SESSION_ERROR"):
                raise InstarError(f"{self._url} could not open a session: {answer['message']}")
            if answer.get("code") != "CAPACITY_REACHED":
                return
            _mention_capacity(self._url, answer.get("max_sessions"))
            await self._socket.close()
            await asyncio.sleep(_RETRY_SECONDS)

    async def call(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Resets or steps. Returns `observation`, `reward` and `done`, or only `errors` for an invalid action."""
        answer = await self._ask({"type": kind, "data": data})
        if kind == "step" and answer.get("code") == "VALIDATION_ERROR":
            return {"errors": [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in answer["errors"]]}
        if "observation" not in answer:
            raise InstarError(f"{self._url} failed to {kind}: {answer.get('message')}")
        return answer

    async def close(self) -> None:
        """Frees the session's place on the server."""
        try:
            if self._socket is not None:
                await self._socket.close()
        finally:
            await self._http.close()

    async def _ask(self, message: dict[str, Any]) -> dict[str, Any]:
        assert self._socket is not None
        with contextlib.suppress(ConnectionError):  # the server's reason for closing is still there to read
            await self._socket.send_json(message)
        answer = await self._socket.receive()
        if answer.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionError(f"{self._url} closed the session")
        return answer.json()["data"]


@functools.cache
def _mention_capacity(url: str, sessions: int | None) -> None:
    log.warning("%s takes %s sessions at once, so episodes wait in turn: raise its max_concurrent_envs", url, sessions)


def _text_field(schema: dict[str, Any]) -> str | None:
    """Returns the action's one field that the model must fill in, if that is text."""
    fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    needed = schema.get("required") or list(fields)
    return needed[0] if len(needed) == 1 and fields[needed[0]].get("type") == "string" else None


def _json_object(reply: str) -> dict[str, Any] | None:
    """Returns the object between the reply's outermost braces, which leaves out a code fence or a sentence."""
    try:
        return json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
    except (ValueError, RecursionError):
        return None


def _shown(observation: dict[str, Any], key: str | None) -> str:
    """Returns a single field of text as it is, and anything else as JSON."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    if key is not None and key not in fields:
        raise InstarError(f"observation_key is {key!r}, but an observation has {sorted(fields)}")
    value = fields[key] if key else next(iter(fields.values())) if len(fields) == 1 else fields
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _action_schema(url: str) -> dict[str, Any]:
    if not url.startswith(("http://", "https://")):
        raise InstarError("expected the URL of a running server, as in openenv:http://127.0.0.1:8000")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # like the sessions
    try:
        with direct.open(f"{url}/schema", timeout=_CONNECT_SECONDS) as response:
            return json.load(response)["action"]
    except (OSError, ValueError, KeyError) as error:
        raise InstarError(f"no OpenEnv server answers at {url}/schema: {error}") from None


def make_runner(url: str, args: dict[str, Any]) -> Runner:
    """Returns the runner of the server at `url`, after asking it for the form of its actions."""
    url = url.rstrip("/")
    schema = _action_schema(url)
    text_field = _text_field(schema)
    instruction = "" if text_field else f"\n\nReply with a JSON object of this schema: {json.dumps(schema)}"
    queue = asyncio.Lock()  # only the episode that has waited longest asks a full server again

    class OpenEnv(Env):
        session: _Session | None = None

        async def reset(self, state: dict[str, Any]) -> dict[str, Any]:
            seed, reset_args = task_of(state["row"], args)
            system_prompt = reset_args.pop("system_prompt", None)
            self.key = reset_args.pop("observation_key", None)
            self.session = _Session(url)
            async with queue:
                await self.session.open()
            first = await self.session.call("reset", reset_args | {"seed": seed})
            return {"observation": opening(system_prompt, _shown(first["observation"], self.key) + instruction)}

        async def step(self, state: dict[str, Any]) -> Result:
            assert self.session is not None
            reply = (state["action_message"]["content"] or "").strip()
            action = {text_field: reply} if text_field else _json_object(reply)
            answer: dict[str, Any] = {"errors": ["no JSON object"]}
            if action is not None:
                answer = await self.session.call("step", action)
            if "errors" in answer:  # to fail the episode would leave nothing to train against such replies
                complaint = as_messages(f"Invalid action: {'; '.join(answer['errors'])}")
                return Result(observation=complaint, terminated=False)

            result = Result(observation=as_messages(_shown(answer["observation"], self.key)), terminated=answer["done"])
            if answer["reward"] is not None:
                result.reward = answer["reward"]
            return result

        async def close(self) -> None:
            if self.session is not None:
                await self.session.close()

    return StepEnvRunner(OpenEnv)
