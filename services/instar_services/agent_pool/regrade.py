"""Plays today's agent and rewards against a run's recorded replies, in this process and with no model."""

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from pathlib import Path

import instar
from instar.agents.journal.replay import Journal
from instar.agents.journal.stored import entries_of
from instar.agents.runner import Rollout, outcome_of
from instar.agents.transcript import Outcome, Side
from instar_protocol.messages import Episode, FailedEpisode, Generate, JournalEntry, Tokens
from instar_services.agent_pool.loading import Kit, load_kit
from instar_services.agent_pool.offline import (
    index_of,
    offline_rollout,
    require_same_tokenizer,
    run_agents,
    task_of_record,
    usable_entries,
)
from instar_services.agent_pool.playing import play_episode, score_group
from instar_services.agent_pool.rewards import settle_rewards
from instar_services.config import Config

_FAILURES_AFTER_SCORING = ("no_reward", "limit")


@dataclass
class Regraded:
    """One recorded episode, and what today's agent makes of it. It is a row of `instar regrade --out`.

    Attributes:
        episode_id: The episode's id.
        task_id: Its group's id.
        purpose: "train" or "eval".
        step: The step that used the group, or after which it was evaluated.
        old_reward: The recorded reward.
        new_reward: Today's reward, or None if the episode could not be played to an end.
        diverged: Whether the agent asked for a reply that is not recorded, or left a recorded turn unused.
        order_changed: Whether any two episodes of the group now compare in another way.
        problem: Where the episode diverged, or why it failed.
        reused_results: How many results of `ctx.once`, of tools and of `Env.reset` came from the records.
    """

    episode_id: str
    task_id: str
    purpose: str
    step: int | None
    old_reward: float
    new_reward: float | None = None
    diverged: bool = False
    order_changed: bool = False
    problem: str = ""
    reused_results: int = 0

    @property
    def changed(self) -> bool:
        """Whether the episode has a new reward, which differs from the old."""
        return self.new_reward is not None and _compare(self.old_reward, self.new_reward) != 0


def regrade(folder: Path, config: Config, rerun: bool = False) -> list[Regraded]:
    """Returns a row for each recorded episode. With `rerun`, only the recorded replies are used."""
    records = instar.subscribe(folder, follow=False)
    kit = load_kit(config)
    require_same_tokenizer(kit, config, folder)
    return run_agents(_regrade_all(records, kit, config, rerun), kit)


async def _regrade_all(records: Iterable[instar.Record], kit: Kit, config: Config, rerun: bool) -> list[Regraded]:
    remaining = enumerate(records)
    rows_by_group: dict[int, list[Regraded]] = {}

    async def take_groups() -> None:
        for number, record in remaining:
            rows_by_group[number] = await _GroupReplay(record, kit, config, rerun).rows()

    groups_at_once = math.ceil(config.agent.concurrency / config.rollout.samples_per_prompt)
    await asyncio.gather(*(take_groups() for _ in range(groups_at_once)))
    return [row for number in sorted(rows_by_group) for row in rows_by_group[number]]


