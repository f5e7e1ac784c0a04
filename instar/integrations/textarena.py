"""TextArena: the policy plays a game alone, against itself, or against a fixed opponent."""

import asyncio
import contextlib
import logging
import random
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import textarena
from textarena.envs.registration import ENV_REGISTRY

from instar.agents import ChatAgent, ChatAgentRunner, ChatContext, Result
from instar.agents.chat.client import complete
from instar.agents.runner import Rollout, Runner, call_user
from instar.agents.transcript import Side
from instar.data.user_files import load_function, users_traceback
from instar.integrations.common import OwnRandomness, check_known, opening, task_of
from instar_protocol.errors import InstarError

log = logging.getLogger("instar.agents")

REMOTE_GAMES = ("Debate", "GuessWho", "ScenarioPlanning", "TwentyQuestions")  # their judge is a model at OpenRouter
_PLAYER_COUNTS = (2, 1, *range(3, 16))  # a game tells how many it takes only by refusing the others
_MOVE_LIST = re.compile(r"(?:(?:available|valid|possible) (?:moves|actions)(?: are)?|with one of):(.*)", re.IGNORECASE)
_MOVE = re.compile(r"\[[^\[\]]+\]")
_TRIAL_MOVES = 50


class _Game:
    """One game. Its methods wait for other games' calls, so call them in a thread."""

    def __init__(self, game_id: str, seed: int, args: dict[str, Any]) -> None:
        self.system_prompt = args.pop("system_prompt", None)
        self.seats = args.pop("num_players")
        self._randomness = OwnRandomness(seed)
        with self._isolated():
            self._env = textarena.make(game_id, **args)
            self._env.reset(num_players=self.seats, seed=seed)

    def observe(self) -> tuple[int, str]:
        """Returns whose turn it is, and all that this seat may know."""
        with self._isolated():
            seat, observation = self._env.get_observation()
        if not isinstance(observation, str):
            raise InstarError("its observations are not text: use its id without -raw")
        return seat, observation.strip()

    def move(self, action: str) -> bool:
        """Makes the current seat's move, and returns whether the game is over."""
        with self._isolated():
            return self._env.step(action)[0]

    def close(self) -> tuple[dict[int, float], dict[int, dict[str, Any]]]:
        """Returns each seat's reward and details."""
        with self._isolated():
            return self._env.close()

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        # Word games call nltk.download whether or not the data is there, and have no setting against it.
        with self._randomness.active(), mock.patch("nltk.download", lambda *_, **__: False):
            yield


class _GameRunner(Runner):
    """Plays the games of one id. `opponents` has that of "train" and that of "eval"."""

    def __init__(self, game_id: str, args: dict[str, Any], opponents: dict[str, str]) -> None:
        self._game_id = game_id
        self._args = args
        self._opponents = opponents
        self._scripts = {place: load_function(place) for place in opponents.values() if ":" in place}

    async def run(self, rollout: Rollout) -> list[Side]:
        play = self._play

        class TextArena(ChatAgent):
            async def run(self, ctx: ChatContext) -> Result:
                try:
                    return await play(ctx, rollout.task.purpose)
                except Exception as error:  # a game takes any reply, so its error is never due to one that was cut
                    raise InstarError(users_traceback(error)) from None

        return await ChatAgentRunner(TextArena).run(rollout)

    async def _play(self, ctx: ChatContext, purpose: str) -> Result:
        seed, args = task_of(ctx.row, self._args)
        game = await asyncio.to_thread(_Game, self._game_id, seed, args)
        opponent = self._opponents[purpose]
        policy_seat = None if opponent == "self" else seed % game.seats  # consecutive seeds take the seats in turn
        rng = random.Random(f"opponent {seed}")

        is_over = False
        while not is_over:
            seat, observation = await asyncio.to_thread(game.observe)
            messages = opening(game.system_prompt, observation)
            if game.seats == 1:
                action = await complete(ctx, messages)
            elif opponent == "self":
                action = await complete(ctx.player(f"player_{seat}"), messages)
            elif seat == policy_seat:
                action = await complete(ctx.player("policy"), messages)
            elif opponent == "frozen":
                action = await complete(ctx.player("opponent", ctx.frozen_model), messages)
            elif opponent == "random":
                action = _random_move(observation, rng)
            else:
                action = await call_user(self._scripts[opponent], observation)
                if not isinstance(action, str):
                    raise InstarError(f"{opponent} must return its move as text, not {action!r:.100}")
            is_over = await asyncio.to_thread(game.move, action)
        return _result(*await asyncio.to_thread(game.close), policy_seat)


