"""Starts new groups from the middle of finished episodes."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from instar.agents.journal.stored import entries_of
from instar.data.mix import Mix
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Prompt

if TYPE_CHECKING:
    from instar.batch import Batch
    from instar.run.handle import Run

_MAX_WAITING_FORKS = 4096


def fork(episode: Episode, turn: int) -> Prompt:
    """Returns a prompt for `run.batches`, whose episodes start after `turn` of this episode's turns.

    Each of them replays the episode up to there, and then samples its own replies. The shared turns are context, and
    do not train again. An episode's reward covers the shared turns too.
    """
    if not isinstance(turn, Integral) or not 0 <= turn < len(episode.turns):
        turns = len(episode.turns)
        raise InstarError(f"{episode.episode_id} has {turns} turns, so it forks after 0 to {turns - 1}, not {turn!r}")
    prompt = episode.prompt
    shared = list(prompt.fork)
    has_parted = False  # whether the agent has been given a turn that is not shared
    for entry in entries_of(episode):
        if entry.turn is not None and entry.turn >= turn:
            has_parted = True
        elif entry.turn is not None or not has_parted:
            shared.append(replace(entry, turn=None))
    return replace(prompt, fork=shared)


def batches_with_forks(run: "Run", prompts: Iterable[Any], **settings: Any) -> Iterator["Batch"]:
    """Works like `run.batches`, and gives one failed episode of each group another try from a late turn.

    An episode has failed if its score is below 1. The turn is drawn from its second half. A fork is not forked again.
    A list of prompts becomes `Mix([prompts])`, so each call starts it anew, and in the order of seed 0.
    """
    if settings.get("shares"):
        raise InstarError("batches_with_forks needs whole batches: leave shares=True out")
    forks: deque[Prompt] = deque(maxlen=_MAX_WAITING_FORKS)  # only rank 0 draws from it

    def forks_first() -> Iterator[Prompt]:
        for prompt in prompts if isinstance(prompts, Mix) else Mix([prompts]):
            yield prompt
            while forks:
                yield forks.popleft()

    for batch in run.batches(forks_first(), **settings):
        rng = random.Random(batch.step)
        for group in batch.groups:
            failed = [episode for episode in group.episodes if episode.score < 1 and len(episode.turns) > 1]
            if failed and not group.prompt.fork:
                episode = rng.choice(failed)
                forks.append(fork(episode, rng.randrange(len(episode.turns) // 2, len(episode.turns))))
        yield batch