class _GroupReplay:
    """Plays and scores one recorded group as a pool would."""

    def __init__(self, record: instar.Record, kit: Kit, config: Config, rerun: bool) -> None:
        group = record.group
        self._episodes = group.episodes
        self._kit = kit
        self._settings = config.agent
        self._rerun = rerun
        self._has_lost_scored = any(failed.reason in _FAILURES_AFTER_SCORING for failed in group.failed)
        self._task = task_of_record(record, config)
        self._rows = {
            episode.episode_id: Regraded(
                episode.episode_id, group.task_id, group.purpose, record.step_number, episode.reward
            )
            for episode in group.episodes
        }

    async def rows(self) -> list[Regraded]:
        """Returns a row for each of the group's episodes."""
        by_index = defaultdict(list)  # the players of one episode share an index
        for episode in self._episodes:
            by_index[index_of(episode.episode_id)].append(episode)
        played = await asyncio.gather(*itertools.starmap(self._play, by_index.items()))

        by_player = defaultdict(list)
        for side in itertools.chain.from_iterable(played):
            by_player[side.episode.player].append(side)
        for sides in by_player.values():
            await self._score(sides)
        return list(self._rows.values())

    async def _play(self, index: int, episodes: list[Episode]) -> list[Side]:
        rows = [self._rows[episode.episode_id] for episode in episodes]
        entries = self._usable(entries_of(episodes[0]))  # each player's journal has all players' replies
        rollout = self._rollout(index, Journal(entries, self._usable(self._task.prompt.fork)), rows)
        sides = await self._finish(play_episode(self._kit, rollout), rollout, rows)

        new_turns = {side.episode.episode_id: len(side.episode.turns) for side in sides}
        for episode, row in zip(episodes, rows, strict=True):
            turns = new_turns.get(episode.episode_id, 0)
            if sides and turns < len(episode.turns):
                row.diverged = True
                row.problem = f"it now has {turns} of its {len(episode.turns)} turns"
        return [side for side in sides if side.episode.episode_id in self._rows]

    async def _score(self, sides: list[Side]) -> None:
        """Gives one player's rows their new rewards."""
        rows = [self._rows[side.episode.episode_id] for side in sides]
        if self._kit.rewards.scores_groups:
            recorded = sum(episode.player == sides[0].episode.player for episode in self._episodes)
            if self._has_lost_scored or len(sides) < recorded:
                for row in rows:
                    row.problem = "a reward function takes the whole group, which lacks an episode"
                return
            entries = [entry for episode in self._episodes for entry in episode.journal if entry.turn is None]
            rollout = self._rollout(self._task.samples, Journal(self._usable(entries)), rows)
            sides = await self._finish(score_group(self._kit, rollout, sides), rollout, rows)
        for outcome in settle_rewards(sides, self._task, self._settings):
            if isinstance(outcome, FailedEpisode):
                self._rows[outcome.episode_id].problem = outcome.error
            else:
                self._rows[outcome.episode_id].new_reward = outcome.reward

        pairs = [(row.old_reward, row.new_reward) for row in rows if row.new_reward is not None]
        order_changed = any(
            _compare(old, other_old) != _compare(new, other_new)
            for (old, new), (other_old, other_new) in itertools.combinations(pairs, 2)
        )
        for row in rows:
            row.order_changed = order_changed

    async def _finish(self, work: Awaitable[list[Side]], rollout: Rollout, rows: list[Regraded]) -> list[Side]:
        """Returns the work's sides. If it fails, there are none, and the rows say why."""
        outcome: Outcome
        try:
            outcome = await asyncio.wait_for(outcome_of(work, rollout), self._settings.timeout)
        except TimeoutError:
            outcome = FailedEpisode(
                rollout.episode_id, "timeout", f"it passed agent.timeout={self._settings.timeout:g}"
            )
        for row in rows:
            row.reused_results += sum(entry.reply is None for entry in rollout.journal.replayed)
            if isinstance(outcome, FailedEpisode):
                row.problem = outcome.error
        return outcome if isinstance(outcome, list) else []

    def _rollout(self, index: int, journal: Journal, rows: list[Regraded]) -> Rollout:
        """Returns a rollout that has only the journal's replies. A call for any other marks the rows as diverged."""

        async def refuse(request: Generate, *_: object) -> Tokens:
            for row in rows:
                row.diverged = True
            replies = sum(entry.reply is not None for entry in journal.delivered)
            return Tokens(request.request_id, 0, error=f"call {replies + 1} has a context with no recorded reply")

        return offline_rollout(self._kit, self._task, index, journal, refuse)

    def _usable(self, entries: list[JournalEntry]) -> list[JournalEntry]:
        return usable_entries(entries, self._rerun)


def _compare(first: float, second: float) -> int:
    """Returns the sign of the difference, or 0 if that is only rounding."""
    if math.isclose(first, second, abs_tol=1e-9):
        return 0
    return 1 if first > second else -1
