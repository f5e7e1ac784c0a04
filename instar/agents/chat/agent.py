"""The contract of a ChatAgent, and how one is run."""

import copy
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import PIL.Image

from instar.agents.chat.calls import FROZEN_MODEL, POLICY_MODEL, UNTRAINED_MODEL
from instar.agents.chat.limits import limit_behind
from instar.agents.chat.server import ChatServer, shared_server
from instar.agents.chat.session import Session
from instar.agents.chat.sides import sides_of
from instar.agents.journal.inputs import OfThisAttempt
from instar.agents.journal.once import once
from instar.agents.journal.replay import Journal
from instar.agents.result import Result
from instar.agents.runner import Rollout, Runner, call_user
from instar.agents.telemetry import TELEMETRY_OFF
from instar.agents.transcript import Side
from instar.data.user_files import users_traceback
from instar.sampling_params import SamplingParams
from instar.tokens.images import data_url, images_in, map_images, open_image
from instar.tokens.messages import Messages, Tools, as_messages
from instar.tokens.raw_prompts import warn_if_rendered
from instar_protocol.errors import InstarError
from instar_protocol.messages import StopReason

_PLAYER_NAME = re.compile(r"[\w.-]{1,64}")  # it becomes part of an episode's id and of a metric's name
_MAX_PLAYERS = 256


@dataclass(frozen=True)
class Player(OfThisAttempt):
    """One of an episode's players, from `ctx.player`. Each call to these URLs belongs to that player.

    Attributes:
        name: Its key in `Result.rewards`.
        base_url: The `base_url` for OpenAI's SDK.
        session_url: The `base_url` for Anthropic's SDK.
        api_key: The `api_key` for both SDKs.
    """

    name: str
    base_url: str
    session_url: str
    api_key: str = field(repr=False)

    @property
    def env(self) -> dict[str, str]:
        """The environment variables for a player that is a program: ours, with both SDKs pointed at this player."""
        variables = TELEMETRY_OFF | dict(os.environ)
        variables.pop("ANTHROPIC_AUTH_TOKEN", None)  # Anthropic's SDK would send the user's own token
        variables["OPENAI_BASE_URL"] = self.base_url
        variables["OPENAI_API_BASE"] = self.base_url
        variables["OPENAI_API_KEY"] = self.api_key
        variables["ANTHROPIC_API_KEY"] = self.api_key
        variables["ANTHROPIC_BASE_URL"] = self.session_url
        return variables

    def _lasting_name(self) -> str:
        return self.name


@dataclass
class ChatContext(OfThisAttempt):
    """What `ChatAgent.run` is given: the episode's prompt, and how to reach the model.

    The URLs and the key serve this episode alone, and stop working when it ends.

    Attributes:
        messages: The prompt, ready for Chat Completions. Its images are data URLs.
        tools: The data row's tools in Chat Completions' form, or None.
        prompt: The prompt as the data row has it: a string or chat messages.
        label: The prompt's label.
        row: The prompt's whole data row.
        images: The prompt's images, in order, as PIL images.
        base_url: The `base_url` for OpenAI's SDK.
        session_url: The `base_url` for Anthropic's SDK.
        api_key: The `api_key` for both SDKs.
        model_name: As a call's `model`, asks the policy, and the reply trains. Any name that does not start with
            "instar-" means the same.
        untrained_model: As a call's `model`, asks the policy and keeps the reply out of training, for example for
            a judge or a summariser.
        frozen_model: As a call's `model`, asks the config's `frozen.model`. None if the run has no frozen model.
        session_id: The episode's id. After a resume, the id under which it first started.
        sampling_params: The settings that a call for training gets unless it sets its own.
        max_length: The most tokens in a call's prompt and reply together.
    """

    messages: Messages
    tools: Tools | None
    prompt: str | Messages
    label: Any
    row: dict[str, Any]
    images: list[PIL.Image.Image]
    base_url: str
    session_url: str
    api_key: str = field(repr=False)
    model_name: str
    untrained_model: str
    frozen_model: str | None
    session_id: str
    sampling_params: SamplingParams
    max_length: int
    _find_player: Callable[[str, str | None], Player] | None = field(default=None, repr=False)
    _journal: Journal | None = field(default=None, repr=False)

    @property
    def env(self) -> dict[str, str]:
        """The environment variables for an agent that is a program: ours, with both SDKs pointed at this episode.

        Use them as in `subprocess.run(command, env=ctx.env, check=True)`.
        """
        return Player("", self.base_url, self.session_url, self.api_key).env

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process can call the models, but has no `player` and no `once`."""
        return vars(self) | {"_find_player": None, "_journal": None}

    async def once(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a plain or async function, and records its result or its exception in the episode's journal.

        When the episode is replayed, after a fault or for a fork, the same call gets that result and runs nothing. A
        call that was under way at the fault runs again.

        The result must be plain data of at most 16 MiB: None, booleans, numbers, strings, bytes, lists, tuples and
        dicts. The function must not call the model, since a replay would leave that turn out.
        """
        if self._journal is None:
            raise InstarError("only the ChatContext that the agent was given has a journal, and no copy of it")
        return await once(self._journal, function, *args, **kwargs)

    def player(self, name: str, model: str | None = None) -> Player:
        """Returns a player of this episode. The same name gives the same player.

        The replies to its calls train on the reward that `Result.rewards` gives that name, which is compared with the
        same player's in the group's other episodes. With `model=ctx.frozen_model` or `ctx.untrained_model`, that model
        answers all of the player's calls, and none of them trains.
        """
        if self._find_player is None:
            raise InstarError("only the ChatContext that the agent was given can make players, and no copy of it")
        return self._find_player(name, model)


