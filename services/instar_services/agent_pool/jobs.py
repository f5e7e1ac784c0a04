"""What the pool knows of an episode that its workers play."""

import asyncio
from dataclasses import dataclass, field

from instar.agents.transcript import Outcome, Side
from instar_protocol.codec import encode
from instar_protocol.messages import FailedEpisode, FailReason, Task, Tokens
from instar_services.agent_pool.journals import TaskJournal
from instar_services.agent_pool.link import EarlierRecords, PackedSides, PlayEpisode, ScoreGroup

_MAX_LONE_LOSSES = 8  # of workers, by one episode that gets further each time


@dataclass(eq=False)
class Job:
    """One episode to play, or one group to score, which may start more than once.

    Attributes:
        number: Names the job on the link.
        index: The episode's index in its task.
        to_score: The group, or None for an episode.
        deadline: None until its worker is ready.
        moves: How often it has left a worker that another episode blocks.
        lone_losses: Its journal's length at each loss of a worker that had no other job.
        orphans: The requests that a lost worker left open, by their bytes. A replay that asks the same takes one over.
    """

    number: int
    task: Task
    index: int
    outcome: asyncio.Future[Outcome]
    to_score: list[Side] | None
    journal: TaskJournal | None
    deadline: float | None = None
    moves: int = 0
    lone_losses: list[int] = field(default_factory=list)
    orphans: dict[bytes, asyncio.Task[Tokens]] = field(default_factory=dict)

    def message(self) -> PlayEpisode | ScoreGroup:
        """Returns the message that starts the job on a worker."""
        earlier = EarlierRecords(self.journal.records(self.index), self.journal.setup) if self.journal else None
        if self.to_score is None:
            return PlayEpisode(self.number, encode(self.task), self.index, earlier)
        return ScoreGroup(self.number, encode(self.task), self.index, PackedSides.of(self.to_score), earlier)

    def survives_lone_loss(self) -> bool:
        """Notes the loss of a worker that had no other job. Returns False if this job is most likely to blame."""
        if self.journal is None:
            return False
        length = len(self.journal.records(self.index))
        has_got_further = length not in self.lone_losses
        self.lone_losses.append(length)
        return has_got_further and len(self.lone_losses) <= _MAX_LONE_LOSSES

    def end(self, packed: PackedSides) -> None:
        """Takes the outcome that a worker has sent."""
        outcome = packed.unpack()
        if self.journal and self.to_score is None and isinstance(outcome, list):
            self.journal.finish(self.index, packed)
        self.outcome.set_result(outcome)

    def fail(self, reason: FailReason, error: str) -> None:
        """Ends the job as a failure."""
        self.outcome.set_result(FailedEpisode(f"{self.task.task_id}-{self.index}", reason, error))
