"""OpenEnv, against the real package's server."""

import asyncio
import contextlib
import socket
import threading

import pytest
import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

from cluster import wait_until
from instar import InstarError
from library_envs import play, runner_of


class Say(Action):
    message: str


class Move(Action):
    steps: int


class Shown(Observation):
    text: str


class Counter(Environment):
    """Ends after two steps. A step earns the length of its message, or its number."""

    def reset(self, seed=None, episode_id=None, greeting="seed"):
        self.steps = 0
        return Shown(text=f"{greeting} {seed}")

    def step(self, action):
        self.steps += 1
        reward = len(action.message) if isinstance(action, Say) else 10 / action.steps
        return Shown(text=f"step {self.steps}", reward=reward, done=self.steps == 2)

    @property
    def state(self):
        return State()


@contextlib.contextmanager
def serving(action):
    """Yields the `agent.env` of a server with the default of one session."""
    server = uvicorn.Server(uvicorn.Config(create_fastapi_app(Counter, action, Shown), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"openenv:http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(20)


async def test_a_group_takes_turns_on_a_server_with_one_session(tmp_path, caplog):
    with serving(Say) as env:
        runner = runner_of(tmp_path, env, "agent.env_args.greeting = 'hello'")
        group = await asyncio.gather(*(play(runner, "x" * length, seed=7) for length in range(1, 9)))
    assert [played.episode.reward for played in group] == [2 * length for length in range(1, 9)]
    assert {played.prompts[0] for played in group} == {"<|im_start|>user\nhello 7<|im_end|>\n<|im_start|>assistant\n"}
    assert "user\nstep 1<|im_end|>" in group[0].prompts[1]
    assert caplog.text.count("max_concurrent_envs") == 1


async def test_an_invalid_action_goes_back_to_the_model(tmp_path):
    replies = iter(["two", '{"steps": "two"}', '```json\n{"steps": 2}\n```', '{"steps": 5}'])
    with serving(Move) as env:
        played = await play(runner_of(tmp_path, env), lambda _: next(replies))
    assert (played.episode.reward, played.episode.stop_reason) == (7, "done")
    assert '"required": ["steps"]' in played.prompts[0]
    assert "Invalid action: no JSON object" in played.prompts[1]
    assert "Invalid action: steps: Input should be a valid integer" in played.prompts[2]


async def test_an_episode_that_fails_or_is_cancelled_frees_its_session(tmp_path):
    with serving(Move) as env:
        runner = runner_of(tmp_path, env)
        assert "division by zero" in (await play(runner, '{"steps": 0}')).error
        cancelled = asyncio.create_task(play(runner, lambda _: cancelled.cancel() and "late"))
        await asyncio.wait([cancelled])
        assert cancelled.cancelled()
        assert (await asyncio.wait_for(play(runner, '{"steps": 1}'), 60)).episode.reward == 20


def test_a_missing_server_is_named_on_loading(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InstarError, match="no OpenEnv server answers"):
            runner_of(tmp_path, f"openenv:http://127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(InstarError, match="expected the URL"):
        runner_of(tmp_path, "openenv:org/space")