class ChatAgent(OfThisAttempt):
    """An agent that owns its loop, and calls the model through OpenAI's or Anthropic's SDK.

    Subclass it, define `run`, and export `AgentRunner = ChatAgentRunner(MyAgent)` from the agent file. Each episode
    gets a new instance, made without arguments. Instar records the exact token ids of each call, and trains on the
    replies.
    """

    def run(self, ctx: ChatContext) -> Any:
        """Plays one episode: calls the model as it likes, and returns a `Result`.

        It may be `async def` or a plain `def`. A plain one runs in a thread, so it may use a client that blocks.

        An exception fails the episode, which is then left out of training. One that a limit causes is different:
        the SDK's error for a call beyond `rollout.max_length` or `agent.max_turns`, or an exception right after a
        reply that was cut. The episode then trains with `agent.limit_reward`.
        """
        raise InstarError(f"{type(self).__name__} must define run(ctx)")


class ChatAgentRunner(Runner):
    """Plays episodes of a `ChatAgent`. An agent file exports one as `AgentRunner`.

    Attributes:
        agent_cls: The subclass of `ChatAgent`, of which each episode gets a new instance.
    """

    def __init__(self, agent_cls: type[ChatAgent]) -> None:
        if not (isinstance(agent_cls, type) and issubclass(agent_cls, ChatAgent)):
            raise InstarError(f"ChatAgentRunner takes a subclass of ChatAgent, not {agent_cls!r}")
        if agent_cls.run is ChatAgent.run:
            raise InstarError(f"{agent_cls.__name__} must define run(ctx)")
        self.agent_cls = agent_cls

    async def run(self, rollout: Rollout) -> list[Side]:
        """Runs a new agent against a session of the chat server, and returns the sides that its calls made."""
        server = shared_server()
        raised: Exception | None = None
        async with server.session(rollout, plays=True) as session:
            try:
                agent = self.agent_cls()
                result = await call_user(agent.run, chat_context(session, server))
            except Exception as error:
                raised = error

        sessions = {"": session} | session.players
        for each in sessions.values():
            if each.failure is not None:
                raise each.failure
        limit: StopReason | None = None
        if raised is not None:
            limit = next(filter(None, (limit_behind(raised, each) for each in sessions.values())), None)
            if limit is None:
                raise raised
            result = Result(info={"error": users_traceback(raised)})
        if not isinstance(result, Result):
            raise InstarError(f"{self.agent_cls.__name__}.run must return a Result, not {result!r:.100}")
        return sides_of(sessions, result, limit)


def chat_context(session: Session, server: ChatServer) -> ChatContext:
    """Returns what an agent or a reward function needs to call the models through this session."""

    def find_player(name: str, model: str | None) -> Player:
        if not isinstance(name, str) or not _PLAYER_NAME.fullmatch(name):
            raise InstarError(f"a player's name is 1 to 64 letters, digits, dots, dashes or underscores, not {name!r}")
        if model is not None and model not in session.models:
            raise InstarError(f"a player's model must be one of {', '.join(session.models)}, not {model!r}")
        if name not in session.players and len(session.players) >= _MAX_PLAYERS:
            raise InstarError(f"an episode has at most {_MAX_PLAYERS} players")
        own = server.add_player(session, name, model)
        if model not in (None, own.model):
            raise InstarError(f"the player {name!r} was first asked for with another model")
        return Player(name, f"{server.url}/{own.token}/v1", f"{server.url}/{own.token}", own.key)

    rollout = session.rollout
    session_url = f"{server.url}/{session.token}"
    prompt = copy.deepcopy(rollout.task.prompt)  # the group's other episodes must not see this one's changes
    messages = as_messages(copy.deepcopy(prompt.content))  # nor must ctx.prompt see changes to ctx.messages
    warn_if_rendered(rollout.chat, prompt.content)
    return ChatContext(
        messages=map_images(messages, _openai_image_part),
        tools=prompt.tools,
        prompt=prompt.content,
        label=prompt.label,
        row=prompt.row,
        images=[open_image(data) for data in images_in(messages)],
        base_url=f"{session_url}/v1",
        session_url=session_url,
        api_key=session.key,
        model_name=POLICY_MODEL,
        untrained_model=UNTRAINED_MODEL,
        frozen_model=FROZEN_MODEL if rollout.frozen else None,
        session_id=rollout.journal.session_id or rollout.episode_id,
        sampling_params=rollout.sampling,
        max_length=rollout.max_length,
        _find_player=find_player,
        _journal=rollout.journal,
    )


def _openai_image_part(data: bytes) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(data)}}