def _result(rewards: dict[int, float], details: dict[int, dict[str, Any]], policy_seat: int | None) -> Result:
    """`policy_seat` is None if the policy had every seat."""
    own = details[policy_seat or 0]
    invalid_seats = [seat for seat in details if details[seat].get("invalid_move")]
    info = {"reason": own.get("reason"), "invalid_move": bool(invalid_seats)}
    if len(details) == 1:
        return Result(rewards[0], info=info)
    if policy_seat is None:
        return Result(rewards={f"player_{seat}": reward for seat, reward in rewards.items()}, info=info)
    policy = rewards[policy_seat]
    opponent = max(reward for seat, reward in rewards.items() if seat != policy_seat)
    info |= {"invalid_move": policy_seat in invalid_seats, "won": policy > opponent, "lost": policy < opponent}
    return Result(rewards={"policy": policy, "opponent": opponent}, info=info)


def _random_move(observation: str, rng: random.Random) -> str:
    """Picks one of the moves in the observation's last list of them."""
    lists = _MOVE_LIST.findall(observation)
    moves = _MOVE.findall(lists[-1]) if lists else []
    if not moves:
        raise InstarError("the game lists no moves for the random opponent")
    return rng.choice(moves)


def _lists_legal_moves(game: _Game) -> bool:
    """Plays at random, since some games list no moves, and others list patterns such as [bet X]."""
    rng = random.Random(0)
    for _ in range(_TRIAL_MOVES):
        observation = game.observe()[1]
        try:
            move = _random_move(observation, rng)
        except InstarError:
            return False
        if "attempted an invalid move" in observation:
            return False
        if game.move(move):
            return not any(seat.get("invalid_move") for seat in game.close()[1].values())
    return True


def _usual_player_count(game_id: str, args: dict[str, Any]) -> int:
    refusals = []
    for count in _PLAYER_COUNTS:
        try:
            return _Game(game_id, 0, args | {"num_players": count}).seats
        except (AssertionError, ValueError) as refusal:
            refusals.append(refusal)
    raise refusals[0]


def make_runner(game_id: str, args: dict[str, Any], opponent: str = "self", eval_opponent: str | None = None) -> Runner:
    """Returns the runner of a game, after starting one as a check of `args`.

    An opponent is "self", "random", "frozen" or "file.py:function". Evaluations by default meet a fixed `opponent`,
    or else the random one if it can play this game.
    """
    check_known(game_id, ENV_REGISTRY)
    args = dict(args)
    if not args.pop("allow_remote", False) and game_id.partition("-")[0] in REMOTE_GAMES:
        raise InstarError("it sends the replies to a model at OpenRouter. To allow that, set env_args.allow_remote")
    if "num_players" not in args:
        args["num_players"] = _usual_player_count(game_id, args)
    _Game(game_id, 0, dict(args)).observe()

    if args["num_players"] == 1:
        if opponent != "self" or eval_opponent:
            raise InstarError("it has one player, and so no opponent")
        return _GameRunner(game_id, args, {"train": "self", "eval": "self"})

    random_can_play = _lists_legal_moves(_Game(game_id, 0, dict(args)))
    if "random" in (opponent, eval_opponent) and not random_can_play:
        raise InstarError('it lists no legal moves for a "random" opponent: use "frozen" or "file.py:function"')
    if eval_opponent is None:
        eval_opponent = "random" if opponent == "self" and random_can_play else opponent
        if eval_opponent == "self":
            log.warning("evaluations of %s are self-play, which shows no progress: set eval.opponent", game_id)
    return _GameRunner(game_id, args, {"train": opponent, "eval": eval_opponent})
