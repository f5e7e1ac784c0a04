"""Has the frozen engines score a batch's tokens."""

import numpy as np
import torch

from instar.batch import Batch
from instar.run.actor import TrainerActor
from instar_protocol.messages import Generate, Sampling


def teacher_logprobs(actor: TrainerActor, batch: Batch, vocabulary: str) -> torch.Tensor:
    """At temperature 1, with an entry for each of `batch.tokens()`. Each turn is one request."""
    scores = {id(segment): np.zeros(len(segment.token_ids), np.float32) for _, segment in batch.segments()}
    turns = [(g, e.segments[t.segment], t) for g in batch.groups for e in g.episodes for t in e.turns]
    requests = [
        Generate(
            "score",
            segment.token_ids[: turn.start],
            Sampling(turn.end - turn.start),
            affinity=group.task_id,
            images=[image for image in segment.images if image.end <= turn.start],
            frozen=True,
            forced=segment.token_ids[turn.start : turn.end].tolist(),
        )
        for group, segment, turn in turns
    ]
    for (_, segment, turn), reply in zip(turns, actor.call(actor.ask_teacher(requests, vocabulary)), strict=True):
        scores[id(segment)][turn.start : turn.end] = reply.logprobs
    return torch.from_numpy(np.concatenate([scores[id(s)][batch.trainable(s)] for _, s in batch.segments()]))
