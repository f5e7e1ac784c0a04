"""Chooses the episode to try, and plays it as a pool would, but with no timeout, so that a debugger can stop it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import instar
from instar.agents.journal.replay import Journal
from instar.agents.journal.stored import entries_of
from instar.agents.runner import outcome_of
from instar.records import run_files
from instar.tokens.quick import load_without_torch
from instar.tokens.token_tree import Context
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, FailedEpisode, JournalEntry, Purpose, Sampling, Task, Tokens
from instar_services.agent_pool.loading import Kit, load_kit
from instar_services.agent_pool.offline import (
    index_of,
    offline_rollout,
    require_same_tokenizer,
    run_agents,
    task_of_record,
    usable_entries,
)
from instar_services.agent_pool.playing import AskModel, play_episode, score_group
from instar_services.agent_pool.rewards import settle_rewards
from instar_services.config import Config
from instar_services.config.sources import prompts_in_order
from instar_services.trying.models import LoadedModel, ScriptedModel


@dataclass
class Trial:
    """An episode to play.

    Attributes:
        name: Tells the user which episode this is.
        task: Its prompt and settings.
        index: Its index in the task.
        is_recorded: Whether a run has played it.
        recorded: What that run stored of it: an episode for each player, or none if it failed.
        entries: The recorded replies and results that it may be given.
        judges_entries: The same for the reward functions that take a group.
    """

    name: str
    task: Task
    index: int = 0
    is_recorded: bool = False
    recorded: list[Episode] = field(default_factory=list)
    entries: list[JournalEntry] = field(default_factory=list)
    judges_entries: list[JournalEntry] = field(default_factory=list)


@dataclass
class Tried:
    """What came of a trial.

    Attributes:
        kit: The agent and the tokenizers that it was played with.
        outcomes: An episode or a failure for each player, or one failure.
        last_call: The policy's last context and any reply to it, as ids. It is all that a failure leaves.
        unused_replies: How many of the scripted replies nothing asked for.
        reused_results: How many results of tools, `Env.reset` and `ctx.once` came from the records.
    """

    kit: Kit
    outcomes: list[Episode | FailedEpisode] = field(default_factory=list)
    last_call: tuple[list[int], list[int]] | None = None
    unused_replies: int = 0
    reused_results: int = 0


def trial_of_row(config: Config, purpose: Purpose, source: str | None, row: int) -> Trial:
    """Returns an episode of a row of the training or the held-out prompts. Rows count from 0, with no shuffling."""
    prompts = list(itertools.islice(prompts_in_order(config, purpose, source), row + 1))
    if row >= len(prompts):
        raise InstarError(f"there is no row {row}: data.{purpose} has {len(prompts)} rows, which count from 0")
    sampling = config.rollout.sampling(config.eval.temperature if purpose == "eval" else None).checked()
    task = Task(
        "try",
        purpose,
        prompts[row],
        samples=1,
        sampling=sampling,
        max_length=config.rollout.max_length,
        seed=config.run.seed,
        min_version=0,
        eval_step=0 if purpose == "eval" else None,
    )
    return Trial(f"row {row} of {prompts[row].source or f'data.{purpose}'}", task)


def trial_of_record(config: Config, episode_id: str, rerun: bool) -> Trial:
    """Returns an episode that the run in `run.dir` has recorded. With `rerun`, only its replies are used."""
    folder = Path(config.run.dir)
    if not (folder / run_files.TRAJECTORIES).exists():
        raise InstarError(f"{folder} has no recorded episodes: set run.dir to the run's folder")
    episode_id = episode_id.partition("/")[0]  # all players are played

    def is_wanted(outcome: Episode | FailedEpisode) -> bool:
        return outcome.episode_id.partition("/")[0] == episode_id

    for record in instar.subscribe(folder, follow=False):
        group = record.group
        if any(map(is_wanted, group.episodes)) or any(map(is_wanted, group.failed)):
            break
    else:
        raise InstarError(f"{folder} has no episode {episode_id}. The report and the export show each episode's id")

    recorded = list(filter(is_wanted, group.episodes))
    entries = entries_of(recorded[0]) if recorded else []  # each player's journal has all players' replies
    judges_entries = [entry for episode in group.episodes for entry in episode.journal if entry.turn is None]
    task = task_of_record(record, config)
    task.prompt.fork = usable_entries(task.prompt.fork, rerun)
    return Trial(
        name=f"episode {episode_id}",
        task=task,
        index=index_of(episode_id),
        is_recorded=True,
        recorded=recorded,
        entries=usable_entries(entries, rerun),
        judges_entries=usable_entries(judges_entries, rerun),
    )


def play(trial: Trial, config: Config, replies: Sequence[str]) -> Tried:
    """Plays and scores the episode. It loads the model's weights only if there is no script and no record."""
    if trial.is_recorded and not trial.recorded and not replies:
        raise InstarError(f"{trial.name} failed, and a run keeps no replies of such an episode. Give them with --reply")
    is_scripted = bool(replies) or trial.is_recorded
    kit = load_kit(config, load_without_torch) if is_scripted else load_kit(config)
    if trial.is_recorded:
        require_same_tokenizer(kit, config, Path(config.run.dir))
    script = ScriptedModel(kit, replies)

    async def play_with_model() -> Tried:
        return await _play(trial, kit, config, script if is_scripted else LoadedModel(config))

    tried = run_agents(play_with_model(), kit)
    tried.unused_replies = len(script.unused)
    return tried


async def _play(trial: Trial, kit: Kit, config: Config, model: AskModel) -> Tried:
    task = trial.task
    tried = Tried(kit)
    journal = Journal(trial.entries, task.prompt.fork)
    rollout = offline_rollout(kit, task, trial.index, journal, model)

    async def generate(context: Context, sampling: Sampling, **options: Any) -> Tokens:
        context_ids = context.token_ids().tolist()
        tried.last_call = context_ids, []
        reply = await rollout.generate(context, sampling, **options)
        tried.last_call = context_ids, reply.token_ids
        return reply

    sides = await outcome_of(play_episode(kit, replace(rollout, generate=generate)), rollout)
    tried.reused_results = sum(entry.reply is None for entry in journal.replayed)
    if isinstance(sides, FailedEpisode):
        tried.outcomes.append(sides)
        return tried

    for index, side in enumerate(sides, task.samples):  # each player is a group of one
        scoring = offline_rollout(kit, task, index, Journal(trial.judges_entries), model)
        scored = await outcome_of(score_group(kit, scoring, [side]), scoring) if kit.rewards.scores_groups else [side]
        tried.outcomes += [scored] if isinstance(scored, FailedEpisode) else settle_rewards(scored, task, config.agent)
    return tried
