"""The contract of a ChatAgent, and the episode that its calls add up to."""

import copy
import os
import subprocess
from dataclasses import dataclass, field
from typing import Any

import PIL.Image

from instar.agents.chat.calls import FROZEN, POLICY, UNTRAINED
from instar.agents.chat.server import shared_server
from instar.agents.chat.session import Session
from instar.agents.result import Result, to_number, to_plain
from instar.agents.runner import EpisodeError, Rollout, Runner, call_user
from instar.sampling_params import SamplingParams
from instar.tokens.images import data_url, images_in, map_images, open_image
from instar.tokens.template import Messages
from instar.tokens.token_tree import to_segments
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, StopReason


@dataclass
class ChatContext:
    messages: Messages  # the prompt, ready for Chat Completions
    tools: Messages | None
    prompt: str | Messages  # as the data row has it
    label: Any
    row: dict[str, Any]
    images: list[PIL.Image.Image]
    base_url: str  # for OpenAI's SDK
    session_url: str  # for Anthropic's
    api_key: str = field(repr=False)
    model_name: str
    untrained_model: str  # as a call's `model`, keeps its reply out of training
    frozen_model: str | None  # as a call's `model`, asks the config's frozen.model
    session_id: str
    sampling_params: SamplingParams  # what a call gets unless it sets its own
    max_length: int

    @property
    def env(self) -> dict[str, str]:
        """For an agent that is a program: our environment, with both SDKs pointed at the episode."""
        openai = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), self.base_url)
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), self.api_key)
        inherited = {name: value for name, value in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"}
        return inherited | openai | keys | {"ANTHROPIC_BASE_URL": self.session_url}


class ChatAgent:
    """One instance plays one episode."""

    def run(self, ctx: ChatContext) -> Any:
        """Calls the model as it likes and returns a Result. It may be `async def` or a plain `def`."""
        raise InstarError(f"{type(self).__name__} must define run(ctx)")


class ChatAgentRunner(Runner):
    def __init__(self, agent_cls: type[ChatAgent]) -> None:
        if not (isinstance(agent_cls, type) and issubclass(agent_cls, ChatAgent)):
            raise InstarError(f"ChatAgentRunner takes a subclass of ChatAgent, not {agent_cls!r}")
        if agent_cls.run is ChatAgent.run:
            raise InstarError(f"{agent_cls.__name__} must define run(ctx)")
        self.agent_cls = agent_cls

    async def run(self, rollout: Rollout) -> Episode:
        server = shared_server()
        stop_reason: StopReason | None = None
        async with server.session(rollout) as session:
            try:
                result = await call_user(self.agent_cls().run, _context(session, server.url))
            except Exception as error:
                causes = [reason for words, reason in session.refusals.items() if _stems_from(error, words, session)]
                if not (session.failure or causes):
                    raise
                result, stop_reason = Result(), causes[-1] if causes else None
        if session.failure:
            raise session.failure
        if not isinstance(result, Result):
            raise InstarError(f"{self.agent_cls.__name__}.run must return a Result, not {result!r:.100}")
        return _episode(session, result, stop_reason or (session.limit[0] if session.limit else None))


def _context(session: Session, server_url: str) -> ChatContext:
    rollout, url = session.rollout, f"{server_url}/{session.token}"
    prompt = copy.deepcopy(rollout.task.prompt)  # the group's other episodes must not see this one's changes
    content = copy.deepcopy(prompt.content)
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return ChatContext(
        messages=map_images(messages, lambda data: {"type": "image_url", "image_url": {"url": data_url(data)}}),
        tools=prompt.tools,
        prompt=prompt.content,
        label=prompt.label,
        row=prompt.row,
        images=[*map(open_image, images_in(messages))],
        base_url=f"{url}/v1",
        session_url=url,
        api_key=session.key,
        model_name=POLICY,
        untrained_model=UNTRAINED,
        frozen_model=FROZEN if rollout.frozen else None,
        session_id=rollout.episode_id,
        sampling_params=rollout.sampling,
        max_length=rollout.max_length,
    )


def _stems_from(error: BaseException | None, refusal: str, session: Session) -> bool:
    """Whether the agent let our refusal through. A bug in handling one must not pass as reward 0."""
    if error is None:
        return False
    if refusal[:60] in str(error) or (session.limit and isinstance(error, subprocess.CalledProcessError)):
        return True
    return any(_stems_from(cause, refusal, session) for cause in (error.__cause__, *getattr(error, "exceptions", ())))


def _episode(session: Session, result: Result, limit: StopReason | None) -> Episode:
    segments, turns = to_segments(session.history.exchanges)
    if not turns and limit:
        raise EpisodeError("prompt_too_long", next(iter(session.refusals)))
    if not turns:
        raise InstarError("the agent got no reply that trains: call the model at ctx.base_url or ctx.session_url")
    reward = turns[-1].reward = to_number(result.reward, "reward")
    score = reward if result.score is None else to_number(result.score, "score")
    stop_reason: StopReason = limit or ("truncated" if result.truncated else "done")
    return Episode(session.rollout.episode_id, reward, score, stop_reason, segments, turns, to_plain(result.info or {}))
