"""Keeps a replay from calling an `Env`'s `reset` and `step` again, if the `Env` can save and restore its state."""

import functools
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from instar.agents.journal.replay import Journal
from instar.agents.journal.values import pack, unpack
from instar.agents.result import Result, gives_reward, to_number, to_plain
from instar.agents.runner import call_user
from instar.data.prompts import is_messages
from instar.sampling_params import SamplingParams
from instar.tokens.images import image_bytes, map_images
from instar.tokens.messages import image_part
from instar_protocol.errors import InstarError

if TYPE_CHECKING:
    from instar.agents.env import Env

_KEY = b"step"  # the same for each call, whose occurrence is then its turn
_warn_once = functools.cache(logging.getLogger("instar.agents").warning)


class _NotBytes(InstarError):
    def __init__(self, message: str, returned: dict[str, Any]) -> None:
        super().__init__(message)
        self.returned = returned


class Snapshots:
    """Journals each `reset` and `step` of an environment, together with its snapshot after that call."""

    def __init__(self, env: "Env", journal: Journal) -> None:
        self._env = env
        self._journal = journal
        self._to_restore: bytes | None = None  # the latest snapshot, while the environment is behind it
        self._is_off = False

    async def reset(self, reset: Callable[[], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        """Returns the opening state, from the journal or from `reset`."""

        async def opening() -> dict[str, Any]:
            state = await reset()
            plain = {"sampling_params": _plain_settings(state.get("sampling_params"))}
            if "observation" in state:
                plain["observation"] = _plain_observation(state["observation"])
            return plain

        try:
            return await self._call(opening)
        except _NotBytes as error:  # the Env may have had methods of these names for a purpose of its own
            _warn_once(f"{error}. So a replay of its episodes calls reset and step again")
            self._is_off = True
            return error.returned

    async def step(self, step: Callable[[], Awaitable[Result]]) -> Result:
        """Returns a turn's result, from the journal or from `step`."""

        if self._is_off:
            return await step()

        async def fields() -> dict[str, Any]:
            return _plain_result(await step())

        return Result(**await self._call(fields))

    async def catch_up(self) -> None:
        """Restores the environment, if the journal has answered in its place."""
        snapshot = self._to_restore
        self._to_restore = None
        if snapshot is not None:
            await call_user(self._env.restore, snapshot)

    async def _call(self, method: Callable[[], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        name = type(self._env).__name__
        has_run = False

        async def run() -> bytes:
            nonlocal has_run
            has_run = True
            await self.catch_up()
            returned = await method()
            snapshot = await call_user(self._env.snapshot)
            if not isinstance(snapshot, bytes):
                raise _NotBytes(f"{name}.snapshot returns a {type(snapshot).__name__}, and not bytes", returned)
            return pack([returned, snapshot], f"{name}'s snapshot, with its result,")

        returned, snapshot = unpack(await self._journal.result("step", _KEY, run))
        if not has_run:
            self._to_restore = snapshot
        return returned


def _plain_result(result: Result) -> dict[str, Any]:
    """Returns the arguments of an equal `Result`, as a journal can hold them."""
    images = [] if result.images is None else result.images
    fields = {
        "observation": _plain_observation(result.observation or ""),
        "terminated": bool(result.terminated),
        "truncated": bool(result.truncated),
        "info": to_plain(result.info or {}),
        "score": None if result.score is None else to_number(result.score, "score"),
        "images": [image_bytes(image) for image in (images if isinstance(images, list | tuple) else [images])],
        "sampling_params": _plain_settings(result.sampling_params),
    }
    if gives_reward(result):
        fields["reward"] = to_number(result.reward, "reward")
    return fields


def _plain_observation(observation: Any) -> Any:
    if not is_messages(observation):
        return observation
    return map_images(observation, lambda image: {"type": "image"} if image is None else image_part(image_bytes(image)))


def _plain_settings(settings: SamplingParams | dict[str, Any] | None) -> Any:
    if isinstance(settings, SamplingParams):
        settings = {name: value for name, value in vars(settings).items() if value is not None}
    return to_plain(settings)
